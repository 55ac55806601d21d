"""Fingerprints of the source that a kernel can depend on."""

import ast
import functools
import hashlib
import inspect
import sys

_BACK_END = __name__.rsplit(".", 2)[0]


@functools.cache
def fingerprint(module: str) -> str:
    """A hash of `module`, of the tapwise modules that it imports, and so on through those of this back end.

    Call it while `module` is being imported: by the time a kernel first runs, an upgrade may have replaced the files.
    """
    reached, pending = {module}, [module]
    while pending:
        imported = {name for name in _read(pending.pop())[1] if name in sys.modules} - reached
        reached |= imported
        pending += [name for name in imported if name.startswith(_BACK_END)]
    return hashlib.sha256(b"".join(_read(name)[0] for name in sorted(reached))).hexdigest()


@functools.cache
def _read(module: str) -> tuple[bytes, frozenset[str]]:
    """The hash of a module's text, and the names in its tapwise imports that may be modules."""
    text = inspect.getsource(sys.modules[module])
    names = set()
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    # The back end's own __init__ only lists algorithms.
    ours = frozenset(name for name in names if name.startswith("tapwise.") and name != _BACK_END)
    return hashlib.sha256(text.encode()).digest(), ours

"""`install()`: routes the calls of other libraries to tapwise, below the level of their modules."""

import contextlib
import threading
from collections.abc import Iterator

import torch.compiler.config

from tapwise.torch.routing import conv, deform, lrn, mmcv, tally

_switching = threading.Lock()
_installed: list[contextlib.ExitStack] = []


def install() -> None:
    """Runs every convolution, deformable convolution and LRN of the process on tapwise. A second call does nothing.

    Models stay as they are, whenever they were built or imported. What tapwise has no kernel for goes to the
    original, and `report()` says why.
    """
    with _switching, contextlib.ExitStack() as routes:
        if not _installed:
            for route in tally.counting, conv.routed, deform.routed, lrn.routed, mmcv.routed, _separate_compiler_cache:
                routes.enter_context(route())
            _installed.append(routes.pop_all())


def uninstall() -> None:
    """Undoes `install()`, if it was called."""
    with _switching:
        if _installed:
            _installed.pop().close()


@contextlib.contextmanager
def _separate_compiler_cache() -> Iterator[None]:
    """`torch.compile` files its work on disk by the calls that a model makes, which now lead to other operators."""
    config = torch.compiler.config
    config.cache_key_tag += "+tapwise"
    yield
    config.cache_key_tag = config.cache_key_tag.removesuffix("+tapwise")

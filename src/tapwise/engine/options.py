"""The constraints on the choice of algorithm: for the process, for a scope, and from the environment."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypedDict, Unpack

from tapwise import environment
from tapwise.backends import catalogue
from tapwise.backends.algorithm import ATTRIBUTES
from tapwise.errors import ArgumentError
from tapwise.problems import arguments, notation

EFFORTS = ("off", "fast", "exhaustive")


class Options(NamedTuple):
    algorithm: str | None = None
    workspace_limit: int | None = None
    require: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    tf32: bool | None = None  # None follows the array library's switch
    search: str = "off"

    def changed(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    def __str__(self) -> str:
        shown = {name: set(value) if isinstance(value, frozenset) else value for name, value in self.changed().items()}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items()) or "default options"


class Changes(TypedDict, total=False):
    algorithm: str | None
    workspace_limit: int | None
    require: Collection[str] | None
    exclude: Collection[str] | None
    tf32: bool | None
    search: str | None


_Overrides = tuple[tuple[str, Any], ...]

_scoped: ContextVar[_Overrides] = ContextVar("tapwise_options", default=())
_configured: _Overrides = ()
_configuring = threading.Lock()


def current() -> Options:
    return _resolve(_configured, _scoped.get())


@contextlib.contextmanager
def options(**changes: Unpack[Changes]) -> Iterator[None]:
    """Sets options for a `with` block, in this thread or task only. None resets one to its default.

    Args:
        algorithm: the name of the algorithm for every pass that has one of that name.
        workspace_limit: the most scratch memory that a call may use, in bytes.
        require: attributes that the algorithm must have, such as `{"deterministic"}`.
        exclude: attributes that it must not have.
        tf32: whether float32 products on a GPU may be rounded to TF32.
        search: "fast" or "exhaustive" times the candidates for each problem that the tuning cache lacks.

    A backward pass runs under the options of its forward pass.
    """
    scoped = _merge(_scoped.get(), changes)
    _resolve(_configured, scoped)
    token = _scoped.set(scoped)
    try:
        yield
    finally:
        _scoped.reset(token)


def configure(**changes: Unpack[Changes]) -> None:
    """Sets the process's defaults for the `options`, overriding the TAPWISE_ environment variables."""
    global _configured
    with _configuring:
        configured = _merge(_configured, changes)
        _resolve(configured, ())
        _configured = configured


def _merge(overrides: _Overrides, changes: Mapping[str, Any]) -> _Overrides:
    checked = {name: check(name, value, name) for name, value in changes.items()}
    return tuple((dict(overrides) | checked).items())


@functools.lru_cache(maxsize=256)
def _resolve(configured: _Overrides, scoped: _Overrides) -> Options:
    resolved = Options(**(_from_environment() | dict(configured) | dict(scoped)))
    if both := resolved.require & resolved.exclude:
        raise ArgumentError(f"require and exclude both hold {', '.join(sorted(both))}; expected no attribute in both")
    return resolved


@functools.cache
def _from_environment() -> dict[str, Any]:
    texts = {name: text for name in Options._fields if (text := environment.variable(name))}
    return {
        name: check(name, notation.read_value("".join(text.lower().split())), f"TAPWISE_{name.upper()}")
        for name, text in texts.items()
    }


def check(name: str, value: Any, label: str) -> Any:
    arguments.one_of("an option", name, Options._fields)
    return Options._field_defaults[name] if value is None else _CHECKS[name](label, value)


def _attributes(label: str, value: Any) -> frozenset[str]:
    names = value if isinstance(value, set | frozenset | list | tuple) else [value]
    return frozenset(arguments.one_of(f"an attribute in {label}", name, ATTRIBUTES) for name in names)


def _flag(label: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentError(f"{label} is {value!r}; expected true or false")
    return bool(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "algorithm": lambda label, value: arguments.one_of(label, value, sorted(catalogue.NAMES)),
    "workspace_limit": lambda label, value: arguments.integer(label, value, least=0),
    "require": _attributes,
    "exclude": _attributes,
    "tf32": _flag,
    "search": lambda label, value: arguments.one_of(label, value, EFFORTS),
}

"""Functions that run in a kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapwise.backends.cpu.runtime import numba_private, sources
from tapwise.backends.cpu.simd.loops import mark_unrolled_loops


def routine(function: Callable[..., Any]) -> Any:
    """A kernel or a part of one, compiled for each set of argument types and inlined into its callers."""
    return _define(function, lambda *argument_types: function, "alwaysinline")


def outlined(function: Callable[..., Any]) -> Any:
    """A `routine` that stays a function: for a large one with several callers, or one that needs every register."""
    return _define(function, lambda *argument_types: function, "noinline")


def generic(choose: Callable[..., Any]) -> Any:
    """A `routine` whose body depends on its arguments' types: `choose` takes those and returns a plain function."""
    return _define(choose, choose, "alwaysinline")


def _define(declared: Callable[..., Any], choose: Callable[..., Any], inlining: str) -> Any:
    declaration = inspect.signature(declared)

    @functools.cache
    def lower(*argument_types: Any) -> numba_private.Lowered:
        lowered = numba_private.lower(choose(*argument_types), argument_types)
        lowered.definition.attributes.add(inlining)
        mark_unrolled_loops(lowered.definition)
        return lowered

    def type_call(typingctx: Any, *args: Any, **kwargs: Any) -> Any:
        call = declaration.bind(*args, **kwargs)
        call.apply_defaults()
        lowered = lower(*(types.none if given is None else given for given in call.args))

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            return lowered.call(context, builder, arguments)

        return lowered.signature, generate

    parameters = [inspect.Parameter("typingctx", inspect.Parameter.POSITIONAL_ONLY), *declaration.parameters.values()]
    type_call.__signature__ = declaration.replace(parameters=parameters)  # type: ignore[attr-defined]
    type_call.__name__, type_call.__doc__ = declared.__name__, declared.__doc__
    defined = intrinsic(type_call)
    defined.lower, defined.parameters = lower, tuple(declaration.parameters)
    defined.identity = identify(declared)
    return defined


def identify(value: Any) -> str:
    """Text that differs between any two functions, or values captured by them, that could compile differently."""
    if isinstance(value, tuple):
        return f"{type(value).__name__}({', '.join(map(identify, value))})"
    if not inspect.isfunction(value):
        return getattr(value, "identity", None) or repr(value)
    captured = identify(tuple(cell.cell_contents for cell in value.__closure__ or ()))
    return f"{value.__qualname__}:{value.__code__.co_firstlineno}:{sources.fingerprint(value.__module__)}{captured}"

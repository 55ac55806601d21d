"""Every use of Triton below its `kernel[grid](...)` interface.

That interface binds, specialises and hashes the arguments at every launch, and recompiles when a size happens to
become 1 or a multiple of 16. Here the caller says what is specialised, and a launch is one call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

Path = tuple[int, ...]  # a parameter's position, then positions within nested tuples


class Variant(NamedTuple):
    """All that decides a kernel's machine code."""

    kernel: Any
    types: tuple[Any, ...]  # for each parameter, Triton's name of its type, or a tuple of those
    constants: tuple[tuple[Path, Any], ...]
    divisors: tuple[tuple[Path, int], ...]
    options: tuple[tuple[str, Any], ...]
    arch: str


def compile_variant(variant: Variant) -> Any:
    """Compiles, or reads Triton's cache on disk. Needs no GPU."""
    arch = variant.arch
    if arch.startswith("sm_"):
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    else:
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        {path: _with_constant_fields(value) for path, value in variant.constants},
        {path: [["tt.divisibility", divisor]] for path, divisor in variant.divisors},
    )
    # Outside debug mode the overflow checks are dropped again, but only after they have been compiled.
    return triton.compile(source, target, {"sanitize_overflow": False, **dict(variant.options)})


def _with_constant_fields(value: Any) -> Any:
    """A kernel can take a frozen dataclass as one constant, but needs each field to be a constant too."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return dataclasses.replace(value, **{name: _constant(field) for name, field in vars(value).items()})


def _constant(value: Any) -> Any:
    return tl.constexpr(tuple(map(_constant, value)) if isinstance(value, tuple) else value)


def shared_bytes(compiled: Any) -> int:
    return int(compiled.metadata.shared)


def launcher(variant: Variant, device: str) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`(run, handles)`, to be called as `run(*grid, stream, *handles, *arguments)` while `device` is current."""
    compiled = _loaded(variant, device)
    # The last three are launch metadata and the hooks of Triton's profiler.
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


@functools.cache
def _loaded(variant: Variant, device: str) -> Any:
    """Kept for good: Triton unloads a kernel once nothing refers to it, and a CUDA graph may still replay it."""
    return compile_variant(variant)

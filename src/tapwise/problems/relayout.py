"""Copying between any two layouts, and the canonical form that algorithms work on."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from tapwise.errors import ArgumentError
from tapwise.problems import dtypes
from tapwise.problems.joint import join
from tapwise.problems.problem import (
    OVERWRITE,
    Blend,
    Problem,
    check_floats,
    check_one_device,
    check_writable,
    explained,
)
from tapwise.problems.spec import Spec


class Axis(NamedTuple):
    """One axis of a copy, with its stride in elements on each side."""

    size: int
    src: int
    dst: int


class Canonical(NamedTuple):
    """A copy with as few axes as possible (at least one), in order of falling, positive destination stride."""

    axes: tuple[Axis, ...]
    src_start: int  # in elements; not zero where an axis was reversed
    dst_start: int


@dataclass(frozen=True)
class Relayout(Problem):
    """Copies `src` to `dst`, pairing elements in row-major order and converting them if `dst` is another float type."""

    name = "relayout"
    inputs = ("src",)
    outputs = ("dst",)

    src: Spec
    dst: Spec
    blend: Blend = OVERWRITE

    @classmethod
    def create(cls, *, src: Spec, dst: Spec | None = None, blend: Any = None) -> Relayout:
        dst = dst or src.dense()
        blend = Blend.of(blend)
        check_one_device({"src": src, "dst": dst})
        check_writable("dst", dst)
        if src.size != dst.size:
            raise ArgumentError(
                f"dst has {dst.size} elements (shape {dst.shape}); expected {src.size}, as src of shape {src.shape} has"
            )
        if src.dtype != dst.dtype or blend != OVERWRITE:
            check_floats({"dst, which is converted or blended,": dst})
            if src.dtype not in (*dtypes.FLOATS, *dtypes.INTEGERS, "bool"):
                raise ArgumentError(
                    f"src has dtype {explained(src.dtype)}; expected a type that converts to {dst.dtype}"
                )
        return cls(src, dst, blend)

    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def moves_bits(self) -> bool:
        """Whether elements arrive unchanged, so that only their size matters."""
        return self.src.dtype == self.dst.dtype and self.blend == OVERWRITE

    @functools.cached_property
    def canonical(self) -> Canonical | None:
        """None if the two shapes share no axes, like strided (2, 3) and (3, 2). Each side then has its own `runs()`."""
        paired = _pair_axes(self.src, self.dst)
        if paired is None:
            return None
        sizes, src, dst = zip(*paired or [Axis(1, 1, 1)], strict=True)
        shape, strides, starts = join(sizes, {"src": src, "dst": dst})
        return Canonical(tuple(map(Axis, shape, *strides.values())), *starts.values())


def _pair_axes(src: Spec, dst: Spec) -> list[Axis] | None:
    """Splits the axes of both sides until they have the same sizes."""
    if src.size == 0:
        return [Axis(0, 1, 1)]
    src_runs, dst_runs, axes = list(src.runs()), list(dst.runs()), []
    while src_runs:
        (src_size, src_stride), (dst_size, dst_stride) = src_runs.pop(), dst_runs.pop()
        size = min(src_size, dst_size)
        if max(src_size, dst_size) % size:
            return None
        axes.append(Axis(size, src_stride, dst_stride))
        if src_size > size:
            src_runs.append((src_size // size, src_stride * size))
        if dst_size > size:
            dst_runs.append((dst_size // size, dst_stride * size))
    return axes

"""From a flat index to a place in a strided array, without the GPU's slow integer division."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu.launch import Constant
from tapwise.problems.spec import ALIGNMENT, Spec


class Divisor(NamedTuple):
    """A run-time divisor, with Granlund and Montgomery's multiplier for it."""

    size: int
    multiplier: int
    shift: int


def divisor(size: int) -> Divisor:
    shift = (size - 1).bit_length()
    return Divisor(size, _wrapped((2**32 * (2**shift - size)) // size + 1), shift)


@triton.jit
def divide(index, by):
    """`index // by.size`, for an index that is not negative."""
    if index.dtype == tl.int64:
        return index // by.size
    else:
        unsigned = index.to(tl.uint32)
        return ((tl.umulhi(unsigned, by.multiplier.to(tl.uint32)) + unsigned) >> by.shift.to(tl.uint32)).to(tl.int32)


class Carry(NamedTuple):
    """Each `period` elements, a walk passes the end of an axis and jumps by `jump` more than its stride."""

    period: Divisor
    jump: int


class Walk(NamedTuple):
    """A row-major walk over some axes of an array."""

    stride: int | Constant
    carries: tuple[Carry, ...]
    depth: Constant  # their number, without which Triton 3.6 mistakes (2, 1) of them in two walks for (1, 2)


def walk(spec: Spec, wide: bool, axes: Sequence[int] | None = None) -> Walk:
    """The walk over `axes`, by default all. Evenly spaced axes merge, so a walk over dense memory divides nothing."""
    runs = (spec if axes is None else spec.permute(*axes)).runs() or ((1, 0),)
    carries, period = [], 1
    for (_, outer), (size, inner) in zip(runs[-2::-1], runs[::-1], strict=False):
        period, jump = period * size, outer - size * inner
        # 32-bit terms may overflow on the way, as long as their sum fits.
        carries.append(Carry(divisor(period), jump if wide else _wrapped(jump)))
    return Walk(Constant(1) if runs[-1][1] == 1 else runs[-1][1], tuple(carries), Constant(len(carries)))


@triton.jit
def offsets(index, along):
    """Where the elements at `index` of a `Walk` lie."""
    total = index * along.stride
    for k in tl.static_range(along.depth):
        total += divide(index, along.carries[k].period) * along.carries[k].jump.to(index.dtype)
    return total


@triton.jit
def vectors(array, starts, VECTOR: tl.constexpr):
    """Pointers to `VECTOR` elements from each of `starts`, which must be multiples of it."""
    if VECTOR == 1:
        # If it saw that neighbours are adjacent, Triton would give a thread several, yet access them one by one.
        return tl.max_contiguous(array + starts, 1)[:, None]
    else:
        return array + tl.multiple_of(starts[:, None] + tl.arange(0, VECTOR)[None, :], [1, VECTOR])


@triton.jit
def program_index(WIDE: tl.constexpr):
    return tl.program_id(0).to(tl.int64 if WIDE else tl.int32)


def vector_width(spec: Spec, axes: Sequence[int] | None = None, open_ended: bool = False) -> int:
    """How many elements of the walk over `axes` one aligned access can move, wherever the other axes put it.

    If the walk is `open_ended`, its caller deals with a last vector that is not whole.
    """
    axes = range(spec.ndim) if axes is None else axes
    *outer, (size, stride) = spec.permute(*axes).runs() or ((1, 1),)
    if stride != 1 or not spec.aligned:
        return 1
    others = spec.permute(*(axis for axis in range(spec.ndim) if axis not in axes)).runs()
    steps = [step for _, step in (*outer, *others)]
    return math.gcd(ALIGNMENT // spec.itemsize, 0 if open_ended and not outer else size, *steps)


def count(spec: Spec, axes: Iterable[int]) -> int:
    return math.prod(spec.shape[axis] for axis in axes)


def power_of_two(value: Any) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(math.ceil(value) - 1, 0).bit_length()


def _wrapped(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31

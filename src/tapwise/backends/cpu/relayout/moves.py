"""Moving runs of neighbouring elements: as bytes, or converted and blended."""

from typing import NamedTuple

import numpy as np

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.simd.types import HALVES, is_absent
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.problems.relayout import Relayout


class Conversion(NamedTuple):
    src: Constant
    dst: Constant
    result: float | np.float32  # the blend's factors, in the type of the arithmetic
    existing: float | np.float32


def conversion_of(problem: Relayout) -> Conversion | None:
    """None if the elements move as bytes. The arithmetic is wide enough that a plain conversion rounds only once."""
    if problem.moves_bits:
        return None
    src, dst = problem.src.dtype, problem.dst.dtype
    rounds_twice = dst in HALVES and "int" in src and problem.src.itemsize >= 4
    number = float if "float64" in (src, dst) or rounds_twice else np.float32
    return Conversion(Constant(src), Constant(dst), *map(number, problem.blend))


def widest_move(problem: Relayout, target: Target) -> Constant:
    """In the units of a run's length: bytes, or elements if they are converted."""
    return Constant(CACHE_LINE if problem.moves_bits else isa_of(target).lanes("float32"))


@simd.generic
def _typed(src, dst, conversion):
    if is_absent(conversion):
        return lambda src, dst, conversion: (src, dst)
    return lambda src, dst, conversion: (simd.pointer_to(src, conversion.src), simd.pointer_to(dst, conversion.dst))


@simd.generic
def _fetch(src, dst, index, conversion, LANES):
    """What is to be stored at `dst + index`."""
    if is_absent(conversion):
        return lambda src, dst, index, conversion, LANES: simd.load(src, index, LANES)

    def converted(src, dst, index, conversion, LANES):
        value = simd.convert(simd.load(src, index, LANES), conversion.result) * conversion.result
        if conversion.existing != 0:
            value += simd.convert(simd.load(dst, index, LANES), conversion.result) * conversion.existing
        return value

    return converted


@simd.routine
def _move_long_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
    """A run's last vector overlaps the one before. It is read before any is written, so nothing is blended twice."""
    end = length - LANES
    for run in range(count):
        source, target = _typed(src + src_offsets[run], dst + dst_offsets[run], conversion)
        last = _fetch(source, target, end, conversion, LANES)
        index = 0
        while index < end:
            simd.store(target, index, _fetch(source, target, index, conversion, LANES))
            index += LANES
        simd.store(target, end, last)


@simd.generic
def move_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
    """Moves `count` runs between the byte offsets given, in the widest vectors up to `LANES` that `length` fills."""
    if LANES.value == 1:
        return lambda src, src_offsets, dst, dst_offsets, count, length, conversion, LANES: _move_long_runs(
            src, src_offsets, dst, dst_offsets, count, 1, conversion, LANES
        )
    # Conversions have fewer widths, as each pair of types is compiled apart.
    narrower = LANES.value // 2 if is_absent(conversion) else 2 if LANES.value > 2 else 1

    def by_length(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
        if length >= LANES:
            _move_long_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES)
        else:
            move_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, simd.known(narrower))

    return by_length

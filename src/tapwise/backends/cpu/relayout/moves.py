"""Moving runs of neighbouring elements: as bytes, or converted and blended."""

from typing import Any, NamedTuple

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
    result: np.floating[Any]  # the blend's factors, in the type of the arithmetic
    existing: np.floating[Any]


def conversion_of(problem: Relayout) -> Conversion | None:
    """None if the elements move as bytes. The arithmetic is wide enough that a plain conversion rounds only once."""
    if problem.moves_bits:
        return None
    src, dst = problem.src.dtype, problem.dst.dtype
    rounds_twice = dst in HALVES and "int" in src and problem.src.itemsize >= 4
    number = np.float64 if "float64" in (src, dst) or rounds_twice else np.float32
    return Conversion(Constant(src), Constant(dst), number(problem.blend.result), number(problem.blend.existing))


def widest_move(problem: Relayout, target: Target) -> Constant:
    """In the units of a run's length: bytes, or elements if they are converted."""
    return Constant(CACHE_LINE if problem.moves_bits else isa_of(target).lanes("float32"))


@simd.routine
def _copy_run(src, dst, end, LANES):
    simd.store(dst, 0, simd.load(src, 0, LANES))
    if end > 0:
        if LANES == CACHE_LINE:  # narrower vectors serve only runs shorter than two of them
            index = LANES - (simd.address(dst) & (LANES - 1))  # stores that straddle lines are slower
            while index < end:
                simd.store(dst, index, simd.load(src, index, LANES))
                index += LANES
        simd.store(dst, end, simd.load(src, end, LANES))


@simd.routine
def _converted(src, dst, index, conversion, LANES):
    value = simd.convert(simd.load(src, index, LANES), conversion.result) * conversion.result
    if conversion.existing != 0:
        value += simd.convert(simd.load(dst, index, LANES), conversion.result) * conversion.existing
    return value


@simd.routine
def _convert_run(src, dst, end, conversion, LANES):
    last = _converted(src, dst, end, conversion, LANES)  # before any store, so that nothing is blended twice
    index = 0
    while index < end:
        simd.store(dst, index, _converted(src, dst, index, conversion, LANES))
        index += LANES
    simd.store(dst, end, last)


@simd.routine
def move_long_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
    """Runs of at least one vector. The last vector of each overlaps the one before."""
    end = length - LANES
    for run in range(count):
        source, target = src + src_offsets[run], dst + dst_offsets[run]
        if conversion is None:
            _copy_run(source, target, end, LANES)
        else:
            source_values = simd.pointer_to(source, conversion.src)
            _convert_run(source_values, simd.pointer_to(target, conversion.dst), end, conversion, LANES)


@simd.generic
def move_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
    """Moves `count` runs between the byte offsets given, in the widest vectors up to `LANES` that `length` fills."""
    if LANES.value == 1:
        return lambda src, src_offsets, dst, dst_offsets, count, length, conversion, LANES: move_long_runs(
            src, src_offsets, dst, dst_offsets, count, 1, conversion, LANES
        )
    # Conversions have fewer widths, as each pair of types is compiled apart.
    narrower = LANES.value // 2 if is_absent(conversion) else 2 if LANES.value > 2 else 1

    def by_length(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
        if length >= LANES:
            move_long_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES)
        else:
            move_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, simd.known(narrower))

    return by_length

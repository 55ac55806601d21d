"""Moving runs of neighbouring elements: as bytes, repeated, or converted and blended."""

from typing import Any, NamedTuple

import numpy as np

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.simd.types import HALVES, is_absent
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.problems.relayout import Relayout

WORDS = (1, 2, 4, 8)  # bytes
SHORTEST_REPETITION = 8


class Conversion(NamedTuple):
    src: Constant
    dst: Constant
    result: np.floating[Any]  # the blend's factors, in the type of the arithmetic
    existing: np.floating[Any]


class Repetition(NamedTuple):
    """Stands in for a conversion where each run is one word of the source, over and over."""

    word: Constant


def repetition_of(problem: Relayout) -> Repetition | None:
    """None unless the source is broadcast along the destination's rows."""
    if not problem.moves_bits or problem.src.itemsize not in WORDS or problem.canonical is None:
        return None
    size, src, dst = problem.canonical.axes[-1]
    repeats = (src, dst) == (0, 1) and size >= SHORTEST_REPETITION
    return Repetition(Constant(f"uint{8 * problem.src.itemsize}")) if repeats else None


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
            # Stores that straddle lines are slower, but in a short run so is a count that varies.
            index = LANES - (simd.address(dst) & (LANES - 1)) if end > 2 * LANES else LANES + 0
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
def _repeat_run(src, dst, end, LANES):
    value = simd.splat(src[0], LANES)
    for index in range(0, end, LANES):
        simd.store(dst, index, value)
    simd.store(dst, end, value)


@simd.generic
def _move_run(src, dst, end, conversion, LANES):
    if is_absent(conversion):
        return lambda src, dst, end, conversion, LANES: _copy_run(src, dst, end, LANES)
    if conversion.instance_class is Repetition:
        return lambda src, dst, end, conversion, LANES: _repeat_run(
            simd.pointer_to(src, conversion.word), simd.pointer_to(dst, conversion.word), end, LANES
        )
    return lambda src, dst, end, conversion, LANES: _convert_run(
        simd.pointer_to(src, conversion.src), simd.pointer_to(dst, conversion.dst), end, conversion, LANES
    )


@simd.routine
def move_long_runs(src, src_offsets, dst, dst_offsets, count, length, conversion, LANES):
    """Runs of at least one vector. The last vector of each overlaps the one before."""
    for run in range(count):
        _move_run(src + src_offsets[run], dst + dst_offsets[run], length - LANES, conversion, LANES)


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

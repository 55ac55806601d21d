"""The kernel, whose routine sees only whole vectors in contiguous rows. Other layouts pass through buffers in L1.

Layouts are run-time values, so a routine is compiled once for each element type, and once more if it is blended.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch, worker_count
from tapwise.backends.cpu.mapping.buffers import empty_buffer, format_of, rows_of, write_back
from tapwise.backends.cpu.mapping.layout import DIRECT, REPEATED, TRANSPOSED, lay_out
from tapwise.backends.cpu.relayout import tiles
from tapwise.backends.cpu.relayout.blocks import plain_block
from tapwise.backends.cpu.relayout.outlet import stream_out
from tapwise.backends.cpu.storage import CACHE_LINE, entries
from tapwise.backends.schedule import Schedule
from tapwise.problems.elementwise import Elementwise
from tapwise.problems.problem import OVERWRITE

# From main memory, prefetching saves costly formulas and short rows 15% of their time. In the cache it only costs.
PREFETCH_LINES = 16
LEAST_PREFETCHED_BYTES = 8 << 20  # of the output


class Formula(NamedTuple):
    function: Constant  # takes a vector of each input, then `parameters`
    parameters: tuple[Any, ...]
    is_costly: bool = False  # it takes several times as long as moving its operands in the cache


class _Stream(NamedTuple):
    DTYPE: Constant
    HAS_SECOND: Constant
    LINE: Constant  # elements in a cache line
    prefetches: bool


def add_mapping(schedule: Schedule, problem: Elementwise, formula: Formula) -> None:
    """Adds the step that blends the formula's results into the output, which may be an input's memory."""
    spec, isa = problem.operands[problem.outputs[0]], isa_of(schedule.target)
    # A costly formula is a long chain. Four registers side by side take 10% less time than two, and 25% less than one.
    lanes = (4 if formula.is_costly else 2) * isa.lanes("float64" if spec.dtype == "float64" else "float32")
    block = plain_block(spec.itemsize, lanes, lanes, isa.vector_bytes)
    operands, outlet = lay_out(problem, schedule, block, lanes)
    *inputs, y = operands

    # Streaming through the cache is about four times as fast as the launcher expects.
    is_streaming = not formula.is_costly and all(operand.access <= REPEATED for operand in operands)
    work = len(operands) * spec.size * max(spec.itemsize, 4) / (4 if is_streaming else 1)
    # With one task each, as in PyTorch, a thread finds its part in its own cache: a third less time at 1 MiB.
    tasks = worker_count(schedule.target, y.tiling.tiles, work)
    # A transposed tile's rows are too short to look ahead in.
    prefetches = spec.nbytes >= LEAST_PREFETCHED_BYTES and all(operand.access != TRANSPOSED for operand in inputs)
    has_second, call = len(inputs) > 1, (formula.function, formula.parameters)
    launch(
        schedule,
        _map_tiles,
        tasks,
        work,
        a=inputs[0],
        b=inputs[1] if has_second else None,
        y=y._replace(tiling=y.tiling._replace(tasks=tasks)),
        outlet=outlet,
        formula=call if has_second else (Constant(_of_first), call),
        blend=None if problem.blend == OVERWRITE else tuple(problem.blend),
        stream=_Stream(Constant(spec.dtype), Constant(has_second), Constant(CACHE_LINE // spec.itemsize), prefetches),
        FORMAT=format_of(block, lanes),
    )


@simd.routine
def _of_first(a, b, formula):
    return formula[0](a, formula[1])


@simd.routine
def _map_tiles(task, worker, a, b, y, outlet, formula, blend, stream, FORMAT):
    a_buffer, b_buffer, y_buffer = empty_buffer(), empty_buffer(), empty_buffer()
    first, stop = tiles.tiles_of(task, y.tiling)
    for tile in range(first, stop):
        source, target, length, rows, _ = tiles.locate(tile, a.tiling, a.start, y.start)
        left = right = rows_of(a, source, length, rows, a_buffer, FORMAT)
        if b is not None:
            right = rows_of(b, tiles.locate(tile, b.tiling, b.start, y.start)[0], length, rows, b_buffer, FORMAT)
        if blend is not None:
            rows_of(y, target, length, rows, y_buffer, FORMAT)
        results = target if y.access == DIRECT and not outlet.streams else y_buffer[0]
        for row in range(rows):
            a_row = simd.pointer_to(left[0] + left[1][row], stream.DTYPE), left[2]
            b_row = simd.pointer_to(right[0] + right[1][row], stream.DTYPE), right[2]
            y_row = simd.pointer_to(results + entries(y.places)[row], stream.DTYPE)
            _map_row(a_row, b_row, y_row, length, formula, blend, stream, FORMAT.LANES)
        if y.access != DIRECT:
            write_back(y, target, length, rows, y_buffer, FORMAT)
        elif blend is None and outlet.streams:
            next_tile = tiles.locate(tile + 1, a.tiling, a.start, y.start)[0]
            stream_out(results, target, outlet, rows, length * FORMAT.SHAPE.WORD, next_tile, 0)
    if outlet.bypasses:
        simd.fence()


@simd.routine
def _map_row(a, b, y, length, formula, blend, stream, LANES):
    """`a` and `b` are each a pointer and a mask for the index.

    The last vector overlaps the one before. It is computed before any store, as y may be an input.
    """
    index, end = 0, simd.maximum(length - LANES, 0)
    last = _result(a, b, y, end, formula, blend, LANES)
    while index < end:
        if stream.prefetches:
            for line in simd.unrolled((LANES + stream.LINE - 1) // stream.LINE):
                ahead = index + (PREFETCH_LINES + line) * stream.LINE
                simd.prefetch(y, ahead)
                simd.prefetch(a[0], ahead & a[1])
                if stream.HAS_SECOND:
                    simd.prefetch(b[0], ahead & b[1])
        simd.store(y, index, _result(a, b, y, index, formula, blend, LANES))
        index += LANES
    simd.store(y, end, last)


@simd.routine
def _result(a, b, y, index, formula, blend, LANES):
    value = formula[0](simd.load(a[0], index & a[1], LANES), simd.load(b[0], index & b[1], LANES), formula[1])
    if blend is not None:
        value *= blend[0]
        if blend[1] != 0:
            value += simd.load(y, index, LANES) * blend[1]
    return value

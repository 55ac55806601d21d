"""Copies made of runs that are contiguous in both operands, from a single long one down to single elements."""

from collections.abc import Iterable
from typing import NamedTuple

from tapwise.backends.algorithm import REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch
from tapwise.backends.cpu.relayout import tiles, transpose
from tapwise.backends.cpu.relayout.moves import conversion_of, move_runs, repetition_of, widest_move
from tapwise.backends.cpu.relayout.outlet import BUFFER_BYTES, bypasses_caches, is_streamed, outlet_of, stream_out
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries, stack_bytes
from tapwise.backends.schedule import Schedule
from tapwise.problems.relayout import Axis, Relayout

TILE_BYTES = 64 << 10
ROWS = 64  # short runs in a tile's row: enough to hide the loop's start, while their source lines stay in L1
FEWEST_ROWS = 8
MOST_ROWS = 512  # bounds the tables that a plan holds
ELEMENTS_PER_TASK = 4096
LONG_RUN_BYTES = 4 * CACHE_LINE  # the processor's own prefetcher follows it, and a buffer would only add a copy


class _Offsets(NamedTuple):
    src_rows: Table
    dst_rows: Table  # in the buffer, if the outlet streams
    src_columns: Table
    dst_columns: Table


@simd.routine
def _copy_tiles(task, worker, src, dst, tiling, offsets, outlet, conversion, LANES):
    outbox, src_rows, dst_rows = stack_bytes(BUFFER_BYTES), entries(offsets.src_rows), entries(offsets.dst_rows)
    first, stop = tiles.tiles_of(task, tiling)
    for tile in range(first, stop):
        sources, targets, length, rows, columns = tiles.locate(tile, tiling, src, dst)
        next_tile, fetched = tiles.locate(tile + 1, tiling, src, dst)[0] if outlet.streams else src, 0
        for column in range(columns):
            source = sources + entries(offsets.src_columns)[column]
            target = targets + entries(offsets.dst_columns)[column]
            move_runs(source, src_rows, outbox if outlet.streams else target, dst_rows, rows, length, conversion, LANES)
            if conversion is None and outlet.streams:
                fetched = stream_out(outbox, target, outlet, rows, length, next_tile, fetched)
    if outlet.bypasses:
        simd.fence()


@simd.routine
def _offset(runs, index):
    """Of the element at a row-major `index`. `runs` holds their number, then (size, stride) from the innermost."""
    offset = 0
    for run in range(runs[0]):
        offset += index % runs[1 + 2 * run] * runs[2 + 2 * run]
        index //= runs[1 + 2 * run]
    return offset


@simd.routine
def _copy_elements(task, worker, src, dst, src_runs, dst_runs, size, length, conversion, LANES):
    no_offset = simd.pointer_to(simd.address(simd.local(0, 1)), "int64")
    for index in range(task * ELEMENTS_PER_TASK, simd.minimum((task + 1) * ELEMENTS_PER_TASK, size)):
        source, target = src + _offset(entries(src_runs), index), dst + _offset(entries(dst_runs), index)
        move_runs(source, no_offset, target, no_offset, 1, length, conversion, LANES)


def _cut_both_ways(axes: list[Axis], area: int) -> tuple[tiles.Side, tiles.Side]:
    """The sides of a tile of about `area` runs, that of the inner loop first."""
    row_axes, column_axes, _ = tiles.share_out(axes, lambda axis, extent: True, lambda axis, extent: True)
    follows_source = bool(axes) and abs(axes[0].src) < CACHE_LINE <= axes[0].size  # as in a slice with a step
    rows = tiles.cut(row_axes, min(MOST_ROWS, max(ROWS, area // (1 if follows_source else tiles.extent(column_axes)))))
    columns = tiles.cut(column_axes, min(MOST_ROWS, max(1, area // rows.count)))
    return (columns, rows) if rows.count < min(FEWEST_ROWS, columns.count) else (rows, columns)


def _schedule_tiles(problem: Relayout, schedule: Schedule) -> None:
    length, axes = tiles.byte_axes(problem)
    sizes = problem.src.itemsize, problem.dst.itemsize
    along = Axis(length * sizes[0], 1, 1) if problem.moves_bits else Axis(length, *sizes)
    lanes = widest_move(problem, schedule.target)
    if repetition := repetition_of(problem):
        along = axes.pop(0)
        length, lanes = along.size, Constant(isa_of(schedule.target).vector_bytes // along.dst)
    unit = max(along.src, along.dst)
    run = tiles.cut([along], TILE_BYTES // unit)
    area = max(1, TILE_BYTES // (run.count * unit))

    if length * sizes[0] >= CACHE_LINE:  # no line is read twice, so the destination is written in order
        sides = run, tiles.cut(axes, min(MOST_ROWS, area)), tiles.cut([], 1)
        guide = [side.as_destination() for side in sides]
    else:
        sides, guide = (run, *_cut_both_ways(axes, area)), None
    _, rows, columns = sides
    tiling = tiles.lay_tiles(sides, schedule.target, guide)
    run_bytes = run.longest * along.dst
    is_scattered = problem.moves_bits and not repetition and run_bytes < LONG_RUN_BYTES
    large = is_scattered and is_streamed(problem.dst.nbytes, schedule.target)
    outlet = outlet_of(rows, (run_bytes, run_bytes), sides, large, bypasses_caches(problem.dst.nbytes, schedule.target))
    dst_rows = outlet.places(rows.longest, run_bytes) if outlet.streams else rows.offsets("dst")
    launch(
        schedule,
        _copy_tiles,
        tiling.tasks,
        problem.src.nbytes + problem.dst.nbytes,
        **tiles.byte_views(problem, schedule),
        tiling=tiling,
        offsets=_Offsets(rows.offsets("src"), dst_rows, columns.offsets("src"), columns.offsets("dst")),
        outlet=outlet,
        conversion=repetition or conversion_of(problem),
        LANES=lanes,
    )


def _schedule_elements(problem: Relayout, schedule: Schedule) -> None:
    src_runs, dst_runs = (
        Table([len(spec.runs()), *(n for size, stride in spec.runs()[::-1] for n in (size, stride * spec.itemsize))])
        for spec in (problem.src, problem.dst)
    )
    launch(
        schedule,
        _copy_elements,
        -(-problem.src.size // ELEMENTS_PER_TASK),
        problem.src.size * 256,  # an element's divisions take about as long as moving this many bytes
        **tiles.byte_views(problem, schedule),
        src_runs=src_runs,
        dst_runs=dst_runs,
        size=problem.src.size,
        length=problem.src.itemsize if problem.moves_bits else 1,
        conversion=conversion_of(problem),
        LANES=widest_move(problem, schedule.target),
    )


class Runs(Solver[Relayout, None]):
    """Runs that are contiguous in both operands, arranged along any axes."""

    most_axes: int | None = None  # around the runs

    def configs(self, problem: Relayout, target: Target) -> Iterable[None]:
        if problem.canonical is None:
            raise Declined("the two shapes have no axes in common")
        length, axes = tiles.byte_axes(problem)
        if length == 1 and axes:
            raise Declined("no axis is contiguous in both arrays")
        if self.most_axes is not None and len(axes) > self.most_axes:
            raise Declined(f"the copy has {len(axes) + 1} axes that cannot be merged; it takes {self.most_axes + 1}")
        return [None]

    def attributes(self, problem: Relayout, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Relayout, config: None, schedule: Schedule) -> None:
        _schedule_tiles(problem, schedule)

    def favours(self, problem: Relayout, config: None, target: Target) -> bool:
        return not transpose.is_worthwhile(problem, target)  # a run of 2, 4 or 8 bytes can be its element


class Copy(Runs):
    """One run."""

    most_axes = 0


class Pitched(Runs):
    """Evenly spaced runs."""

    most_axes = 1


class Gather(Solver[Relayout, str]):
    """Any strides. Shapes with no axes in common meet in dense scratch memory, or else go element by element."""

    def configs(self, problem: Relayout, target: Target) -> Iterable[str]:
        return ["tiles"] if problem.canonical else ["staged", "elements"]

    def attributes(self, problem: Relayout, config: str) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Relayout, config: str, schedule: Schedule) -> None:
        if config == "tiles":
            _schedule_tiles(problem, schedule)
        elif config == "elements":
            _schedule_elements(problem, schedule)
        else:
            staged = schedule.scratch([problem.src.size], problem.src.dtype)
            schedule.copy(schedule["src"], staged)
            schedule.copy(staged, schedule["dst"], problem.blend)

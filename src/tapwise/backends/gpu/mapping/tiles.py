"""Two-dimensional tiles, read along the source's fastest axes and written along the destination's.

A tile's rows and columns may each span several axes, so that short axes still fill it. The rest form a batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import Target
from tapwise.backends.gpu import blending, indexing
from tapwise.backends.gpu.indexing import Walk, count, divide, offsets, power_of_two, program_index
from tapwise.backends.gpu.launch import Constant, Multiple, launch
from tapwise.backends.gpu.mapping.task import Task, evaluate
from tapwise.backends.schedule import Schedule
from tapwise.problems.spec import Spec

SIDE = 64  # a tile's usual side: at least 128 bytes, a cache line, of all but single bytes
LEAST_AREA = SIDE * SIDE // 2
LONG_SIDE = 6 * SIDE  # a last tile that is not whole then wastes few lanes


class Config(NamedTuple):
    rows: tuple[int, ...]  # axes, outermost first
    columns: tuple[int, ...]
    block_rows: int
    block_columns: int
    num_warps: int


class Access(NamedTuple):
    """How a kernel finds a tile of one array."""

    batch: Walk
    rows: Walk
    columns: Walk
    transposed: Constant  # it is fastest along the rows
    vector: Constant


def configs(
    task: Task, target: Target, rows: tuple[int, ...], columns: tuple[int, ...], squarest: bool = True
) -> list[Config]:
    dst = task.dst.spec
    areas = [SIDE * SIDE // (2 if task.itemsize == 8 else 1), SIDE * SIDE // 4]
    is_small = dst.size < areas[0] * 4 * target.workers
    sides = count(dst, rows), count(dst, columns)
    blocks = [_block(*sides, area, squarest) for area in (areas[::-1] if is_small else areas)]
    return [Config(rows, columns, height, width, 8 if height * width > 2048 else 4) for height, width in blocks]


def _block(rows: int, columns: int, area: int, squarest: bool = True) -> tuple[int, int]:
    """The squarest or else the widest tile of at most `area` that overhangs neither side by much."""
    height, width = _longest_fit(rows), _longest_fit(columns)
    while height * width > area:
        height, width = (height // 2, width) if height >= (width if squarest else 2) else (height, width // 2)
    return height, width


def _longest_fit(size: int) -> int:
    side = power_of_two(size)
    while side > SIDE // 2 and -size % side > size / 4:
        side //= 2
    return side


def transposing_groups(src: Spec, dst: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes for rows and for columns: each side's fastest, joined by its next ones while it is short."""
    src_order, dst_order = _fastest_first(src), _fastest_first(dst)
    rows: list[int] = []
    columns = dst_order[:1]
    while True:
        free = [axis for axis in dst_order if axis not in rows + columns]
        height, width = count(dst, rows), count(dst, columns)
        choices = [
            (bool(group) and order.index(axis) != order.index(group[-1]) + 1, size, group, axis)
            for size, group, order in ((height, rows, src_order), (width, columns, dst_order))
            for axis in [axis for axis in order if axis in free][:1]
            if size < LONG_SIDE
        ]
        skips, _, group, axis = min(choices, key=lambda choice: choice[:2], default=(True, 0, [], None))
        # A side takes an axis that is not its next in memory only if the tile would otherwise be too small.
        if axis is None or (skips and height * width >= LEAST_AREA):
            return tuple(rows[::-1]), tuple(columns[::-1])
        group.append(axis)


def _fastest_first(spec: Spec) -> list[int]:
    """Broadcast axes come last, as the cache serves them in any order."""
    axes = (axis for axis in range(spec.ndim) if spec.shape[axis] > 1)
    return sorted(axes, key=lambda axis: (spec.strides[axis] == 0, abs(spec.strides[axis])))


def fastest_axis(spec: Spec) -> int | None:
    return next(iter(_fastest_first(spec)), None)


def add(schedule: Schedule, task: Task, config: Config) -> None:
    dst, rows, columns = task.dst.spec, config.rows, config.columns
    # Programs that run together should share cache lines and memory pages, on either side.
    batch = sorted(
        (axis for axis in range(dst.ndim) if axis not in rows + columns),
        key=lambda axis: -min(dst.strides[axis], abs(task.a.spec.strides[axis])),
    )

    def access(spec: Spec) -> Access:
        transposed = fastest_axis(spec) in rows
        along, block = (rows, config.block_rows) if transposed else (columns, config.block_columns)
        return Access(
            batch=indexing.walk(spec, task.wide, batch),
            rows=indexing.walk(spec, task.wide, rows),
            columns=indexing.walk(spec, task.wide, columns),
            transposed=Constant(transposed),
            vector=Constant(min(indexing.vector_width(spec, along), block)),
        )

    accesses = {f"{name}_access": access(view.spec) for name, view in task.views.items()}

    def side(axes: tuple[int, ...], transposed: bool) -> Multiple:
        widths = [access.vector.value for access in accesses.values() if access.transposed.value == transposed]
        return Multiple(count(dst, axes), max(widths, default=1))

    row_tiles = triton.cdiv(count(dst, rows), config.block_rows)
    column_tiles = triton.cdiv(count(dst, columns), config.block_columns)
    launch(
        schedule,
        map_tiles,
        [count(dst, batch) * row_tiles * column_tiles],
        **task.arguments(),
        **{"b_access": None} | accesses,
        height=side(rows, True),
        width=side(columns, False),
        row_tiles=indexing.divisor(row_tiles),
        column_tiles=indexing.divisor(column_tiles),
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLUMNS=config.block_columns,
        num_warps=config.num_warps,
    )


@triton.jit
def map_tiles(
    dst,
    a,
    b,
    dst_access,
    a_access,
    b_access,
    height,
    width,
    row_tiles,
    column_tiles,
    parameters,
    blend,
    FUNCTION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
):
    tile = program_index(WIDE)
    band = divide(tile, column_tiles)
    batch = divide(band, row_tiles)
    rows = (band - batch * row_tiles.size.to(tile.dtype)) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (tile - band * column_tiles.size.to(tile.dtype)) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    place = batch, rows, columns, (rows < height)[:, None] & (columns < width)[None, :]

    b_values = None if b is None else _load(b, b_access, place)
    result = evaluate(_load(a, a_access, place), b_values, parameters, FUNCTION)
    pointers, mask = _line(dst, dst_access, place)
    blending.store(pointers, result.reshape(pointers.shape), mask, blend)


@triton.jit
def _load(array, access, place):
    _, rows, columns, _ = place
    values = tl.load(*_line(array, access, place))
    if access.transposed:
        return values.reshape(columns.shape[0], rows.shape[0]).T
    else:
        return values.reshape(rows.shape[0], columns.shape[0])


@triton.jit
def _line(array, access, place):
    """A tile's pointers and mask on one axis, in the array's own order.

    Given two axes and no vectors, Triton cannot tell which to spread a warp along, and its releases guess differently.
    """
    batch, rows, columns, mask = place
    slow, fast = offsets(rows, access.rows), offsets(columns, access.columns)
    if access.transposed:
        slow, fast, mask = fast, slow, mask.T
    places = ((offsets(batch, access.batch) + slow)[:, None] + fast[None, :]).reshape(mask.numel)
    places = tl.max_contiguous(tl.multiple_of(places, access.vector), access.vector)
    return array + places, tl.max_constancy(mask.reshape(mask.numel), access.vector)

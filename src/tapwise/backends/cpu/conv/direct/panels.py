"""The forward pass with output channels in the lanes, for channels-last arrays. It reads x and writes y in place.

A register tile has some positions as its rows, and one panel of a group's outputs as its columns. Each row reads runs
of adjacent inputs: one for each tap, or for each row of taps where those are adjacent too. Padding is a run of zeros.
"""

from typing import NamedTuple

import numpy as np

from tapwise.backends.algorithm import Target
from tapwise.backends.conv import oriented
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.direct.division import BUFFER_BYTES, TASKS_PER_THREAD, Layer
from tapwise.backends.cpu.conv.epilogue import clamp, finish
from tapwise.backends.cpu.conv.images import Image, at, load_lanes
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.product import Tile, accumulate
from tapwise.backends.cpu.storage import Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv

LEAST_FILL = 0.85  # of the lanes; positions fill them better below that, which pays for turning both arrays
LONGEST_SUM = 1 << 14  # as one chain of float32 additions, whose error is then about 3e-6


class Panels(NamedTuple):
    """The configuration."""

    vectors: int  # across a panel


def panels_for(problem: Conv, target: Target) -> Panels | None:
    """The widest panels that waste few lanes, if this kernel suits the problem."""
    layer, sizes = Layer.of(problem, target), problem.sizes
    adjacent = problem.y.strides[1] == 1 and (problem.x.strides[1] == 1 or sizes.in_channels == 1)
    if problem.dtype != layer.dtype or not adjacent or sizes.group_inputs * sizes.window.taps > LONGEST_SUM:
        return None

    def fill(vectors: int) -> float:
        return sizes.group_outputs / (sizes.group_outputs + -sizes.group_outputs % (vectors * layer.lanes))

    vectors = max((isa_of(target).registers // 8, 3, 2), key=lambda count: min(fill(count), 0.95))
    return Panels(vectors) if fill(vectors) >= LEAST_FILL else None


class _Window(NamedTuple):
    batch: int
    image: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    reach: tuple[int, ...]  # from the first tap to the last
    taps: int
    places: Table  # of each tap: its plane, row and column from the first tap's, and its offset in x
    joined: int  # taps in one run, where no padding comes between


class _Tasks(NamedTuple):
    """Tasks run over (strip, part): a range of the panels of all groups, and a range of the tiles of positions."""

    inputs: int  # of a group
    outputs: int
    group_panels: int
    panels: int
    strips: int
    tiles: int
    parts: int


def add_panels(schedule: Schedule, problem: Conv, config: Panels) -> None:
    layer = Layer.of(problem, schedule.target)
    sizes, window = layer.sizes, layer.sizes.window
    tile = Tile.fitting(isa_of(schedule.target), config.vectors, layer.lanes, bundled=False)
    x, tasks = Image.of(layer.x_view(schedule["x"])), _divide(layer, tile, schedule.target.workers)
    count = tasks.strips * tasks.parts
    places = np.indices(window.kernel).reshape(3, -1).T * window.dilation
    joined = window.kernel[2] if x.column * window.dilation[2] == sizes.group_inputs else 1
    sliding = window.image, window.output, window.kernel, window.stride, window.before, tuple(map(int, places[-1]))
    table = Table(np.column_stack([places, places @ (x.plane, x.row, x.column)]))
    words = (window.taps + 6) * tile.ROWS.value + 16  # threads keep off each other's cache lines
    launch(
        *(schedule, _panels, count, layer.work),
        x=x,
        weights=_packed(schedule, layer.w_view(oriented(schedule["w"], problem)), layer, tile.width),
        zeros=Table(np.zeros(sizes.in_channels)),
        epilogue=layer.epilogue(schedule, problem),
        tables=schedule.scratch((worker_count(schedule.target, count, layer.work), words), "int64"),
        words=words,
        window=_Window(sizes.batch, *sliding, window.taps, table, joined),
        tasks=tasks,
        tile=tile,
    )


def _divide(layer: Layer, tile: Tile, workers: int) -> _Tasks:
    """A strip's weights stay in a level-2 cache while the positions pass through."""
    sizes = layer.sizes
    group_panels = -(-sizes.group_outputs // tile.width)
    panels, tiles = sizes.groups * group_panels, -(-sizes.batch * sizes.pixels // tile.ROWS.value)
    fitting = max(1, BUFFER_BYTES // (sizes.group_inputs * sizes.window.taps * tile.width * layer.itemsize))
    wanted = 1 if workers == 1 else 2 * TASKS_PER_THREAD * workers
    strips = min(panels, max(-(-panels // fitting), -(-wanted // -(-tiles // 16))))
    parts = min(tiles, -(-wanted // strips))
    return _Tasks(sizes.group_inputs, sizes.group_outputs, group_panels, panels, strips, tiles, parts)


def _packed(schedule: Schedule, w: View, layer: Layer, width: int) -> View:
    """(group, panel, *kernel, input, output), a group's last panel padded with zeros."""
    sizes = layer.sizes
    w = w.reshape(sizes.groups, sizes.group_outputs, *w.spec.shape[1:])
    whole, rest = divmod(sizes.group_outputs, width)
    allocate = schedule.zeros if rest else schedule.scratch
    packed = allocate((sizes.groups, whole + bool(rest), *sizes.window.kernel, sizes.group_inputs, width), layer.dtype)
    for first, panels, used in ((0, whole, width), (whole, 1, rest)):
        if panels and used:
            place = packed.permute(0, 1, 6, 5, 2, 3, 4).narrow(1, first, panels).narrow(2, 0, used)
            schedule.copy(w.narrow(1, first * width, panels * used).reshape(*place.spec.shape), place)
    return packed


@simd.routine
def _panels(task, worker, x, weights, zeros, epilogue, tables, words, window, tasks, tile):
    strip, part = task // tasks.parts, task % tasks.parts
    first_panel, last_panel = tasks.panels * strip // tasks.strips, tasks.panels * (strip + 1) // tasks.strips
    first_group, first_index = first_panel // tasks.group_panels, first_panel % tasks.group_panels
    positions = window.batch * window.output[0] * window.output[1] * window.output[2]
    first = tasks.tiles * part // tasks.parts * tile.ROWS
    last = simd.minimum(positions, tasks.tiles * (part + 1) // tasks.parts * tile.ROWS)
    width, rows = tile.VECTORS * tile.LANES, tables + worker * words
    runs = rows + 6 * tile.ROWS

    cursor = simd.local(first, 4)
    cursor[3], line = first % window.output[2], first // window.output[2]
    cursor[2], sheet = line % window.output[1], line // window.output[1]
    cursor[1], cursor[0] = sheet % window.output[0], sheet // window.output[0]
    for position in range(first, last, tile.ROWS):
        count = simd.minimum(tile.ROWS, last - position)
        joined = _place(rows, runs, cursor, count, x, zeros, epilogue, window, tile.ROWS)
        group, index = first_group, first_index
        for panel in range(first_panel, last_panel):
            _tile(
                runs,
                group * tasks.inputs,
                window.taps if joined == 1 else window.kernel[0] * window.kernel[1],
                joined * tasks.inputs,
                weights + panel * window.taps * tasks.inputs * width,
                rows,
                count,
                group * tasks.outputs + index * width,
                tasks.outputs - index * width,
                epilogue,
                tile,
            )
            index += 1
            if index == tasks.group_panels:
                group, index = group + 1, 0


@simd.routine
def _place(rows, runs, cursor, count, x, zeros, epilogue, window, ROWS):
    """Describes the next `count` positions, and returns the taps in a run.

    `rows` gets six arrays: each row's address in y, the residual and x, and its first tap's plane, row and column.
    `runs` gets each run's address for each row. Rows past `count` repeat the last.
    """
    inside, image, reach = True, window.image, window.reach
    for i in range(ROWS):
        plane = cursor[1] * window.stride[0] - window.before[0]
        row = cursor[2] * window.stride[1] - window.before[1]
        column = cursor[3] * window.stride[2] - window.before[2]
        rows[i] = simd.address(at(epilogue.y, cursor[0], 0, cursor[1], cursor[2], cursor[3]))
        if epilogue.has_residual:
            rows[ROWS + i] = simd.address(at(epilogue.residual, cursor[0], 0, cursor[1], cursor[2], cursor[3]))
        rows[2 * ROWS + i] = simd.address(at(x, cursor[0], 0, plane, row, column))
        rows[3 * ROWS + i], rows[4 * ROWS + i], rows[5 * ROWS + i] = plane, row, column
        inside &= _within(plane, image[0] - reach[0], row, image[1] - reach[1], column, image[2] - reach[2])
        if (i + 1 < count) | (count == ROWS):
            _advance(cursor, window.output)

    joined, tap = window.joined if inside else 1, 0
    while tap < window.taps:
        place = entries(window.places) + 4 * tap
        for i in simd.unrolled(ROWS):
            runs[i] = simd.address(simd.pointer_to(rows[2 * ROWS + i], x.start) + place[3])
        if not inside:
            for i in range(ROWS):
                plane, row = rows[3 * ROWS + i] + place[0], rows[4 * ROWS + i] + place[1]
                exists = _within(plane, image[0], row, image[1], rows[5 * ROWS + i] + place[2], image[2])
                runs[i] = simd.select(exists, runs[i], zeros)
        runs += ROWS
        tap += joined
    return joined


@simd.routine
def _within(plane, planes, row, rows, column, columns):
    return (plane | row | column | (planes - 1 - plane) | (rows - 1 - row) | (columns - 1 - column)) >= 0


@simd.routine
def _advance(cursor, output):
    cursor[3] += 1
    if cursor[3] == output[2]:
        cursor[3], cursor[2] = 0, cursor[2] + 1
        if cursor[2] == output[1]:
            cursor[2], cursor[1] = 0, cursor[1] + 1
            if cursor[1] == output[0]:
                cursor[1], cursor[0] = 0, cursor[0] + 1


@simd.routine
def _tile(runs, offset, run_count, length, panel, rows, count, channel, channels, epilogue, tile):
    ROWS, VECTORS, LANES = tile.ROWS, tile.VECTORS, tile.LANES
    sums, sources = simd.local(simd.zeros(panel, LANES), ROWS, VECTORS), simd.local(panel, ROWS)
    for i in simd.unrolled(ROWS):
        simd.prefetch(simd.pointer_to(rows[i], panel), channel + VECTORS * LANES - 1)
    for run in range(run_count):
        for i in simd.unrolled(ROWS):
            sources[i] = simd.pointer_to(runs[run * ROWS + i], panel) + offset
        accumulate(sums, sources, 1, panel + run * length * VECTORS * LANES, VECTORS * LANES, length, tile)

    adjacent = (epilogue.has_residual == 0) | (epilogue.residual.channel == 1)
    if epilogue.only_clamps & adjacent & (channels >= VECTORS * LANES) & (count == ROWS):
        if epilogue.has_bias:
            for k in simd.unrolled(ROWS * VECTORS):
                sums[k] += simd.load(epilogue.bias, channel + k % VECTORS * LANES, LANES)
        if epilogue.has_residual:
            for k in simd.unrolled(ROWS * VECTORS):
                sums[k] += simd.load(
                    simd.pointer_to(rows[ROWS + k // VECTORS], panel), channel + k % VECTORS * LANES, LANES
                )
        for k in simd.unrolled(ROWS * VECTORS):
            simd.store(
                simd.pointer_to(rows[k // VECTORS], panel), channel + k % VECTORS * LANES, clamp(epilogue, sums[k])
            )
    else:
        held = simd.local(sums[0], ROWS, VECTORS)
        for k in simd.unrolled(ROWS * VECTORS):
            held[k] = sums[k]
        _finish_tile(held, rows, count, channel, channels, epilogue, tile)


@simd.outlined
def _finish_tile(held, rows, count, channel, channels, epilogue, tile):
    LANES, step = tile.LANES, epilogue.residual.channel
    for i in range(count):
        y, residual = simd.pointer_to(rows[i], epilogue.bias), simd.pointer_to(rows[tile.ROWS + i], epilogue.bias)
        for first in range(0, simd.minimum(channels, tile.VECTORS * LANES), LANES):
            sums, at, left = held[i * tile.VECTORS + first // LANES], channel + first, channels - first
            if epilogue.has_bias:
                sums += load_lanes(epilogue.bias + at, 1, left, LANES)
            finish(epilogue, sums, y + at, 1, residual + at * step, step, left, LANES)

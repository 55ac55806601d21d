"""The input's gradient without floating-point atomics.

Scattering costs four atomic additions for each element of the columns, and L2 does those at a fraction of its
bandwidth. Instead the samples are sorted into bins, one for each patch of the input that they touch. A patch's
gradient is then a matrix product: (pixels × samples) bilinear weights by (samples × channels) rows of `dcolumns`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tapwise.backends.gpu.blending import store_tile
from tapwise.backends.gpu.deform import sampler
from tapwise.backends.gpu.deform.chunks import Chunk, result_layout
from tapwise.backends.gpu.deform.columns_kernels import column_index
from tapwise.backends.gpu.indexing import program_index
from tapwise.backends.gpu.launch import launch
from tapwise.backends.gpu.matmul import dot, within
from tapwise.backends.schedule import Schedule, View

# 64 pixels are the rows of one tensor-core instruction, and 16 across fill a memory sector of a channels-first result.
PATCH_HEIGHT, PATCH_WIDTH = tl.constexpr(4), tl.constexpr(16)
COUNTER_STRIDE = tl.constexpr(8)  # a sector for each counter, as atomics on one sector wait for each other
MOST_SAMPLES = 2**31 // 4 - 1  # a sample lands in up to 4 bins, and positions in the bins have 32 bits


@dataclass(frozen=True)
class BinTile:
    samples: int
    channels: int
    warps: int


def gather_input_gradient(schedule: Schedule, chunk: Chunk, dcolumns: View, dx: View, tile: BinTile) -> None:
    """Writes `dx`, which is (image, channel, pixel), from all the samples of its images."""
    layer, geometry = chunk.layer, chunk.geometry
    planes = geometry.images * layer.offset_groups
    bins = planes * -(-geometry.height // PATCH_HEIGHT.value) * -(-geometry.width // PATCH_WIDTH.value)
    pixels = geometry.out_height * geometry.out_width
    counters = schedule.zeros((bins, COUNTER_STRIDE.value), "int32")
    entries = schedule.scratch((4 * planes * layer.taps * pixels,), "int32")

    def sort(entries: View | None) -> None:
        points = {name: chunk.arguments[name] for name in ("offset", "strides", "geometry", "LAYER")}
        grid = (planes * layer.taps * -(-pixels // 256),)
        launch(schedule, _sort, grid, counters=counters, entries=entries, BLOCK=256, **points)

    sort(None)
    launch(schedule, _place_bins, (1,), counters=counters, bins=bins, BLOCK=2048, num_warps=8)
    sort(entries)
    launch(
        schedule,
        _gather,
        (bins * -(-layer.offset_channels // tile.channels),),
        **{name: value for name, value in chunk.arguments.items() if name != "x"},
        dcolumns=dcolumns,
        dx=dx,
        counters=counters,
        entries=entries,
        **result_layout("dx", dx),
        TILE=tile,
        num_warps=tile.warps,
        num_stages=1,
    )


@triton.jit
def _sort(offset, counters, entries, strides, geometry, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    """Counts each bin's samples. With `entries`, the counters are cursors, and each sample is also listed there."""
    program = program_index(LAYER.wide)
    pixels = geometry.out_height * geometry.out_width
    blocks = tl.cdiv(pixels, BLOCK)
    pixel = program % blocks * BLOCK + tl.arange(0, BLOCK)
    tap, plane = program // blocks % LAYER.taps, program // (blocks * LAYER.taps)
    top, left, _, _, _ = _point(offset, None, strides, plane, tap, pixel, pixel < pixels, geometry, LAYER)

    patch_rows, patch_columns = tl.cdiv(geometry.height, PATCH_HEIGHT), tl.cdiv(geometry.width, PATCH_WIDTH)
    for corner in tl.static_range(4):
        y, x = top + corner // 2, left + corner % 2
        listed = (pixel < pixels) & within(y, geometry.height) & within(x, geometry.width)
        # A second row or column adds a bin only where it opens a patch.
        if corner // 2:
            listed &= y % PATCH_HEIGHT == 0
        if corner % 2:
            listed &= x % PATCH_WIDTH == 0
        counter = (
            counters + ((plane * patch_rows + y // PATCH_HEIGHT) * patch_columns + x // PATCH_WIDTH) * COUNTER_STRIDE
        )
        position = tl.atomic_add(counter, 1, listed, sem="relaxed")
        if entries is not None:
            tl.store(entries + position, pixel * LAYER.taps + tap, listed)


@triton.jit
def _place_bins(counters, bins, BLOCK: tl.constexpr):
    """Turns each count into its bin's start. Listing the samples then moves it on to the bin's end."""
    carried = tl.zeros((), tl.int32)
    for first in range(0, bins, BLOCK):
        index = first + tl.arange(0, BLOCK).to(tl.int64)
        counts = tl.load(counters + index * COUNTER_STRIDE, index < bins, 0)
        tl.store(counters + index * COUNTER_STRIDE, carried + tl.cumsum(counts) - counts, index < bins)
        carried += tl.sum(counts)


@triton.jit
def _point(offset, mask, strides, plane, tap, pixel, live, geometry, LAYER: tl.constexpr):
    """`sampler.locate` for a list of samples of one image and offset group."""
    image, channel = plane // LAYER.offset_groups, plane % LAYER.offset_groups * LAYER.taps + tap
    offset += image * strides.offset[0] + 2 * channel * strides.offset[1] + pixel * strides.offset[2]
    if mask is None:
        factor = live.to(LAYER.real)
    else:
        factor = tl.load(mask + image * strides.mask[0] + channel * strides.mask[1] + pixel * strides.mask[2], live, 0)
    offsets = tl.load(offset, live, 0), tl.load(offset + strides.offset[1], live, 0), factor
    return sampler.locate(offsets, pixel // geometry.out_width, pixel % geometry.out_width, tap, geometry, LAYER)


@triton.jit
def _gather(
    offset, mask, dcolumns, dx, counters, entries, strides, dx_strides, geometry,
    LAYER: tl.constexpr, TILE: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    """A program sums one bin for a tile of channels."""
    CHANNEL_TILES: tl.constexpr = (LAYER.offset_channels + TILE.channels - 1) // TILE.channels
    program = program_index(LAYER.wide)
    patch = program // CHANNEL_TILES
    patch_rows, patch_columns = tl.cdiv(geometry.height, PATCH_HEIGHT), tl.cdiv(geometry.width, PATCH_WIDTH)
    plane = patch // (patch_rows * patch_columns)
    patch_top, patch_left = patch // patch_columns % patch_rows * PATCH_HEIGHT, patch % patch_columns * PATCH_WIDTH
    cell = tl.arange(0, PATCH_HEIGHT * PATCH_WIDTH)[:, None]
    cell_y, cell_x = cell // PATCH_WIDTH, cell % PATCH_WIDTH
    lane = program % CHANNEL_TILES * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    channel, live_channels = plane % LAYER.offset_groups * LAYER.offset_channels + lane, lane < LAYER.offset_channels
    first_row = plane // LAYER.offset_groups * geometry.out_height * geometry.out_width
    begin = tl.load(counters + (patch - 1) * COUNTER_STRIDE, patch > 0, 0)
    end = tl.load(counters + patch * COUNTER_STRIDE)

    total = tl.zeros((PATCH_HEIGHT * PATCH_WIDTH, TILE.channels), LAYER.real)
    for first in range(begin, end, TILE.samples):
        position = first + tl.arange(0, TILE.samples)
        live = position < end
        entry = tl.load(entries + position, live, 0).to(program.dtype)
        pixel, tap = entry // LAYER.taps, entry % LAYER.taps
        top, left, fy, fx, factor = _point(offset, mask, strides, plane, tap, pixel, live, geometry, LAYER)
        y, x = (top - patch_top).to(LAYER.real) + fy, (left - patch_left).to(LAYER.real) + fx
        weights = _hat(y[None, :] - cell_y.to(LAYER.real)) * factor[None, :] * _hat(x[None, :] - cell_x.to(LAYER.real))
        index = column_index((first_row + pixel)[:, None], tap[:, None], channel, LAYER)
        gradient = tl.load(dcolumns + index, live[:, None] & live_channels, 0)
        total = dot(weights.to(gradient.dtype), gradient, total, LAYER.precision)

    # A weight of zero carries an inf or NaN to every pixel of the patch, so such a patch is redone sample by sample.
    if tl.sum(total * 0) != 0:
        total = tl.zeros(total.shape, LAYER.real)
        for single in range(begin, end):
            entry1 = tl.load(entries + single).to(program.dtype)
            pixel1, tap1 = entry1 // LAYER.taps, entry1 % LAYER.taps
            point = _point(offset, mask, strides, plane, tap1, pixel1, entry1 >= 0, geometry, LAYER)
            below, right = patch_top + cell_y - point[0], patch_left + cell_x - point[1]
            weight = _hat(below - point[2]) * _hat(right - point[3]) * point[4]
            row = tl.load(dcolumns + column_index(first_row + pixel1, tap1, channel, LAYER), live_channels, 0)
            total += tl.where((below | right) >> 1 == 0, weight * row.to(LAYER.real), 0)

    y_out, x_out = patch_top + cell_y, patch_left + cell_x
    dx += plane // LAYER.offset_groups * dx_strides[0] + (y_out * geometry.width + x_out) * dx_strides[2]
    inside = (y_out < geometry.height) & (x_out < geometry.width)
    store_tile(dx + channel * dx_strides[1], total, inside & live_channels, PLANAR)


@triton.jit
def _hat(distance):
    """The weight that linear interpolation gives to a pixel at this distance."""
    return tl.maximum(1 - tl.abs(distance), 0)

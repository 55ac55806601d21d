"""Bilinear sampling and its gradients, for tiles of (output positions, segments, channels).

A segment is a run of channels that share their offsets, so a sampling point is worked out once for all of them.
`x` is stored as (N, offset groups, H, W, channels of a group), which makes each corner one contiguous read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu.indexing import power_of_two
from tapwise.backends.gpu.matmul import within


class Geometry(NamedTuple):
    """The run-time sizes of one launch."""

    images: int
    height: int
    width: int
    out_height: int
    out_width: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    pad_top: int
    pad_left: int


class Strides(NamedTuple):
    """Of the offset and the mask, or of their gradients, along (image, channel, output pixel)."""

    offset: tuple[int, ...]
    mask: tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """The compile-time sizes: those that stay the same from one training step to the next."""

    kernel_width: int
    taps: int
    groups: int
    group_inputs: int
    group_outputs: int
    offset_groups: int
    offset_channels: int
    precision: str  # of `tl.dot`
    real: tl.dtype  # of coordinates and sums
    wide: bool  # indices need 64 bits


@dataclass(frozen=True)
class Tile:
    """How a kernel cuts up its work."""

    positions: int
    segments: int
    channels: int  # of a segment, at a time
    length: int  # channels in a segment
    outputs: int  # output channels, in kernels with a product
    warps: int
    strip: int  # width of the strips that positions run down, or 0 for row-major order
    registers: int  # the most for a thread, which sets how many programs share a multiprocessor

    @classmethod
    def of(
        cls,
        positions: int,
        depth: int,
        length: int,
        outputs: int = 0,
        warps: int = 4,
        strip: int = 16,
        registers: int = 255,
    ) -> "Tile":
        """A tile `depth` channels deep: a part of one long segment, or several short ones."""
        channels = min(depth, power_of_two(length))
        return cls(positions, depth // channels, channels, length, outputs, warps, strip, registers)

    @property
    def depth(self) -> int:
        return self.segments * self.channels


@triton.jit
def output_positions(tile, geometry, TILE: tl.constexpr):
    """(image, y, x, whether it exists) for each position of a tile. Those past the end repeat the last.

    Positions run down strips, so that a tile is a compact patch whose samples stay in L1, yet no tile is part empty.
    """
    pixels = geometry.out_height.to(tile.dtype) * geometry.out_width
    position = tile * TILE.positions + tl.arange(0, TILE.positions)
    live = position < geometry.images * pixels
    position = tl.minimum(position, geometry.images * pixels - 1)
    image, rest = position // pixels, position % pixels
    if TILE.strip:
        left = rest // (geometry.out_height.to(tile.dtype) * TILE.strip) * TILE.strip
        rest -= left * geometry.out_height
        width = tl.minimum(geometry.out_width - left, TILE.strip)
    else:
        left, width = 0, geometry.out_width
    return image, rest // width, left + rest % width, live


@triton.jit
def row_of(positions, geometry):
    """Each position's row in a channels-last array."""
    image, y, x, _ = positions
    return (image * geometry.out_height + y) * geometry.out_width + x


@triton.jit
def planar_index(positions, channel, strides, geometry):
    """Where (position, channel) lies in an array with strides along (image, channel, output pixel)."""
    image, y, x, _ = positions
    start = image * strides[0] + (y * geometry.out_width + x) * strides[2]
    return start[:, None] + (channel.to(start.dtype) * strides[1])[None, :]


@triton.jit
def segment_starts(first, end, LAYER: tl.constexpr, TILE: tl.constexpr):
    """(offset group, first channel within it, whether it exists) for the segments from channel `first` on."""
    channel = first + tl.arange(0, TILE.segments) * TILE.length
    live = channel < end
    if LAYER.offset_groups == 1:
        return tl.zeros_like(channel), channel, live
    else:
        group = tl.minimum(channel // LAYER.offset_channels, LAYER.offset_groups - 1)
        return group, channel % LAYER.offset_channels, live


@triton.jit
def flat_channels(first, end, part, TILE: tl.constexpr):
    """The tile's channels as one axis, the way a product sees them, and whether each exists."""
    lane = tl.arange(0, TILE.depth)
    if TILE.segments == 1 or TILE.length == TILE.channels:
        channel = first + part + lane
    else:
        channel = first + lane // TILE.channels * TILE.length + lane % TILE.channels
    live = channel < end
    if TILE.length % TILE.channels:
        live &= part + lane % TILE.channels < TILE.length
    return channel, live


@triton.jit
def read_offsets(offset, mask, strides, positions, group, tap, geometry, LAYER: tl.constexpr):
    """(offset in y, offset in x, mask) as stored, each (positions, segments)."""
    channel = group * LAYER.taps + tap
    offset += planar_index(positions, 2 * channel, strides.offset, geometry)
    dy, dx = tl.load(offset), tl.load(offset + strides.offset[1])
    if mask is None:
        return dy, dx, tl.full(dy.shape, 1, tl.float32)
    else:
        return dy, dx, tl.load(mask + planar_index(positions, channel, strides.mask, geometry))


@triton.jit
def _split(offset, regular, REAL: tl.constexpr):
    """The pixel before `regular + offset`, and the fraction beyond it.

    The fraction comes from the offset alone, so it is as exact at column 70 000 as at column 5.
    A NaN gives a pixel far outside and a NaN fraction.
    """
    FAR: tl.constexpr = 2.0 ** (regular.dtype.primitive_bitwidth - 2)
    offset = offset.to(REAL)
    bounded = tl.minimum(tl.maximum(offset, -FAR), FAR)
    whole = tl.floor(bounded)
    return regular + whole.to(regular.dtype), tl.where(offset == offset, bounded - whole, offset)


@triton.jit
def locate(offsets, out_y, out_x, tap, geometry, LAYER: tl.constexpr):
    """A sampling point: (top, left, fraction in y, fraction in x, mask)."""
    tap = tl.cast(tap, out_y.dtype)
    regular_y = out_y * geometry.stride_y + (tap // LAYER.kernel_width * geometry.dilation_y - geometry.pad_top)
    regular_x = out_x * geometry.stride_x + (tap % LAYER.kernel_width * geometry.dilation_x - geometry.pad_left)
    top, fy = _split(offsets[0], regular_y, LAYER.real)
    left, fx = _split(offsets[1], regular_x, LAYER.real)
    return top, left, fy, fx, offsets[2].to(LAYER.real)


@triton.jit
def find_corners(offset, mask, strides, positions, segments, tap, geometry, LAYER: tl.constexpr):
    offsets = read_offsets(offset, mask, strides, positions, segments[0], tap, geometry, LAYER)
    return corners_at(offsets, positions, segments, tap, geometry, LAYER)


@triton.jit
def corners_at(offsets, positions, segments, tap, geometry, LAYER: tl.constexpr):
    """(index in `x` of the top left corner, whether each corner is inside, fraction in y, fraction in x, mask).

    Each is (positions, segments, 1). Corners are in the order top left, top right, bottom left, bottom right.
    """
    image, out_y, out_x, _ = positions
    group, start, live = segments
    top, left, fy, fx, factor = locate(offsets, out_y[:, None], out_x[:, None], tap, geometry, LAYER)
    plane = image[:, None] * LAYER.offset_groups + group[None, :]
    index = ((plane * geometry.height + top) * geometry.width + left) * LAYER.offset_channels + start[None, :]
    upper, lower = within(top, geometry.height) & live[None, :], within(top + 1, geometry.height) & live[None, :]
    first, second = within(left, geometry.width)[:, :, None], within(left + 1, geometry.width)[:, :, None]
    inside = (
        upper[:, :, None] & first,
        upper[:, :, None] & second,
        lower[:, :, None] & first,
        lower[:, :, None] & second,
    )
    return index[:, :, None], inside, fy[:, :, None], fx[:, :, None], factor[:, :, None]


@triton.jit
def _corner(base, corners, CORNER: tl.constexpr, part, geometry, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Pointers to one corner's channels, and which of them exist."""
    index, inside = corners[0], corners[1][CORNER]
    lane = part + tl.arange(0, TILE.channels)[None, None, :]
    if TILE.length % TILE.channels:
        inside &= lane < TILE.length
    row = base + (index + CORNER // 2 * geometry.width.to(index.dtype) * LAYER.offset_channels)
    return row + lane + CORNER % 2 * LAYER.offset_channels, inside


@triton.jit
def _weights(corners):
    _, _, fy, fx, mask = corners
    lower = fy * mask
    upper = (1 - fy) * mask
    return upper * (1 - fx), upper * fx, lower * (1 - fx), lower * fx


@triton.jit
def read_corners(x, corners, part, geometry, LAYER: tl.constexpr, TILE: tl.constexpr):
    """The four corners' values, for the channels from `part` on in each segment."""
    values: tl.tuple = ()
    for corner in tl.static_range(4):
        pointers, inside = _corner(x, corners, corner, part, geometry, LAYER, TILE)
        values += (tl.load(pointers, inside, 0),)
    return values


@triton.jit
def interpolate_rows(values, corners):
    """The shares of the upper and the lower corners in the masked samples.

    They are in the type of the values, so that 16-bit types go two to an instruction.
    """
    weights = [weight.to(values[0].dtype) for weight in _weights(corners)]
    # Left to itself, the compiler fuses either product into the sum, and not the same one at every position of a tile.
    upper = tl.fma(values[1], weights[1], values[0] * weights[0])
    return upper, tl.fma(values[3], weights[3], values[2] * weights[2])


@triton.jit
def scatter(dx, gradient, corners, live, part, geometry, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Adds the samples' gradient to their corners in `dx`, which is laid out like `x`."""
    weights = _weights(corners)
    for corner in tl.static_range(4):
        pointers, inside = _corner(dx, corners, corner, part, geometry, LAYER, TILE)
        tl.atomic_add(pointers, gradient * weights[corner], inside & live[:, None, None], sem="relaxed")


@triton.jit
def no_moments(corners):
    zero = tl.zeros(corners[2].shape, corners[2].dtype)
    return zero, zero, zero, zero


@triton.jit
def add_moments(moments, values, gradient):
    """For each corner, the sum over channels of value × gradient: all that `doffset` and `dmask` need."""
    added: tl.tuple = ()
    for corner in tl.static_range(4):
        added += (moments[corner] + tl.sum(values[corner].to(gradient.dtype) * gradient, 2, keep_dims=True),)
    return added


@triton.jit
def write_point_gradients(
    doffset, dmask, strides, moments, corners, positions, segments, tap, geometry, LAYER: tl.constexpr
):
    top_left, top_right, bottom_left, bottom_right = moments
    _, _, fy, fx, mask = corners
    upper, lower = top_left * (1 - fx) + top_right * fx, bottom_left * (1 - fx) + bottom_right * fx
    channel = segments[0] * LAYER.taps + tap
    live = (positions[3][:, None] & segments[2][None, :])[:, :, None]
    if doffset is not None:
        doffset += planar_index(positions, 2 * channel, strides.offset, geometry)[:, :, None]
        slope_x = (top_right - top_left) * (1 - fy) + (bottom_right - bottom_left) * fy
        tl.store(doffset, (lower - upper) * mask, live)
        tl.store(doffset + strides.offset[1], slope_x * mask, live)
    if dmask is not None:
        dmask += planar_index(positions, channel, strides.mask, geometry)[:, :, None]
        tl.store(dmask, upper * (1 - fy) + lower * fy, live)

"""Cutting a convolution into chunks, to bound its scratch memory."""

from collections.abc import Iterator

from tapwise.problems import dtypes
from tapwise.problems.conv import ConvSizes

_MOST_CHUNKS = 64  # beyond this, launches cost more than the work
_MOST_COLUMN_BYTES = 256 << 20  # in a chunk; at this size its launches are about 1% of its time


def _halvings(size: int, least: int) -> Iterator[int]:
    """`size`, then about half as much each time, down to `least`."""
    yield size
    while size > least:
        size = max(-(-size // 2), least)
        yield size


def image_counts(sizes: ConvSizes) -> Iterator[int]:
    """Ever smaller numbers of images for a chunk."""
    return _halvings(sizes.batch, -(-sizes.batch // _MOST_CHUNKS))


def column_bytes(sizes: ConvSizes, dtype: str, images: int, rows: int) -> int:
    """Of a chunk's matrix with a row for each position and a column for each (tap, channel)."""
    positions = images * rows * sizes.pixels // sizes.window.output[0]
    return positions * sizes.in_channels * sizes.window.taps * dtypes.ITEMSIZE[dtype]


def column_cuts(sizes: ConvSizes, dtype: str) -> list[tuple[int, int]]:
    """Ever smaller chunks, as (images, rows of the outermost output axis): whole images, and then bands of one."""
    height = sizes.window.output[0]
    cuts = [(images, height) for images in image_counts(sizes)]
    if sizes.batch < _MOST_CHUNKS:
        cuts += [(1, rows) for rows in _halvings(height, -(-height * sizes.batch // _MOST_CHUNKS)) if rows < height]
    return [cut for cut in cuts if column_bytes(sizes, dtype, *cut) <= _MOST_COLUMN_BYTES] or cuts[-1:]

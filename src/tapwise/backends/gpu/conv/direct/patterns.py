"""Which registers a thread multiplies, worked out on the host so that the kernels need only follow lists.

A thread holds a tile of targets. Along one axis, each product joins a target, a tap and a source. All three passes
are sums of these products: over taps for the images, and over targets for the weights.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Piece = tuple[int, int, int]  # one access: (column, channel, elements)
Terms = tuple[tuple[tuple[int, int], ...], ...]  # for each sum, the (source, factor) places that are multiplied


class Product(NamedTuple):
    """Positions along one axis, counted from the tile's own."""

    target: int
    tap: int
    source: int


class Slide(NamedTuple):
    """One axis of a pass. In a transposed one, the targets are those of `dx` and the sources those of `dy`."""

    targets: int
    sources: int
    kernel: int
    stride: int
    dilation: int
    padding: int
    transposed: bool

    def products(self, tile: int) -> list[Product]:
        pairs = itertools.product(range(tile), range(self.kernel))
        reaches = [(target, tap, tap * self.dilation - self.padding) for target, tap in pairs]
        if not self.transposed:
            return [Product(target, tap, target * self.stride + reach) for target, tap, reach in reaches]
        places = [(target, tap, *divmod(target - reach, self.stride)) for target, tap, reach in reaches]
        return [Product(target, tap, source) for target, tap, source, between in places if not between]


class Widths(NamedTuple):
    """How many neighbours one aligned access can move. At least one of the two is 1."""

    columns: int
    channels: int


class Row(NamedTuple):
    """How some columns and channels of one row of an array come into registers."""

    pieces: tuple[Piece, ...]
    cells: list[tuple[int, int]]  # (column, channel) of each register

    @classmethod
    def of(cls, columns: Iterable[int], channels: int, widths: Widths) -> "Row":
        columns = sorted(set(columns))
        if (width := min(widths.channels, channels)) > 1:
            pieces = [(column, channel, width) for column in columns for channel in range(0, channels, width)]
            return cls(tuple(pieces), list(itertools.product(columns, range(channels))))
        runs = [_covering(list(run)) for _, run in itertools.groupby(columns, lambda column: column // widths.columns)]
        cells = [(column, channel) for channel in range(channels) for run in runs for column in run]
        return cls(tuple((run.start, channel, len(run)) for channel in range(channels) for run in runs), cells)


def _covering(columns: list[int]) -> range:
    """The shortest aligned run, a power of two long, that holds these columns."""
    length = 1 << (columns[0] ^ columns[-1]).bit_length()
    return range(start := columns[0] - columns[0] % length, start + length)


@dataclass(frozen=True)
class Pattern:
    """The factors are taps and the sums targets, or the other way round for the weights' gradient."""

    source_rows: tuple[int, ...]
    source_pieces: tuple[Piece, ...]
    factor_rows: int
    factor_pieces: tuple[Piece, ...]
    sum_rows: int
    sum_pieces: tuple[Piece, ...]
    meetings: tuple[tuple[int, ...], ...]  # for each source row and row of sums, the row of factors or -1
    terms: Terms
    target_channels: tuple[int, ...]  # of each register in a row of targets

    @classmethod
    def of(
        cls,
        rows: Sequence[Product],
        columns: Sequence[Product],
        shape: tuple[int, int],
        registers: tuple[Row, Row, Row],
        sums_taps: bool,
    ) -> "Pattern":
        """`shape` is the rows of targets and of taps, and `registers` is a row of targets, of taps and of sources."""
        summed, factor = (1, 0) if sums_taps else (0, 1)
        sums, factors, sources = registers[summed], registers[factor], registers[2]
        source_channels = 1 + max(channel for _, channel in sources.cells)
        terms = tuple(
            tuple(
                (sources.cells.index((p.source, channel % source_channels)), factors.cells.index((p[factor], channel)))
                for p in columns
                if p[summed] == column
            )
            for column, channel in sums.cells
        )
        meeting = {(p.source, p[summed]): p[factor] for p in rows}
        source_rows = tuple(sorted({p.source for p in rows}))
        return cls(
            source_rows=source_rows,
            source_pieces=sources.pieces,
            factor_rows=shape[factor],
            factor_pieces=factors.pieces,
            sum_rows=shape[summed],
            sum_pieces=sums.pieces,
            meetings=tuple(tuple(meeting.get((s, row), -1) for row in range(shape[summed])) for s in source_rows),
            terms=terms,
            target_channels=tuple(channel for _, channel in registers[0].cells),
        )

"""Each thread multiplies one tile in its own registers, as a `Pattern` says.

Every value is a (threads, 1) block, a row is a tuple of those, and a tile is a tuple of rows. Axes are listed
innermost first. The taps of the width are *held* in registers; those of the depth, of a tall kernel's height, and
a group's input channels are *swept* in a loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import blending, indexing, lanes
from tapwise.backends.gpu.indexing import Divisor, divide, program_index
from tapwise.backends.gpu.launch import Constant, Multiple
from tapwise.backends.gpu.matmul import accumulator, within


class Axis(NamedTuple):
    """A tile whose first target is t starts at source `(t * advance + shift) // period + turn * step`."""

    tiles: Divisor
    tile: Constant
    targets: int
    sources: int
    advance: int
    shift: int
    period: Constant
    step: int
    turns: Divisor
    kernel: int
    is_swept: Constant


class Channels(NamedTuple):
    """A thread takes `held` target channels. `inner` such sets lie in neighbouring threads, `outer` times over."""

    held: Constant
    inner: Divisor
    outer: Divisor
    group_targets: Divisor
    group_sources: int


class Strides(NamedTuple):
    """Weights count as images: one for each source channel of a group, with a pixel for each tap."""

    image: int
    channel: Multiple | Constant
    width: Multiple | Constant
    height: Multiple | Constant
    depth: int


@triton.jit
def _digit(index, base):
    rest = divide(index, base)
    return rest, index - rest * base.size


@triton.jit
def _first_targets(index, axes):
    """What is left of `index` after its tile, and the tile's first target on each axis."""
    firsts: tl.tuple = ()
    for k in tl.static_range(len(axes)):
        index, tile = _digit(index, axes[k].tiles)
        firsts += (tile * axes[k].tile,)
    return index, firsts


@triton.jit
def _turn(turn, firsts, axes):
    """For one turn of the sweep: the group's source channel, and on each axis the first source and tap."""
    sources: tl.tuple = ()
    taps: tl.tuple = ()
    for k in tl.static_range(len(axes)):
        place = firsts[k] * axes[k].advance + axes[k].shift
        source, tap = place // axes[k].period, tl.zeros_like(place)
        if axes[k].is_swept:
            turn, own = _digit(turn, axes[k].turns)
            tap = place % axes[k].period + own * axes[k].period
            source = tl.where(tap < axes[k].kernel, source + own * axes[k].step, -1)
        sources += (source,)
        taps += (tl.minimum(tap, axes[k].kernel - 1),)
    return turn, sources, taps


@triton.jit
def _start(strides, image, channel, positions):
    start = image * strides.image + channel * strides.channel
    start += positions[0] * strides.width + positions[1] * strides.height
    if len(positions) == 3:
        start += positions[2] * strides.depth
    return start


@triton.jit
def _bounds(positions, sizes, live):
    """(column, columns, row, rows). There are no rows where the thread is idle or the depth is outside."""
    if len(positions) == 3:
        live &= within(positions[2], sizes[2])
    return positions[0], sizes[0], positions[1], tl.where(live, sizes[1], 0)


@triton.jit
def _access(array, strides, start, bounds, ROW: tl.constexpr, PIECE: tl.constexpr):
    """Pointers to a piece, and whether it lies within the bounds."""
    one = tl.full((), 1, start.dtype)
    start += one * ROW * strides.height + one * PIECE[0] * strides.width + one * PIECE[1] * strides.channel
    inside = within(bounds[0] + PIECE[0], bounds[1]) & within(bounds[2] + ROW, bounds[3])
    return indexing.vectors(array, start, PIECE[2]), inside[:, None]


@triton.jit
def _read(array, strides, start, bounds, ROW: tl.constexpr, PIECES: tl.constexpr, MASKED: tl.constexpr = True):
    row: tl.tuple = ()
    for k in tl.static_range(len(PIECES)):
        pointers, inside = _access(array, strides, start, bounds, ROW, PIECES[k])
        row += lanes.unpack(blending.widened(tl.load(pointers, inside, 0) if MASKED else tl.load(pointers)))
    return row


@triton.jit
def _write(array, strides, start, bounds, row, blend, ROW: tl.constexpr, PIECES: tl.constexpr):
    for k in tl.static_range(len(PIECES)):
        pointers, inside = _access(array, strides, start, bounds, ROW, PIECES[k])
        blending.store(pointers, lanes.pack(row[: PIECES[k][2]]), inside, blend)
        row = row[PIECES[k][2] :]


@triton.jit
def _add_terms(sums, sources, factors, TERMS: tl.constexpr):
    added: tl.tuple = ()
    for k in tl.static_range(len(TERMS)):
        total = sums[k]
        for term in tl.static_range(len(TERMS[k])):
            total = tl.fma(sources[TERMS[k][term][0]], factors[TERMS[k][term][1]], total)
        added += (total,)
    return added


@triton.jit
def _multiply(sums, factors, source, strides, start, bounds, PATTERN: tl.constexpr):
    """Reads the sources a row at a time, and adds each row to all the sums that it enters."""
    for k in tl.static_range(len(PATTERN.source_rows)):
        row = _read(source, strides, start, bounds, PATTERN.source_rows[k], PATTERN.source_pieces)
        added: tl.tuple = ()
        for r in tl.static_range(PATTERN.sum_rows):
            if PATTERN.meetings[k][r] < 0:
                added += (sums[r],)
            else:
                added += (_add_terms(sums[r], row, factors[PATTERN.meetings[k][r]], PATTERN.terms),)
        sums = added
    return sums


@triton.jit
def images(
    source, w, bias, residual, target, source_strides, w_strides, bias_stride, residual_strides, target_strides,
    axes, channels, threads, turns, coefficients, blend,
    ACTIVATION: tl.constexpr, PATTERN: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """The forward pass, or backward-data."""
    thread = program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)
    index, inner = _digit(tl.minimum(thread, threads - 1), channels.inner)
    index, firsts = _first_targets(index, axes)
    image, outer = _digit(index, channels.outer)
    channel = (outer * channels.inner.size + inner) * channels.held
    first_source = divide(channel, channels.group_targets) * channels.group_sources

    row: tl.tuple = ()
    for k in tl.static_range(len(PATTERN.terms)):
        if bias is None:
            row += (tl.zeros((BLOCK, 1), w.dtype.element_ty),)
        else:
            row += (blending.widened(tl.load(bias + (channel[:, None] + PATTERN.target_channels[k]) * bias_stride)),)
    sums = (row,) * PATTERN.sum_rows

    for turn in range(turns):
        member, sources, taps = _turn(tl.cast(turn, thread.dtype), firsts, axes)
        bounds = _bounds(sources, [axis.sources for axis in axes], thread < threads)
        first_tap = _start(w_strides, member, channel, taps)
        factors: tl.tuple = ()
        for r in tl.static_range(PATTERN.factor_rows):
            factors += (_read(w, w_strides, first_tap, bounds, r, PATTERN.factor_pieces, MASKED=False),)
        start = _start(source_strides, image, first_source + member, sources)
        sums = _multiply(sums, factors, source, source_strides, start, bounds, PATTERN)

    bounds = _bounds(firsts, [axis.targets for axis in axes], thread < threads)
    for r in tl.static_range(PATTERN.sum_rows):
        row = sums[r]
        if residual is not None:
            start = _start(residual_strides, image, channel, firsts)
            row = lanes.added(row, _read(residual, residual_strides, start, bounds, r, PATTERN.sum_pieces))
        if ACTIVATION is not None:
            row = [ACTIVATION(value, coefficients) for value in row]
        start = _start(target_strides, image, channel, firsts)
        _write(target, target_strides, start, bounds, row, blend, r, PATTERN.sum_pieces)


@triton.jit
def _team_total(value, TEAM: tl.constexpr):
    """In each of `TEAM` neighbouring threads, the sum over all of them."""
    if TEAM > 1:
        teams = value.reshape(value.shape[0] // TEAM, TEAM)
        value = tl.broadcast_to(tl.sum(teams, 1, keep_dims=True), teams.shape).reshape(value.shape)
    return value


@triton.jit
def weights(
    source, dy, dw, dbias, source_strides, dy_strides, dw_strides, axes, channels, threads, turns, slots, tiles,
    TEAM: tl.constexpr, PATTERN: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """A thread takes one turn of the sweep and every `slots`-th tile. Each team of slots writes one partial sum."""
    block, turn = _digit(program_index(WIDE), turns)
    thread = block * BLOCK + tl.arange(0, BLOCK)
    index, inner = _digit(thread, channels.inner)
    outer, slot = _digit(index, slots)
    channel = (outer * channels.inner.size + inner) * channels.held
    first_source = divide(channel, channels.group_targets) * channels.group_sources

    zero = tl.zeros((BLOCK, 1), accumulator(dy.dtype.element_ty))
    sums = ((zero,) * len(PATTERN.terms),) * PATTERN.sum_rows
    totals = (zero,) * len(PATTERN.target_channels)
    for first_tile in range(0, tiles, slots.size):
        image, firsts = _first_targets(first_tile + slot, axes)
        live = (thread < threads) & (first_tile + slot < tiles)
        # A last tile moves back into the image and skips what is done. Beyond the edge, its zeros would carry an inf
        # to taps that never meet it.
        moved: tl.tuple = ()
        skipped: tl.tuple = ()
        for k in tl.static_range(len(axes)):
            moved += (tl.minimum(firsts[k], axes[k].targets - axes[k].tile),)
            skipped += (moved[k] - firsts[k],)
        start, bounds = _start(dy_strides, image, channel, moved), _bounds(skipped, [a.targets for a in axes], live)
        factors: tl.tuple = ()
        for r in tl.static_range(PATTERN.factor_rows):
            factors += (_read(dy, dy_strides, start, bounds, r, PATTERN.factor_pieces),)
            if dbias is not None:
                totals = lanes.added(totals, factors[r])
        member, sources, _ = _turn(turn, moved, axes)
        start = _start(source_strides, image, first_source + member, sources)
        bounds = _bounds(sources, [axis.sources for axis in axes], live)
        sums = _multiply(sums, factors, source, source_strides, start, bounds, PATTERN)

    writes = (thread < threads) & (slot % TEAM == 0)
    member, _, taps = _turn(turn, (tl.zeros_like(slot),) * len(axes), axes)
    start = _start(dw_strides, slot // TEAM * channels.group_sources + member, channel, taps)
    bounds = _bounds(taps, [axis.kernel for axis in axes], writes)
    for r in tl.static_range(PATTERN.sum_rows):
        _write(dw, dw_strides, start, bounds, [_team_total(v, TEAM) for v in sums[r]], None, r, PATTERN.sum_pieces)

    if dbias is not None:
        dbias += slot // TEAM * channels.outer.size * channels.inner.size * channels.held + channel
        for held in tl.static_range(channels.held):
            total = zero
            for k in tl.static_range(len(totals)):
                if PATTERN.target_channels[k] == held:
                    total += totals[k]
            tl.store(dbias[:, None] + held, _team_total(total, TEAM), (writes & (turn == 0))[:, None])

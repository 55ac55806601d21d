"""The weights of a convolution as a matrix, and their gradient as a sum of partial ones."""

import contextlib
import math
from collections.abc import Iterator

import triton
import triton.language as tl

from tapwise.backends.gpu.indexing import power_of_two, program_index
from tapwise.backends.gpu.launch import launch, multiple, needs_wide_indices
from tapwise.backends.gpu.matmul import Tiling, matmul, sum_rows
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.problem import OVERWRITE, Blend
from tapwise.problems.spec import channels_last

_PLANE_BLOCK = 4096
_MOST_ROWS = 512  # of partial sums in one launch, whose programs each go through them all


def packed(schedule: Schedule, w: View, groups: int, dtype: str) -> View:
    """(groups, outputs of a group, taps × inputs of a group) without gaps: channels-last weights need no copy."""
    order, outputs = channels_last(w.spec.ndim), w.spec.shape[0]
    staged = schedule.staged_input(w, dtype, order).permute(*order)
    return staged.reshape(groups, outputs // groups, w.spec.size // outputs)


@contextlib.contextmanager
def partial_gradients(schedule: Schedule, dw: View, splits: int, blend: Blend) -> Iterator[View]:
    """`splits` arrays like `packed`, whose sum becomes `dw` afterwards."""
    outputs, inputs = dw.spec.shape[:2]
    shape = (splits, outputs, dw.spec.size // (outputs * inputs), inputs)
    partials = schedule.scratch(shape, dtypes.accumulator(dw.spec.dtype))
    yield partials
    if dw.spec.image_order == channels_last(dw.spec.ndim):
        finish(schedule, partials.reshape(splits, 1, 1, dw.spec.size), dw.permute(*dw.spec.image_order), blend)
    else:
        finish(schedule, partials, dw, blend)


@contextlib.contextmanager
def partial_bias_gradients(schedule: Schedule, dbias: View | None, blend: Blend) -> Iterator[View | None]:
    """Rows for `add_bias_gradient`, whose sum becomes `dbias` afterwards."""
    if dbias is None:
        yield None
        return
    shape = (2 * schedule.target.workers, 1, 1, dbias.spec.size)
    partials = schedule.scratch(shape, dtypes.accumulator(dbias.spec.dtype))
    yield partials
    finish(schedule, partials, dbias, blend)


def add_bias_gradient(schedule: Schedule, dy: View, partials: View | None, *, accumulate: bool = False) -> None:
    """`dy` is (positions, K) without gaps."""
    if partials is not None:
        positions, outputs = dy.spec.shape
        sum_rows(schedule, dy.reshape(positions, 1, 1, outputs), partials, accumulate=accumulate)


def bias_gradient(schedule: Schedule, dy: View, dbias: View | None, blend: Blend) -> None:
    """Sums a whole `dy` over each channel, in the order in which it lies."""
    if dbias is None:
        return
    order, (batch, outputs, *_) = dy.spec.image_order, dy.spec.shape
    with schedule.scope():
        dy, pixels = schedule.staged_input(dy, dy.spec.dtype, order), dy.spec.size // (batch * outputs)
        if order[-1] == 1:
            with partial_bias_gradients(schedule, dbias, blend) as partials:
                add_bias_gradient(schedule, dy.permute(*order).reshape(batch * pixels, outputs), partials)
            return
        block = min(power_of_two(pixels), _PLANE_BLOCK)
        partials = schedule.scratch((batch * -(-pixels // block), 1, 1, outputs), dtypes.accumulator(dy.spec.dtype))
        sizes = {"outputs": outputs, "pixels": multiple(pixels), "WIDE": needs_wide_indices([dy.spec])}
        launch(schedule, _sum_planes, [partials.spec.size], dy=dy, partials=partials, **sizes, BLOCK=block)
        finish(schedule, partials, dbias, blend)


def add_product(schedule: Schedule, dy: View, columns: View, partials: View, tiling: Tiling, accumulate: bool) -> None:
    """One chunk's share of `partial_gradients`. The first two are (groups, positions, channels of a group)."""
    (groups, _, outputs), depth = dy.spec.shape, columns.spec.shape[2]
    partials = partials.reshape(partials.spec.shape[0], groups, outputs, depth).permute(1, 0, 2, 3)
    matmul(schedule, dy.permute(0, 2, 1), columns, partials, tiling, split=True, accumulate=accumulate)


def finish(schedule: Schedule, partials: View, result: View, blend: Blend) -> None:
    """Sums `partials`, which is laid out as `sum_rows` takes it, into `result`."""
    (rows, *shape), real = partials.spec.shape, partials.spec.dtype
    with schedule.scope():
        if rows > _MOST_ROWS:
            fewer = schedule.scratch((math.isqrt(rows), *shape), real)
            sum_rows(schedule, partials.reshape(rows, 1, 1, result.spec.size), fewer)
            partials = fewer
        with schedule.staged_output(result, result.spec.dtype if blend == OVERWRITE else real, None, blend) as total:
            sum_rows(schedule, partials, total.reshape(1, total.spec.size))


@triton.jit
def _sum_planes(dy, partials, outputs, pixels, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    program, blocks = program_index(WIDE), tl.cdiv(pixels, BLOCK)
    image, pixel = program // outputs // blocks, program // outputs % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(dy + (image * outputs + program % outputs) * pixels + pixel, pixel < pixels, 0)
    tl.store(partials + program, tl.sum(values.to(partials.dtype.element_ty)))

"""The weights of a convolution as a matrix, and their gradient as a sum of partial ones."""

import contextlib
from collections.abc import Iterator

from tapwise.backends.gpu.matmul import sum_rows
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.problem import OVERWRITE, Blend
from tapwise.problems.spec import channels_last


def packed(schedule: Schedule, w: View, groups: int, dtype: str) -> View:
    """(groups, outputs of a group, taps × inputs of a group) without gaps: channels-last weights need no copy."""
    order, outputs = channels_last(w.spec.ndim), w.spec.shape[0]
    staged = schedule.staged_input(w, dtype, order).permute(*order)
    return staged.reshape(groups, outputs // groups, w.spec.size // outputs)


@contextlib.contextmanager
def partial_gradients(schedule: Schedule, dw: View | None, splits: int, blend: Blend) -> Iterator[View | None]:
    """`splits` arrays like `packed`, whose sum becomes `dw` afterwards."""
    if dw is None:
        yield None
        return
    outputs, inputs = dw.spec.shape[:2]
    shape = (splits, outputs, dw.spec.size // (outputs * inputs), inputs)
    partials = schedule.scratch(shape, dtypes.accumulator(dw.spec.dtype))
    yield partials
    if dw.spec.image_order == channels_last(dw.spec.ndim):
        _finish(schedule, partials.reshape(splits, 1, 1, dw.spec.size), dw.permute(*dw.spec.image_order), blend)
    else:
        _finish(schedule, partials, dw, blend)


@contextlib.contextmanager
def partial_bias_gradients(schedule: Schedule, dbias: View | None, blend: Blend) -> Iterator[View | None]:
    """Rows for `add_bias_gradient`, whose sum becomes `dbias` afterwards."""
    if dbias is None:
        yield None
        return
    shape = (2 * schedule.target.workers, 1, 1, dbias.spec.size)
    partials = schedule.scratch(shape, dtypes.accumulator(dbias.spec.dtype))
    yield partials
    _finish(schedule, partials, dbias, blend)


def add_bias_gradient(schedule: Schedule, dy: View, partials: View | None, *, accumulate: bool = False) -> None:
    """`dy` is (positions, K) without gaps."""
    if partials is not None:
        positions, outputs = dy.spec.shape
        sum_rows(schedule, dy.reshape(positions, 1, 1, outputs), partials, accumulate=accumulate)


def _finish(schedule: Schedule, partials: View, result: View, blend: Blend) -> None:
    dtype = result.spec.dtype if blend == OVERWRITE else partials.spec.dtype
    with schedule.scope(), schedule.staged_output(result, dtype, None, blend) as total:
        sum_rows(schedule, partials, total.reshape(1, total.spec.size))

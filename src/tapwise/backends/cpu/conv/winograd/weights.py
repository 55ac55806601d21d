"""From weights to stacks with a row for each input channel, and from the sums of backward-filter to `dw`.

A stack holds one piece and one panel. Its number runs over (group, panel, tap of the depth, chunk). `w` and `dw` are
described as an `Image` whose channels are the outputs, and whose samples the inputs.
"""

from tapwise.backends.conv import oriented
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.images import at
from tapwise.backends.cpu.conv.winograd import transforms
from tapwise.backends.cpu.conv.winograd.lines import drain, gather
from tapwise.backends.cpu.conv.winograd.transforms import POINTS, TAPS
from tapwise.backends.cpu.conv.winograd.wishes import wish
from tapwise.backends.cpu.storage import CACHE_LINE, stack_bytes
from tapwise.backends.schedule import View
from tapwise.problems.conv import ConvPass

SQUARE = TAPS * TAPS
_BATCH = 16  # input channels whose weights are gathered together
_BUFFER_BYTES = _BATCH * SQUARE * CACHE_LINE


def as_image(weights: View, problem: ConvPass) -> View:
    return oriented(weights, problem).permute(1, 0, *range(2, weights.spec.ndim))


@simd.routine
def _weights_at(w, channels, number):
    """The first weight of a stack, and its inputs and outputs."""
    line, channel = number // channels.chunks, number % channels.chunks * channels.chunk
    panel, tap = line // channels.taps, line % channels.taps
    group, output = panel // channels.panels, panel % channels.panels * channels.panel
    inputs = simd.minimum(channels.chunk, channels.inputs - channel)
    outputs = simd.minimum(channels.panel, channels.outputs - output)
    return at(w, channel, group * channels.outputs + output, tap, 0, 0), inputs, outputs


@simd.routine
def _lines(w, inputs):
    """Divides some inputs' squares into lines, along whichever axis is dense.

    Returns their number and length; the step in `w`; and the places in a buffer between lines and along them.
    """
    if (w.column * w.column != 1) | (w.row != TAPS * w.column):
        return SQUARE, inputs, w.sample, 1, SQUARE
    if (w.column == 1) & (w.sample == SQUARE):
        return 1, inputs * SQUARE, w.column, SQUARE, 1
    return inputs, SQUARE, w.column, SQUARE, 1


@simd.routine
def _offset(w, place):
    """Where in `w` a place of the buffer lies."""
    return place // SQUARE * w.sample + place // TAPS % TAPS * w.row + place % TAPS * w.column


@simd.routine
def wish_weights(wishes, w, channels, number):
    start, inputs, outputs = _weights_at(w, channels, number)
    wish(wishes, start, 1 if w.column * w.column == 1 else SQUARE, w.column, outputs, w.channel, inputs, w.sample)


@simd.outlined
def load_weights(stack, w, channels, number, LANES):
    buffer = simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start)
    start, inputs, outputs = _weights_at(w, channels, number)
    for first in range(0, inputs, _BATCH):
        count = simd.minimum(_BATCH, inputs - first)
        lines, length, step, apart, pitch = _lines(w, count)
        for lane in range(0, channels.panel, LANES):
            output = simd.minimum(lane, outputs - 1)
            for place in range(0, lines * apart, apart):
                line = start + (output * w.channel + _offset(w, first * SQUARE + place))
                gather(buffer + place * LANES, pitch, line, length, step, outputs - output, w.channel, LANES)
            for i in range(count):
                square, target = buffer + i * SQUARE * LANES, stack.start + ((first + i) * stack.row + lane)
                transforms.weights(square, TAPS * LANES, LANES, target, POINTS * stack.matrix, stack.matrix, LANES)


@simd.outlined
def add_gradients(totals, stack, inputs, outputs, adds, LANES):
    """Transforms a stack into totals shaped (vector, input, row, column, lane). Returns whether it was finite."""
    probe = simd.zeros(totals, LANES)
    for lane in range(0, outputs, LANES):
        for i in range(inputs):
            square, target = stack.start + (i * stack.row + lane), totals + (lane * inputs + i * LANES) * SQUARE
            probe += transforms.filter_result(
                square, POINTS * stack.matrix, stack.matrix, target, TAPS * LANES, LANES, LANES, adds
            )
    return not simd.any_lane(probe != 0)


@simd.outlined
def store_gradients(totals, epilogue, channels, number, LANES):
    dw, zero = epilogue.y, simd.zeros(totals, LANES)
    start, inputs, outputs = _weights_at(dw, channels, number)
    lines, length, step, apart, pitch = _lines(dw, inputs)
    for lane in range(0, outputs, LANES):
        for place in range(0, lines * apart, apart):
            buffer, line = (
                totals + (lane * inputs * SQUARE + place * LANES),
                start + (lane * dw.channel + _offset(dw, place)),
            )
            drain(buffer, pitch, zero, epilogue, line, step, line, step, length, outputs - lane, LANES)

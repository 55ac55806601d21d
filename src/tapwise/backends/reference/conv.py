"""Convolution in any number of dimensions, one tap at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tapwise.backends.reference.elementwise import activate
from tapwise.backends.reference.formula import Formula, Values
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass, ConvSizes


def taps(problem: ConvPass) -> Iterator[tuple[Any, Any]]:
    """For each tap, its index into the weights and the slice of the padded image that it meets."""
    window = problem.sizes.window
    for tap in np.ndindex(window.kernel):
        axes = zip(tap, window.dilation, window.stride, window.output, strict=True)
        reach = [slice(t * dilation, t * dilation + size * stride, stride) for t, dilation, stride, size in axes]
        yield (..., *(-1 - t if problem.flip else t for t in tap)), (..., *reach)


def padded(sizes: ConvSizes, x: Values) -> Values:
    return np.pad(x, [(0, 0), (0, 0), *sizes.window.pairs])


def grouped_image(sizes: ConvSizes, image: Values) -> Values:
    """(batch, group, channel of the group, output position)."""
    return image.reshape(sizes.batch, sizes.groups, image.shape[1] // sizes.groups, sizes.pixels)


def grouped_tap(sizes: ConvSizes, tap: Values) -> Values:
    """(group, output of the group, input of the group)."""
    return tap.reshape(sizes.groups, sizes.group_outputs, sizes.group_inputs)


def plus_bias(image: Values, inputs: dict[str, Values]) -> Values:
    return image + inputs["bias"].reshape(-1, *[1] * (image.ndim - 2)) if "bias" in inputs else image


class Forward(Formula[Conv]):
    def compute(self, problem: Conv, inputs: dict[str, Values]) -> dict[str, Values]:
        sizes = problem.sizes
        x, y = padded(sizes, inputs["x"]), np.zeros(sizes.y_shape)
        for tap, reach in taps(problem):
            y += (grouped_tap(sizes, inputs["w"][tap]) @ grouped_image(sizes, x[reach])).reshape(y.shape)
        y = plus_bias(y, inputs) + inputs.get("residual", 0)
        return {"y": activate(problem.activation, y) if problem.activation else y}


class BackwardData(Formula[ConvBackwardData]):
    def compute(self, problem: ConvBackwardData, inputs: dict[str, Values]) -> dict[str, Values]:
        sizes, window = problem.sizes, problem.sizes.window
        dy, dx = grouped_image(sizes, inputs["dy"]), padded(sizes, np.zeros(sizes.x_shape))
        for tap, reach in taps(problem):
            dx[reach] += (grouped_tap(sizes, inputs["w"][tap]).swapaxes(1, 2) @ dy).reshape(dx[reach].shape)
        inside = (slice(before, before + size) for before, size in zip(window.before, window.image, strict=True))
        return {"dx": plus_bias(dx[slice(None), slice(None), *inside], inputs)}


class BackwardFilter(Formula[ConvBackwardFilter]):
    def compute(self, problem: ConvBackwardFilter, inputs: dict[str, Values]) -> dict[str, Values]:
        sizes = problem.sizes
        x, dy, dw = padded(sizes, inputs["x"]), grouped_image(sizes, inputs["dy"]), np.zeros(sizes.w_shape)
        for tap, reach in taps(problem):
            dw[tap] = (dy @ grouped_image(sizes, x[reach]).swapaxes(2, 3)).sum(0).reshape(dw[tap].shape)
        return {"dw": dw, "dbias": dy.sum((0, 3)).reshape(-1)}

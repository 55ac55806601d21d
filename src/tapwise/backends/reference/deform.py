"""Deformable convolution in any number of dimensions, one image at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapwise.backends.reference.formula import Formula, Values
from tapwise.problems.deform import DeformConv, DeformConvBackward, DeformSizes


class Corner(NamedTuple):
    """One of the pixels around each sampling point. Arrays are (channel, tap, output position)."""

    pixel: tuple[Values, ...]  # into an image (C, *spatial); meaningful where `inside`
    inside: Values
    value: Values
    weight: Values
    slopes: Values  # of the weight, with a leading axis for the coordinate


def corners(sizes: DeformSizes, image: Values, offset: Values) -> Iterator[Corner]:
    window, rank = sizes.window, sizes.window.rank

    def by_axis(values: tuple[int, ...]) -> Values:
        return np.reshape(values, (rank, 1, 1, 1))

    taps = np.indices(window.kernel).reshape(rank, 1, -1, 1)
    positions = np.indices(window.output).reshape(rank, 1, 1, -1)
    regular = positions * by_axis(window.stride) - by_axis(window.before) + taps * by_axis(window.dilation)

    offset = offset.reshape(sizes.offset_groups, window.taps, rank, -1).transpose(2, 0, 1, 3)
    offset = np.clip(offset.repeat(sizes.offset_channels, axis=1), -(2.0**60), 2.0**60)  # infinity has no fraction
    low = regular + np.floor(offset)
    fraction = offset - np.floor(offset)
    channel = np.arange(sizes.in_channels).reshape(-1, 1, 1)

    for corner in itertools.product((0, 1), repeat=rank):
        step = by_axis(corner)
        inside = np.all((low + step >= 0) & (low + step < by_axis(window.image)), axis=0)
        index = (channel, *np.where(inside, low + step, 0).astype(np.int64))
        factors = np.where(step, fraction, 1 - fraction)
        slopes = [(2 * corner[axis] - 1) * np.delete(factors, axis, 0).prod(0) for axis in range(rank)]
        yield Corner(index, inside, np.where(inside, image[index], 0), factors.prod(0), np.stack(slopes))


def modulation(sizes: DeformSizes, inputs: dict[str, Values], n: int) -> Values:
    """Image n's mask as (channel, tap, output position)."""
    if "mask" not in inputs:
        return np.ones(())
    return np.repeat(inputs["mask"][n].reshape(sizes.offset_groups, sizes.window.taps, -1), sizes.offset_channels, 0)


class Forward(Formula[DeformConv]):
    def compute(self, problem: DeformConv, inputs: dict[str, Values]) -> dict[str, Values]:
        sizes = problem.sizes
        w = inputs["w"].reshape(sizes.groups, sizes.group_outputs, -1)
        y = np.empty(sizes.y_shape)
        for n in range(sizes.batch):
            samples = sum(c.weight * c.value for c in corners(sizes, inputs["x"][n], inputs["offset"][n]))
            columns = (samples * modulation(sizes, inputs, n)).reshape(sizes.groups, -1, sizes.pixels)
            y[n] = (w @ columns).reshape(sizes.y_shape[1:])
        if "bias" in inputs:
            y += inputs["bias"].reshape(-1, *[1] * sizes.window.rank)
        return {"y": y}


class Backward(Formula[DeformConvBackward]):
    def compute(self, problem: DeformConvBackward, inputs: dict[str, Values]) -> dict[str, Values]:
        sizes, taps, rank = problem.sizes, problem.sizes.window.taps, problem.sizes.window.rank
        w = inputs.get("w", np.zeros(sizes.w_shape)).reshape(sizes.groups, sizes.group_outputs, -1)
        dy = inputs["dy"].reshape(sizes.batch, sizes.groups, sizes.group_outputs, sizes.pixels)
        dx, dw = np.zeros(problem.x.shape), np.zeros(w.shape)
        doffset = np.zeros((sizes.batch, sizes.offset_groups, taps, rank, sizes.pixels))
        dmask = np.zeros((sizes.batch, sizes.offset_groups, taps, sizes.pixels))
        by_offset_group = (sizes.offset_groups, sizes.offset_channels, taps, sizes.pixels)

        for n in range(sizes.batch):
            mask = modulation(sizes, inputs, n)
            dcolumns = (w.transpose(0, 2, 1) @ dy[n]).reshape(sizes.in_channels, taps, sizes.pixels)
            for corner in corners(sizes, inputs["x"][n], inputs["offset"][n]):
                samples = corner.weight * corner.value
                dw += dy[n] @ (samples * mask).reshape(sizes.groups, -1, sizes.pixels).transpose(0, 2, 1)
                dmask[n] += (dcolumns * samples).reshape(by_offset_group).sum(1)
                slopes = (dcolumns * mask * corner.value * corner.slopes).reshape(rank, *by_offset_group).sum(2)
                doffset[n] += slopes.transpose(1, 2, 0, 3)
                np.add.at(dx[n], corner.pixel, np.where(corner.inside, dcolumns * mask * corner.weight, 0))
        return {
            "dx": dx,
            "doffset": doffset.reshape(problem.offset.shape),
            "dmask": dmask.reshape(sizes.batch, sizes.offset_groups * taps, *sizes.window.output),
            "dw": dw.reshape(sizes.w_shape),
            "dbias": dy.sum((0, 3)).reshape(-1),
        }

"""Local response normalisation."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapwise.backends.reference.formula import Formula, Values
from tapwise.problems.lrn import Lrn, LrnBackward, Norm


def window_sum(norm: Norm, values: Values, mirrored: bool = False) -> Values:
    for axis in norm.axes:
        reach = norm.reach(values.shape[axis])[:: -1 if mirrored else 1]
        padded = np.pad(values, [reach if other == axis else (0, 0) for other in range(values.ndim)])
        values = sliding_window_view(padded, sum(reach) + 1, axis).sum(-1)
    return values


class Forward(Formula[Lrn]):
    def compute(self, problem: Lrn, inputs: dict[str, Values]) -> dict[str, Values]:
        norm, x = problem.norm, inputs["x"]
        return {"y": x * (norm.k + norm.scale * window_sum(norm, x * x)) ** -norm.beta}


class Backward(Formula[LrnBackward]):
    def compute(self, problem: LrnBackward, inputs: dict[str, Values]) -> dict[str, Values]:
        norm, dy, x = problem.norm, inputs["dy"], inputs["x"]
        s = norm.k + norm.scale * window_sum(norm, x * x)
        direct = dy * s**-norm.beta
        return {"dx": direct - 2 * norm.scale * norm.beta * x * window_sum(norm, direct * x / s, mirrored=True)}

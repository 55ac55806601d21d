"""Relayout and clearing."""

import numpy as np

from tapwise.backends.reference.formula import Formula, Values
from tapwise.problems.clear import Clear
from tapwise.problems.relayout import Relayout


class RelayoutReference(Formula[Relayout]):
    widens = False

    def compute(self, problem: Relayout, inputs: dict[str, Values]) -> dict[str, Values]:
        src = inputs["src"].reshape(problem.dst.shape)
        return {"dst": src if problem.moves_bits else src.astype(np.float64)}


class ClearReference(Formula[Clear]):
    def compute(self, problem: Clear, inputs: dict[str, Values]) -> dict[str, Values]:
        return {"dst": np.zeros(problem.dst.shape, problem.dst.dtype)}

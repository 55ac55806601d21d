"""Setting scratch memory to zero, as other algorithms need before they accumulate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems.problem import OVERWRITE, Problem
from tapwise.problems.spec import Spec


@dataclass(frozen=True)
class Clear(Problem):
    """Sets every byte of `dst`, an array without gaps, to zero."""

    name = "clear"
    inputs = ()
    outputs = ("dst",)
    blend = OVERWRITE

    dst: Spec

    @classmethod
    def create(cls, *, dst: Spec) -> Clear:
        if dst.size and not dst.same_layout(dst.dense(order=dst.order)):
            raise ArgumentError(f"dst has shape {dst.shape} and strides {dst.strides}; expected no gaps")
        return cls(dst)

    def settings(self) -> dict[str, Any]:
        return {}

    def _implied_outputs(self, inputs: dict[str, Spec], settings: dict[str, Any]) -> dict[str, Spec]:
        return {}

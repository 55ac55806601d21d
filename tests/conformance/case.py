"""A problem together with the data to run it on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tapwise.problems.parsing import parse


def normal(name, spec, rng):
    """Standard normal floats, or any bit pattern of the other types."""
    if "float" in spec.dtype:
        return rng.standard_normal(spec.shape)
    if spec.dtype == "bool":
        return rng.random(spec.shape) < 0.5
    return rng.integers(0, 256, spec.nbytes, np.uint8).view(spec.dtype).reshape(spec.shape)


@dataclass(frozen=True)
class Case:
    line: str  # a problem's text form, without a device
    data: Callable = normal  # (operand's name, its Spec, random generator) -> values
    exact: bool = False  # every sum is exact, so results must equal the reference's
    tf32: bool = False
    large: bool = False  # too slow for Triton's interpreter
    portable: bool = False  # its GPU kernels are also compiled for each supported architecture

    def problem(self, device):
        return parse(self.line, device=device)

    def __str__(self):
        notes = [] if self.data is normal else [self.data.__name__]
        return " ".join([self.line, *notes, *["tf32"] * self.tf32])

"""Fast neural-network primitives for NumPy arrays and PyTorch tensors."""

from tapwise.engine.chooser import Candidate
from tapwise.engine.options import configure, options
from tapwise.errors import ArgumentError, Error, NoAlgorithmError
from tapwise.ops.deform import deform_conv, deform_conv_backward_data, deform_conv_backward_filter
from tapwise.ops.planning import Plan, algorithms, plan
from tapwise.problems.spec import Spec

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Candidate",
    "Error",
    "NoAlgorithmError",
    "Plan",
    "Spec",
    "algorithms",
    "configure",
    "deform_conv",
    "deform_conv_backward_data",
    "deform_conv_backward_filter",
    "options",
    "plan",
]

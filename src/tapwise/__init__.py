"""Fast neural-network primitives for NumPy arrays and PyTorch tensors."""

from tapwise.engine.chooser import Candidate
from tapwise.engine.options import configure, options
from tapwise.errors import ArgumentError, Error, NoAlgorithmError
from tapwise.ops.activation import activation, activation_backward
from tapwise.ops.binary import binary
from tapwise.ops.conv import conv, conv_backward_data, conv_backward_filter, conv_transpose
from tapwise.ops.deform import deform_conv, deform_conv_backward_data, deform_conv_backward_filter
from tapwise.ops.lrn import lrn, lrn_backward
from tapwise.ops.planning import Plan, algorithms, plan
from tapwise.ops.relayout import permute, relayout
from tapwise.problems.activation import Activation
from tapwise.problems.spec import Spec
from tapwise.version import __version__

__all__ = [
    "Activation",
    "ArgumentError",
    "Candidate",
    "Error",
    "NoAlgorithmError",
    "Plan",
    "Spec",
    "__version__",
    "activation",
    "activation_backward",
    "algorithms",
    "binary",
    "configure",
    "conv",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_transpose",
    "deform_conv",
    "deform_conv_backward_data",
    "deform_conv_backward_filter",
    "lrn",
    "lrn_backward",
    "options",
    "permute",
    "plan",
    "relayout",
]

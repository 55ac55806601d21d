"""Triton kernels, one source for NVIDIA and AMD."""

from tapwise.backends.algorithm import Listing

ALGORITHMS: Listing = {
    "clear": {"fill": "clear.Fill"},
    "relayout": {
        "copy": "relayout.Copy",
        "pitched": "relayout.Pitched",
        "runs": "relayout.Runs",
        "transpose": "relayout.Transpose",
        "gather": "relayout.Gather",
    },
    "activation": {"elementwise": "elementwise.ActivationForward"},
    "activation_backward": {"elementwise": "elementwise.ActivationBackward"},
    "binary": {"elementwise": "elementwise.BinaryForward"},
    "lrn": {"window": "lrn.Forward"},
    "lrn_backward": {"window": "lrn.Backward"},
    "conv": {
        "banded": "conv.banded.Forward",
        "direct": "conv.direct.Forward",
        "columns": "conv.columns.Forward",
        "implicit": "conv.implicit.Forward",
    },
    "conv_backward_data": {
        "banded": "conv.banded.BackwardData",
        "direct": "conv.direct.BackwardData",
        "columns": "conv.columns.BackwardData",
        "implicit": "conv.implicit.BackwardData",
    },
    "conv_backward_filter": {
        "banded": "conv.banded.BackwardFilter",
        "direct": "conv.direct.BackwardFilter",
        "columns": "conv.columns.BackwardFilter",
        "implicit": "conv.implicit.BackwardFilter",
    },
    "deform_conv": {"columns": "deform.columns.Forward", "fused": "deform.fused.Forward"},
    "deform_conv_backward": {"columns": "deform.columns.Backward", "fused": "deform.fused.Backward"},
}

"""Numba kernels with explicit SIMD."""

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
        "depthwise": "conv.depthwise.Forward",
        "winograd": "conv.winograd.Forward",
        "blocked": "conv.blocked.Forward",
        "direct": "conv.direct.Forward",
    },
    "conv_backward_data": {
        "depthwise": "conv.depthwise.BackwardData",
        "winograd": "conv.winograd.BackwardData",
        "blocked": "conv.blocked.BackwardData",
        "direct": "conv.direct.BackwardData",
    },
    "conv_backward_filter": {
        "depthwise": "conv.depthwise.BackwardFilter",
        "winograd": "conv.winograd.BackwardFilter",
        "blocked": "conv.blocked.BackwardFilter",
        "direct": "conv.direct.BackwardFilter",
    },
    "deform_conv": {"fused": "deform.Forward"},
    "deform_conv_backward": {"fused": "deform.Backward"},
}

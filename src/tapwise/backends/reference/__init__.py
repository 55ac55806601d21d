"""NumPy in float64, written to be plainly right. It serves every device, and is chosen only when asked for."""

from tapwise.backends.algorithm import Listing

ALGORITHMS: Listing = {
    "clear": {"reference": "copies.ClearReference"},
    "relayout": {"reference": "copies.RelayoutReference"},
    "activation": {"reference": "elementwise.Forward"},
    "activation_backward": {"reference": "elementwise.Backward"},
    "binary": {"reference": "elementwise.BinaryForward"},
    "lrn": {"reference": "lrn.Forward"},
    "lrn_backward": {"reference": "lrn.Backward"},
    "conv": {"reference": "conv.Forward"},
    "conv_backward_data": {"reference": "conv.BackwardData"},
    "conv_backward_filter": {"reference": "conv.BackwardFilter"},
    "deform_conv": {"reference": "deform.Forward"},
    "deform_conv_backward": {"reference": "deform.Backward"},
}

"""Convolution, against PyTorch (cuDNN, MIOpen or oneDNN) and onnxruntime."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

import tapwise as tw
from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill
from tapwise.bench import peers
from tapwise.bench.workload import FORWARD, Function, Peer, Unsupported, Workload
from tapwise.bench.workloads.elementwise import pytorch_activation
from tapwise.engine import options
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from tapwise.problems.spec import channels_last

_ORACLE_COLUMNS = 1 << 25  # elements; in float64 PyTorch unfolds a whole image, which can take gigabytes


def _pytorch(problem: Conv, slabs: int = 1) -> Function:
    """`slabs` is the number of parts to compute the outermost spatial axis in."""
    import torch
    from torch.nn import functional

    window, groups = problem.sizes.window, problem.sizes.groups
    convolve = getattr(functional, f"conv{window.rank}d")
    activate = problem.activation and pytorch_activation(problem.activation)
    pads_itself = window.before == window.after and slabs == 1
    settings = (window.stride, window.before if pads_itself else 0, window.dilation, groups)
    amounts = [amount for pair in zip(window.before[::-1], window.after[::-1], strict=True) for amount in pair]
    advance = math.ceil(window.output[0] / slabs) * window.stride[0]
    length = advance - window.stride[0] + (window.kernel[0] - 1) * window.dilation[0] + 1

    def function(x: Array, w: Array, bias: Array = None, residual: Array = None) -> Array:
        x = x if pads_itself else functional.pad(x, amounts)
        w = w.flip(list(range(2, w.ndim))) if problem.flip else w
        if slabs == 1:
            y = convolve(x, w, bias, *settings)
        else:
            starts = range(0, window.output[0] * window.stride[0], advance)
            y = torch.cat([convolve(x[:, :, start : start + length], w, bias, *settings) for start in starts], 2)
        y = y if residual is None else y + residual
        return activate(y) if activate else y

    return function


def _onnx_epilogue(problem: Conv) -> list[str]:
    if problem.flip or problem.residual or (problem.activation and problem.activation.kind != "relu"):
        raise Unsupported("it is timed without flip, and with only a bias and ReLU")
    return ["Relu"] if problem.activation else []


class Convolution(Workload[Conv]):
    problem_type = Conv
    peers = (
        Peer("pytorch", _pytorch),
        replace(peers.compiled(_pytorch), applies=lambda problem: bool(problem.activation or problem.residual)),
        peers.onnxruntime(
            "Conv", ("x", "w", "bias"), peers.onnx_convolution, constants=("w", "bias"), followers=_onnx_epilogue
        ),
    )
    has_vendor = True

    def ours(self, problem: Conv, on_tensors: bool) -> Function:
        settings = problem.settings()
        return lambda x, w, bias=None, residual=None: tw.conv(x, w, bias, residual=residual, **settings)

    def oracle(self, problem: Conv) -> Function:
        sizes = problem.sizes
        columns = sizes.group_inputs * sizes.window.taps * sizes.pixels * sizes.batch
        return _pytorch(problem, math.ceil(columns / _ORACLE_COLUMNS) if problem.device == "cpu" else 1)

    def gradients(self, problem: Conv, dy: Array, **inputs: Array) -> tuple[Array, ...]:
        x, w, settings = inputs["x"], inputs["w"], problem.settings()
        found = {
            "x": tw.conv_backward_data(dy, w, x.shape, **settings),
            "w": tw.conv_backward_filter(dy, x, w.shape, **settings),
            "residual": dy,
        }
        if "bias" in inputs:
            found["bias"] = dy.sum((0, *range(2, dy.ndim)), dtype=np.float64).astype(dy.dtype)
        return tuple(found[name] for name in inputs)

    def passes_of(self, problem: Conv) -> tuple[str, ...]:
        # A sum that rounds across an activation's kink changes its gradient wholly, so no oracle could check a step.
        return (FORWARD,) if problem.activation else self.passes

    def group(self, problem: Conv) -> str:
        return "channels last" if problem.x.image_order == channels_last(problem.x.ndim) else "channels first"

    def fill(self, problem: Conv, name: str, data: str | None) -> Fill:
        return Fill(math.prod(problem.w.shape[1:]) ** -0.5) if name == "w" else Fill()

    def allows_tf32(self) -> bool:
        return options.current().tf32 is not False  # cuDNN's default

    def implied_inputs(self, backward: ConvBackwardData | ConvBackwardFilter) -> dict[str, Any]:
        if isinstance(backward, ConvBackwardData):
            return {"x": backward.dx, "bias": None}
        return {"w": backward.dw, "bias": backward.dbias}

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
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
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


class _Pass[PassT: ConvPass](Workload[PassT]):
    has_vendor = True

    def group(self, problem: PassT) -> str:
        image = problem.operands[problem.inputs[0]]
        return "channels last" if image.image_order == channels_last(image.ndim) else "channels first"

    def fill(self, problem: PassT, name: str, data: str | None) -> Fill:
        return Fill(math.prod(problem.sizes.w_shape[1:]) ** -0.5) if name == "w" else Fill()

    def allows_tf32(self) -> bool:
        return options.current().tf32 is not False  # cuDNN's default


class Convolution(_Pass[Conv]):
    problem_type = Conv
    peers = (
        Peer("pytorch", _pytorch),
        replace(peers.compiled(_pytorch), applies=lambda problem: bool(problem.activation or problem.residual)),
        peers.onnxruntime(
            "Conv", ("x", "w", "bias"), peers.onnx_convolution, constants=("w", "bias"), followers=_onnx_epilogue
        ),
    )

    def ours(self, problem: Conv, on_tensors: bool) -> Function:
        settings = problem.settings()
        return lambda x, w, bias=None, residual=None: tw.conv(x, w, bias, residual=residual, **settings)

    def oracle(self, problem: Conv) -> Function:
        sizes = problem.sizes
        columns = sizes.group_inputs * sizes.window.taps * sizes.pixels * sizes.batch
        return _pytorch(problem, math.ceil(columns / _ORACLE_COLUMNS) if problem.device == "cpu" else 1)

    def gradients(self, problem: Conv, dy: Array, /, **inputs: Array) -> tuple[Array, ...]:
        x, w, settings = inputs["x"], inputs["w"], problem.settings()
        found = {
            "x": tw.conv_backward_data(dy, w, x.shape, **settings),
            "w": tw.conv_backward_filter(dy, x, w.shape, **settings),
            "residual": dy,
        }
        if "bias" in inputs:
            found["bias"] = _channel_sums(dy)
        return tuple(found[name] for name in inputs)

    def passes_of(self, problem: Conv) -> tuple[str, ...]:
        # A sum that rounds across an activation's kink changes its gradient wholly, so no oracle could check a step.
        return (FORWARD,) if problem.activation else self.passes

    def implied_inputs(self, backward: ConvBackwardFilter) -> dict[str, Any]:
        return {"w": backward.dw, "bias": backward.dbias}


def _channel_sums(image: Array) -> Array:
    return image.sum((0, *range(2, image.ndim)), dtype=np.float64).astype(image.dtype)


def _transposed_settings(problem: ConvBackwardData) -> dict[str, Any]:
    window = problem.sizes.window
    axes = zip(window.padded, window.crop, window.output, window.stride, window.spans, strict=True)
    extra = tuple(padded + crop - (size - 1) * stride - span for padded, crop, size, stride, span in axes)
    return {
        "stride": window.stride,
        "output_padding": extra,
        "dilation": window.dilation,
        "groups": problem.sizes.groups,
    }


def _pytorch_transposed(problem: ConvBackwardData) -> Function:
    from torch.nn import functional

    window, settings = problem.sizes.window, _transposed_settings(problem)
    if problem.flip or any(before != after for before, after in window.pairs):
        raise Unsupported("it has neither flip nor uneven padding")
    convolve = getattr(functional, f"conv_transpose{window.rank}d")
    return lambda dy, w, bias=None: convolve(dy, w, bias, padding=window.before, **settings)


class Transposed(_Pass[ConvBackwardData]):
    """Backward-data, as the forward pass of a transposed convolution."""

    problem_type = ConvBackwardData
    peers = (Peer("pytorch", _pytorch_transposed),)

    def ours(self, problem: ConvBackwardData, on_tensors: bool) -> Function:
        if problem.flip:
            return lambda dy, w: tw.conv_backward_data(dy, w, **problem.settings())
        settings: dict[str, Any] = _transposed_settings(problem) | {"padding": problem.sizes.window.pairs}
        return lambda dy, w, bias=None: tw.conv_transpose(dy, w, bias, **settings)

    def gradients(self, problem: ConvBackwardData, ddx: Array, /, **inputs: Array) -> tuple[Array, ...]:
        dy, w = inputs["dy"], inputs["w"]
        settings: dict[str, Any] = problem.sizes.settings() | {"flip": problem.flip}
        found = tw.conv(ddx, w, **settings), tw.conv_backward_filter(dy, ddx, w.shape, **settings)
        return (*found, _channel_sums(ddx)) if "bias" in inputs else found

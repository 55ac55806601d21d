"""Deformable convolution, against torchvision and onnxruntime."""

import math
from typing import Any

import numpy as np

import tapwise as tw
from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill
from tapwise.bench import peers
from tapwise.bench.workload import Function, Peer, Unsupported, Workload
from tapwise.problems.deform import DeformConv, DeformConvBackward

_SMOOTH_PIXELS = 20  # the amplitude of smooth offsets
_SMOOTH_PERIOD = 64  # pixels from one crest to the next


def _fits_torchvision(problem: DeformConv) -> bool:
    window = problem.sizes.window
    return window.rank == 2 and window.before == window.after


def _with_autocast(problem: DeformConv, function: Function) -> Function:
    if "autocast" not in problem.settings():
        return function
    import torch

    autocast: Any = torch.autocast(torch.device(problem.device).type, getattr(torch, problem.product))
    wrapped: Function = autocast(function)
    return wrapped


def _like_torchvision(problem: DeformConv, deform_conv2d: Function) -> Function:
    window = problem.sizes.window
    stride, padding, dilation = window.stride, window.before, window.dilation
    return _with_autocast(
        problem,
        lambda x, offset, w, bias=None, mask=None: deform_conv2d(x, offset, w, bias, stride, padding, dilation, mask),
    )


def _torchvision(problem: DeformConv) -> Function:
    from torchvision.ops import deform_conv2d

    if not _fits_torchvision(problem):
        raise Unsupported("it has only two spatial axes and even padding")
    return _like_torchvision(problem, deform_conv2d)


def _onnx_attributes(problem: DeformConv) -> dict[str, Any]:
    return peers.onnx_convolution(problem) | {"offset_group": problem.sizes.offset_groups}


class Deform(Workload[DeformConv]):
    problem_type = DeformConv
    peers = (
        Peer("torchvision", _torchvision, needs=("torch", "torchvision"), stand_ins={"bfloat16": "float16"}),
        peers.onnxruntime("DeformConv", ("x", "w", "offset", "bias", "mask"), _onnx_attributes),
    )
    data = ("zero_offsets", "smooth_offsets")

    def ours(self, problem: DeformConv, on_tensors: bool) -> Function:
        if on_tensors and _fits_torchvision(problem) and problem.y == problem.y.dense():
            from tapwise.torch import deform_conv2d

            return _like_torchvision(problem, deform_conv2d)
        settings = problem.sizes.settings()
        return _with_autocast(problem, lambda **inputs: tw.deform_conv(**inputs, **settings))

    def gradients(self, problem: DeformConv, dy: Array, /, **inputs: Array) -> tuple[Array, ...]:
        x, offset, w = inputs["x"], inputs["offset"], inputs["w"]
        settings: dict[str, Any] = problem.sizes.settings() | {"mask": inputs.get("mask")}
        found = dict(
            zip(("x", "offset", "mask"), tw.deform_conv_backward_data(dy, x, offset, w, **settings), strict=True)
        )
        found["w"] = tw.deform_conv_backward_filter(dy, x, offset, w.shape, **settings)
        if "bias" in inputs:
            found["bias"] = dy.sum((0, *range(2, dy.ndim)), dtype=np.float64).astype(dy.dtype)
        return tuple(found[name] for name in inputs)

    def fill(self, problem: DeformConv, name: str, data: str | None) -> Fill:
        if name == "w":
            return Fill(math.prod(problem.w.shape[1:]) ** -0.5)
        if name == "offset" and data == "zero_offsets":
            return Fill(0)
        if name == "offset" and data == "smooth_offsets":
            # A wave along the diagonal, a quarter turn apart between axes and a little apart between taps.
            channel, *position = np.indices(problem.offset.shape[1:], sparse=True)
            tap, axis = np.divmod(channel, problem.sizes.window.rank)
            angle = 2 * np.pi * (sum(position) / _SMOOTH_PERIOD + axis / 4) + 0.01 * tap
            return Fill(0, pattern=(_SMOOTH_PIXELS * np.sin(angle)).astype(np.float32))
        return Fill(uniform=name == "mask")

    def implied_inputs(self, backward: DeformConvBackward) -> dict[str, Any]:
        return {"w": backward.w or backward.dw or backward.x.dense(backward.sizes.w_shape), "bias": backward.dbias}

"""What a registered operator does within `torch.onnx.export`: it calls ONNX's standard operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tapwise.errors import ArgumentError
from tapwise.ops.autograd import formulas
from tapwise.ops.request import Request
from tapwise.problems.activation import Activation
from tapwise.problems.conv import Conv, ConvBackwardData, ConvSizes
from tapwise.problems.deform import DeformConv
from tapwise.problems.elementwise import Activate, Binary
from tapwise.problems.lrn import Lrn

_DEFORM_CONV_OPSET = 19  # its first


def translate(request: Request, arrays: Sequence[Any], settings: dict[str, Any]) -> Tensor:
    operator, problem, _ = request
    if operator.name == "permute":
        permuted: Tensor = arrays[0].permute(settings["axes"]).contiguous()
        return permuted
    if (translation := _TRANSLATIONS.get(type(problem))) is None:
        raise NotImplementedError(f"ONNX has no operator for {problem.name}")
    if not (settings.get("layout") or "").endswith("C"):
        return translation(problem, *arrays)
    images = operator.images or problem.images
    named = zip(operator.arrays, arrays, strict=True)
    moved = [array.movedim(-1, 1) if name in images and array is not None else array for name, array in named]
    return translation(problem, *moved).movedim(1, -1).contiguous()


def _node(name: str, inputs: Sequence[Any], shape: Sequence[int], version: int | None = None, **attrs: Any) -> Tensor:
    inputs = list(inputs)
    while inputs[-1] is None:
        inputs.pop()
    return torch.onnx.ops.symbolic(name, inputs, attrs, dtype=inputs[0].dtype, shape=shape, version=version)


def _sliding(sizes: ConvSizes) -> dict[str, Any]:
    window = sizes.window
    kernel = [int(taps) for taps in window.kernel]
    return {"kernel_shape": kernel, "strides": window.stride, "dilations": window.dilation, "group": sizes.groups}


def _fixed(amounts: Sequence[int]) -> list[int] | None:
    """None if they vary with a dynamic size, as the padding "same" does under a stride."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    return [int(amount) for amount in amounts] if all(map(is_concrete_int, amounts)) else None


def _pads(amounts: Sequence[int]) -> list[int]:
    if (pads := _fixed(amounts)) is None:
        raise ArgumentError("padding varies with a dynamic size; expected amounts, which ONNX can state")
    return pads


def _oriented(w: Tensor, flip: bool) -> Tensor:
    return w.flip(tuple(range(2, w.ndim))) if flip else w


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    return formulas.ACTIVATIONS[activation.kind](x, *activation.coefficients) if activation else x


def _conv(problem: Conv, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    window = problem.sizes.window
    pads = _fixed(window.before + window.after)
    padding: dict[str, Any] = {"auto_pad": "SAME_UPPER"} if pads is None else {"pads": pads}
    y = _node("Conv", (x, _oriented(w, problem.flip), bias), problem.y.shape, **_sliding(problem.sizes), **padding)
    return _activated(y if residual is None else y + residual, problem.activation)


def _conv_transpose(problem: ConvBackwardData, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    window = problem.sizes.window
    axes = zip(x.shape[2:], window.stride, window.spans, window.before, window.image, strict=True)
    # How far the last tap reaches past the result's end. If it stops short, output padding makes up the rest.
    excess = _pads([(size - 1) * step + span - before - image for size, step, span, before, image in axes])
    return _node(
        "ConvTranspose",
        (x, _oriented(w, problem.flip), bias),
        problem.dx.shape,
        **_sliding(problem.sizes),
        pads=_pads(window.before) + [max(amount, 0) for amount in excess],
        output_padding=[max(-amount, 0) for amount in excess],
    )


def _deform_conv(problem: DeformConv, x: Tensor, offset: Tensor, w: Tensor, *optional: Tensor | None) -> Tensor:
    sizes = problem.sizes
    dtype = torch.promote_types(x.dtype, offset.dtype)  # ONNX takes one type, and offsets must keep their precision
    inputs = [None if tensor is None else tensor.to(dtype) for tensor in (x, w, offset, *optional)]
    others = {"pads": _pads(sizes.window.before + sizes.window.after), "offset_group": int(sizes.offset_groups)}
    return _node("DeformConv", inputs, problem.y.shape, _DEFORM_CONV_OPSET, **_sliding(sizes), **others).to(x.dtype)


def _lrn(problem: Lrn, x: Tensor) -> Tensor:
    norm = problem.norm
    # ONNX leans an even window the other way from PyTorch. onnxruntime refuses it, as it does the other cases here.
    if norm.mode == "within" or norm.before != norm.after or min(norm.alpha, norm.beta) <= 0 or x.itemsize == 8:
        return formulas.lrn(x, norm)
    image = x if x.ndim == 4 else x.flatten(2).unsqueeze(3)  # onnxruntime takes four axes only
    y = _node("LRN", (image,), image.shape, size=norm.size, alpha=norm.alpha, beta=norm.beta, bias=norm.k)
    return y if x.ndim == 4 else y.reshape(x.shape)


def _binary(problem: Binary, *sides: Tensor) -> Tensor:
    scaled = (side if scale == 1 else scale * side for side, scale in zip(sides, problem.scales, strict=True))
    return formulas.BINARY[problem.op](*scaled)


_TRANSLATIONS: dict[type, Callable[..., Tensor]] = {
    Conv: _conv,
    ConvBackwardData: _conv_transpose,
    DeformConv: _deform_conv,
    Lrn: _lrn,
    Activate: lambda problem, x: _activated(x, problem.activation),
    Binary: _binary,
}

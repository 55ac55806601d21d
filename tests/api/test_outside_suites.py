"""ONNX's node tests and PyTorch's OpInfo samples, from the installed packages, on our own kernels."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import tapwise as tw
import tapwise.torch
from tests.accuracy import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def own_kernels():
    with tw.options(exclude={"vendor", "naive"}):
        yield


def sliding(pads=None, strides=1, dilations=1, group=1, **_):
    padding = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) if pads else 0
    return {"padding": padding, "stride": strides, "dilation": dilations, "groups": group}


def halves(totals, auto_pad):
    """Each axis's padding, with the odd unit where ONNX puts it."""
    pairs = [(total // 2, total - total // 2) for total in totals]
    return pairs if auto_pad == b"SAME_UPPER" else [pair[::-1] for pair in pairs]


def conv(x, w, bias=None, auto_pad=None, **attributes):
    settings = sliding(**attributes)
    if auto_pad:
        sizes, strides = np.array(x.shape[2:]), settings["stride"]
        settings["padding"] = halves((-(-sizes // strides) - 1) * strides + w.shape[2:] - sizes, auto_pad)
    return tw.conv(x, w, bias, **settings)


def conv_transpose(x, w, bias=None, auto_pad=None, output_shape=None, output_padding=0, **attributes):
    settings, sizes = sliding(**attributes), np.array(x.shape[2:])
    if auto_pad or output_shape:
        spare = (sizes - 1) * settings["stride"] + w.shape[2:] - (output_shape or sizes * settings["stride"])
        settings["padding"], output_padding = halves(spare.clip(0), auto_pad), (-spare).clip(0)
    return tw.conv_transpose(x, w, bias, output_padding=output_padding, **settings)


def activation(kind, **defaults):
    return lambda x, **given: tw.activation(x, tw.Activation(kind, *(defaults | given).values()))


NODES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformConv": lambda x, w, offset, bias=None, mask=None, **attributes: tw.deform_conv(
        x, offset, w, bias, mask=mask, **sliding(**attributes)
    ),
    "LRN": lambda x, size, bias=1.0, **others: tw.lrn(x, ((size - 1) // 2, size // 2), k=bias, **others),
    "Transpose": lambda x, perm=None: tw.permute(x, perm or range(x.ndim)[::-1]),
    "Abs": activation("abs"),
    "Elu": activation("elu", alpha=1.0),
    "Gelu": activation("gelu"),
    "HardSwish": activation("hardswish"),
    "LeakyRelu": activation("leaky_relu", alpha=0.01),
    "Relu": activation("relu"),
    "Sigmoid": activation("sigmoid"),
    "Softplus": activation("softplus"),
    "Swish": activation("silu", alpha=1.0),
    "Tanh": activation("tanh"),
    **{name: functools.partial(tw.binary, op=name.lower()) for name in ("Add", "Mul", "Min", "Max")},
}


def is_ours(node, inputs, attributes):
    """tapwise has no integer arithmetic, tanh form of GELU, or minimum of other than two arrays."""
    is_float = all(array.dtype.kind == "f" for array in inputs)
    return is_float and "approximate" not in attributes and (node.op_type not in ("Min", "Max") or len(inputs) == 2)


def test_onnx_s_node_tests():
    tested = set()
    for case in load_model_tests(kind="node"):
        node, *others = case.model.graph.node
        if others or node.op_type not in NODES or "_expanded" in case.name:
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        for inputs, (expected,) in case.data_sets:
            if is_ours(node, inputs, attributes):
                actual = NODES[node.op_type](*inputs, **attributes)
                np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=case.name, strict=True)
                tested.add(node.op_type)
    assert tested == NODES.keys()


def op_info(name):
    with mock.patch("torch.backends.disable_global_flags"):  # or no later test could set one
        from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


CONVOLUTIONS = [f"conv{rank}d" for rank in (1, 2, 3)]


@pytest.mark.parametrize(
    "name", [*CONVOLUTIONS, *(f"conv_transpose{rank}d" for rank in (1, 2, 3)), "local_response_norm"]
)
def test_pytorch_s_samples_and_their_gradients(device, name):
    info = op_info(name)
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for sample in samples:
        arguments = sample.input, *sample.args
        leaves = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        ours, theirs = (function(*arguments, **sample.kwargs) for function in (getattr(tapwise.torch, name), info.op))
        dy = torch.randn_like(theirs)
        pairs = zip(*((y, *torch.autograd.grad(y, leaves, dy)) for y in (ours, theirs)), strict=True)
        for actual, expected in pairs:
            assert_close(actual.detach(), expected.detach(), "float64", sample.summary())


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_pytorch_s_wrong_inputs(name):
    errors = list(op_info(name).error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(tw.ArgumentError):
            getattr(tapwise.torch, name)(sample.input, *sample.args, **sample.kwargs)

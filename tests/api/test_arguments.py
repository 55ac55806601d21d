"""Bad input gets an `ArgumentError` that names the cause, with nothing written, whatever was called before."""

import warnings

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch._subclasses import FakeTensorMode

import tapwise as tw
import tapwise.torch
from tapwise.ops import operator
from tests.api.common import IMAGE, layer, randn


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


X = ones(*IMAGE)
VALID = {
    tw.deform_conv: {
        "x": X,
        "offset": ones(2, 18, 6, 7),
        "w": ones(8, 16, 3, 3),
        "bias": ones(8),
        "mask": ones(2, 9, 6, 7),
        "stride": (1, 1),
        "padding": 1,
        "out": ones(2, 8, 6, 7),
    },
    tw.lrn: {"x": X, "size": (2, 2), "k": 1, "out": ones(*IMAGE)},
    tw.lrn_backward: {"dy": X, "x": X, "size": 5, "out": ones(*IMAGE)},
    tw.activation: {"x": X, "kind": "relu", "out": ones(*IMAGE), "blend": (1, 0)},
    tw.activation_backward: {"dy": X, "x": X, "kind": "relu", "out": ones(*IMAGE)},
    tw.binary: {"a": X, "b": X, "op": "add", "scales": (1, 1), "out": ones(*IMAGE)},
    tw.permute: {"x": X, "axes": (0, 1, 2, 3), "out": ones(*IMAGE)},
    tw.relayout: {"src": ones(2, 2), "dst": ones(2, 2)},
}
WRONG = [
    (tw.deform_conv, {"stride": 0}, "stride is 0"),
    (tw.deform_conv, {"dilation": (1, 0)}, r"dilation is \(1, 0\)"),
    (tw.deform_conv, {"stride": 2**70}, "stride holds"),
    (tw.deform_conv, {"groups": 0}, "groups is 0"),
    (tw.deform_conv, {"groups": 3}, "groups is 3.*16 input and 8 output"),
    (tw.deform_conv, {"groups": 2}, "takes 32 channels"),
    (tw.deform_conv, {"padding": -1}, "padding is -1"),
    (tw.deform_conv, {"padding": "full"}, "padding is 'full'"),
    (tw.deform_conv, {"padding": (1, 1, 1)}, "padding is"),
    (tw.deform_conv, {"dilation": 4}, r"spans \(9, 9\).*\(8, 9\)"),
    (tw.deform_conv, {"offset": ones(2, 17, 6, 7)}, "multiple of 18"),
    (tw.deform_conv, {"offset": ones(2, 54, 6, 7)}, "3 offset groups"),
    (tw.deform_conv, {"offset": ones(2, 18, 7, 6)}, r"offset has shape.*\(2, 18, 6, 7\)"),
    (tw.deform_conv, {"offset": None}, "offset is None"),
    (tw.deform_conv, {"mask": ones(1, 9, 6, 7)}, "mask has shape"),
    (tw.deform_conv, {"bias": ones(7)}, "bias has shape"),
    (tw.deform_conv, {"w": ones(8, 16, 3, 3, dtype=np.float64)}, "w has dtype float64"),
    (tw.deform_conv, {"w": torch.ones(8, 16, 3, 3)}, "w is of type Tensor"),
    (tw.deform_conv, {"layout": "NWC"}, "layout.*'NWC'"),
    (tw.lrn, {"size": 0}, "size is 0"),
    (tw.lrn, {"size": 10**400}, "size holds"),
    (tw.lrn, {"size": (2, -1)}, r"size is \(2, -1\)"),
    (tw.lrn, {"size": (1, 2, 3)}, "pair"),
    (tw.lrn, {"alpha": float("nan")}, "alpha is nan"),
    (tw.lrn, {"beta": "0.75"}, "beta is '0.75'"),
    (tw.lrn, {"mode": "channels"}, "mode is 'channels'"),
    (tw.lrn, {"x": ones(4, 4)}, "1 to 3 spatial axes"),
    (tw.lrn, {"x": X.astype(np.int32)}, "x has dtype int32"),
    (tw.lrn, {"x": X.astype(">f4")}, "byte-swapped"),
    (tw.lrn, {"x": X.tolist()}, "x is of type list"),
    (tw.lrn, {"out": ones(2, 16, 7, 6)}, "out.*has shape"),
    (tw.lrn, {"out": ones(*IMAGE, dtype=np.float16)}, "out.*has dtype float16"),
    (tw.lrn_backward, {"dy": X[:1]}, "dy has shape"),
    (tw.activation, {"kind": "swish"}, "kind is 'swish'.*'silu'"),
    (tw.activation, {"kind": None}, "kind is None"),
    (tw.activation, {"blend": 2}, "blend is 2"),
    (tw.activation, {"out": None}, "out is None"),
    (tw.activation_backward, {"dy": X.astype(np.float64)}, "dy has dtype float64"),
    (tw.binary, {"op": "sub"}, "op is 'sub'"),
    (tw.binary, {"b": ones(6)}, "broadcasts"),
    (tw.binary, {"b": 2.0}, "b is of type float"),
    (tw.permute, {"axes": (0, 1, 2)}, "axes is"),
    (tw.permute, {"axes": (0, 1, 2, -2)}, "axes is"),
    (tw.permute, {"axes": (0, 1, 2, 4)}, "axes is"),
    (tw.permute, {"axes": (0, 1, 3, 2)}, "out has shape"),
    (tw.relayout, {"src": ones(5)}, "4 elements.*expected 5"),
    (tw.relayout, {"src": torch.ones(5)}, "4 elements.*expected 5"),
    (tw.relayout, {"dst": None}, "dst is of type NoneType"),
    (tw.relayout, {"dst": as_strided(ones(4)[1:], (2, 2), (4, -4))}, "overlaps itself"),
    (tw.relayout, {"dst": as_strided(ones(2), (2, 2), (0, 4))}, "overlaps itself"),
    (tw.relayout, {"dst": ones(2, 2, dtype=np.int32)}, "dst.*has dtype int32"),
    (tw.relayout, {"src": ones(2, 2, dtype=np.complex64)}, "src has dtype complex64"),
    (tw.relayout, {"src": ones(4, dtype=object), "dst": ones(4, dtype=object)}, "src's dtype is object"),
    (tw.relayout, {"src": ones(4, dtype="U5"), "dst": ones(4, dtype="U5")}, "1 to 16 bytes"),
    (tw.relayout, {"src": ones(4, dtype="M8[s]"), "dst": ones(4, dtype="M8[ns]")}, r"dst has dtype datetime64\[ns\]"),
    (tw.relayout, {"src": ones(4, dtype="u1,f4")["f1"]}, "whole elements"),
    (tw.relayout, {"src": torch.ones(2, 2, requires_grad=True)}, "requires a gradient"),
    (tw.relayout, {"src": torch.ones(2, 2), "dst": read_only(ones(2, 2))}, "dst is read-only"),
    # These differ from the valid call in nothing that equality, shapes, strides or types would show.
    (tw.deform_conv, {"stride": (1.0, 1)}, "stride is"),
    (tw.deform_conv, {"stride": (True, True)}, "stride is"),
    (tw.deform_conv, {"padding": 1.0}, "padding is 1.0"),
    (tw.deform_conv, {"padding": np.float64(1)}, "padding is 1.0"),
    (tw.lrn, {"size": (2, 2.0)}, "size is"),
    (tw.lrn, {"k": True}, "k is True"),
    (tw.lrn, {"k": 1 + 0j}, "k is"),
    (tw.activation, {"blend": (True, False)}, "blend"),
    (tw.activation, {"kind": b"relu"}, "kind is"),
    (tw.activation, {"out": read_only(ones(*IMAGE))}, "out is read-only"),
    (tw.binary, {"scales": (1, True)}, "scales"),
    (tw.binary, {"b": tw.Spec(IMAGE, X.dtype, X.strides)}, "b is of type Spec"),
    (tw.permute, {"axes": (False, True, 2, 3)}, "axes is"),
    (tw.relayout, {"dst": read_only(ones(2, 2))}, "dst is read-only"),
]


@pytest.mark.parametrize(("function", "change", "message"), WRONG, ids=[f"{f.__name__}: {m}" for f, _, m in WRONG])
def test_a_wrong_call_after_a_right_one(function, change, message):
    function(**VALID[function])
    arguments = VALID[function] | change
    destination = arguments.get("out", arguments.get("dst"))
    if destination is not None and destination.flags.writeable:
        destination[...] = 7
    before = np.copy(destination)
    with pytest.raises(tw.ArgumentError, match=message):
        function(**arguments)
    np.testing.assert_array_equal(destination, before)


def _fake(x):
    return FakeTensorMode().from_tensor(x)


def _nested(x):
    return torch.nested.as_nested_tensor(list(x))


@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        (torch._neg_view, "negated"),
        (torch.Tensor.to_sparse, "sparse"),
        (torch.Tensor.to_mkldnn, "mkldnn"),
        (_nested, "nested"),
        (_fake, "not in memory"),
        (lambda x: torch._efficientzerotensor(x.shape), "not in memory"),
        (lambda x: x.to("meta"), "device is 'meta'"),
        (torch.Tensor.numpy, "of type ndarray"),
    ],
)
def test_tensors_that_are_not_plain_memory(disguise, message):
    x = randn(*IMAGE)
    tw.binary(x, x, "add")
    with warnings.catch_warnings(action="ignore"), pytest.raises(tw.ArgumentError, match=f"^b.*{message}"):
        tw.binary(x, disguise(x), "add")


def test_a_lazy_conjugate_is_not_copied_as_it_is_stored():
    z = torch.ones(3, 3, dtype=torch.complex64)
    tw.permute(z, (1, 0))
    with pytest.raises(tw.ArgumentError, match="conjugated"):
        tw.permute(z.conj(), (1, 0))


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        out = tw.activation(randn(*IMAGE), "relu", out=torch.empty(IMAGE))
    with pytest.raises(tw.ArgumentError, match="inference mode"):
        tw.activation(randn(*IMAGE), "relu", out=out)


def test_two_devices_are_both_named():
    x, offset, w = (tw.Spec(tensor.shape, "float32", device="cuda") for tensor in layer()[:3])
    with pytest.raises(tw.ArgumentError, match="offset is on cpu but x is on cuda:0"):
        tw.plan(tw.deform_conv, x, tw.Spec(offset.shape, "float32"), w, padding=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.Activation("relu", 1), r"coefficients of relu are \(1\); expected \(\)"),
        (lambda: tw.Activation("elu", 1, alpha=2), "coefficients of elu"),
        (lambda: tw.Activation("elu", slope=2), r"slope=2\); expected \(alpha\)"),
        (lambda: tw.Activation("elu", float("inf")), "elu's alpha is inf"),
        (lambda: tw.Activation("softplus", 0), "positive"),
        (lambda: tw.Spec((2, -1), "float32"), "shape is"),
        (lambda: tw.Spec((2,), "float31"), "dtype is 'float31'"),
        (lambda: tw.Spec((2,), None), "dtype is None"),
        (lambda: tw.Spec((2,), torch.qint8), "dtype is qint8"),
        (lambda: tw.Spec((2,), "float32", (1, 1)), "strides is"),
        (lambda: tw.Spec((2,), "float32", device="tpu"), "device is 'tpu'"),
        (lambda: tapwise.torch.DeformConv2d(4, 6, 3, groups=4), "groups is 4"),
        (lambda: tapwise.torch.deform_conv2d(randn(16, 6, 7), *layer()[1:]), "input has shape"),
        (lambda: tapwise.torch.deform_conv2d(randn(2, 24, 6, 7), *layer()[1:]), "24 channels"),
        (lambda: tapwise.torch.local_response_norm(randn(2, 16), 5), "spatial axes"),
    ],
)
def test_other_wrong_arguments(call, message):
    with pytest.raises(tw.ArgumentError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, tw.Error)


def test_numpys_numbers_and_lists_are_taken_like_pythons():
    x = randn(*IMAGE).numpy()
    expected = tw.lrn(x, 5, alpha=0.5)
    for size, alpha in (np.int64(5), np.float32(0.5)), ([2, np.uint8(2)], np.float64(0.5)), (np.array([2, 2]), 0.5):
        np.testing.assert_array_equal(tw.lrn(x, size, alpha=alpha, mode=np.str_("across")), expected)


def test_the_memo_is_bounded(monkeypatch):
    monkeypatch.setattr(operator, "MEMO_SIZE", 4)
    for size in range(1, 12):
        assert tw.activation(-ones(size), "relu").tolist() == [0] * size
        assert len(operator.OPERATORS[tw.activation]._calls) <= 4 or size == 1

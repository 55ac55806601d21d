"""`out=` and `blend=`."""

import numpy as np
import pytest
import torch

import tapwise as tw
from tests.accuracy import assert_close
from tests.api.common import FORWARD_CALLS, IMAGE, layer, randn

CALLS = FORWARD_CALLS | {
    "lrn_backward": lambda x, **more: tw.lrn_backward(x, x, 5, alpha=0.9, **more),
    "activation_backward": lambda x, **more: tw.activation_backward(x, x, "silu", **more),
}


@pytest.fixture(params=CALLS)
def function(request):
    return CALLS[request.param]


def test_out_is_written_and_returned_and_not_read(function, device):
    x = randn(*IMAGE, device=device)
    expected = function(x)
    out = torch.full_like(expected, torch.nan)
    assert function(x, out=out) is out
    assert_close(out, expected, "float32")
    assert_close(function(x, out=out.fill_(torch.nan), blend=(3, 0)), 3 * expected, "float32")
    assert_close(function(x, out=out, blend=[-1, 0.5]), expected / 2, "float32")


def test_out_may_have_gaps(function):
    x = randn(*IMAGE)
    expected = function(x)
    both = torch.zeros(*expected.shape, 2)
    function(x, out=both[..., 1])
    assert_close(both[..., 1], expected, "float32")
    assert not both[..., 0].any()


@pytest.mark.parametrize("shift", [0, 4, 700])
def test_out_may_overlap_an_input(function, device, shift):
    memory = randn(3000, device=device)
    x = memory[: np.prod(IMAGE)].view(IMAGE)
    expected = function(x)
    out = memory[shift : shift + expected.numel()].view(expected.shape)
    assert_close(function(x, out=out), expected, "float32")


def test_out_may_hold_an_input_that_is_broadcast():
    a = randn(40, 40).numpy()
    expected = a + a[0]
    np.testing.assert_array_equal(tw.binary(a, a[0], "add", out=a), expected)


def test_several_results():
    x, offset, w, _, mask = layer()
    dy = randn(2, 8, 6, 7)

    def backward(**keywords):
        return tw.deform_conv_backward_data(dy, x, offset, w, mask=mask, padding=1, **keywords)

    expected, doffset = backward(), torch.empty_like(offset)
    results = backward(out=(None, doffset, None))
    assert results[1] is doffset
    for actual, wanted in zip(backward(out=results, blend=(1, 1)), expected, strict=True):
        assert_close(actual, 2 * wanted, "float32")

    for keywords, message in [
        ({"out": doffset}, "tuple of 3"),
        ({"out": (None, doffset, None), "blend": (1, 1)}, "None for dx"),
        ({"out": (None, doffset, doffset[:, :9])}, "dmask shares memory with doffset"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            backward(**keywords)


def test_out_is_refused_where_a_gradient_is_required(function):
    x = randn(*IMAGE)
    out = function(x, out=function(x)).zero_()
    for arrays in (x.clone().requires_grad_(), out), (x, out.clone().requires_grad_()):
        with pytest.raises(tw.ArgumentError, match="requires a gradient"):
            function(arrays[0], out=arrays[1])
        assert not arrays[1].any()
        with torch.no_grad():
            function(arrays[0], out=arrays[1].clone())

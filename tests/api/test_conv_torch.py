"""`tapwise.torch.conv1d` to `conv_transpose3d`, against the functions that they replace."""

import inspect
import itertools

import pytest
import torch
from torch.nn import functional

import tapwise as tw
import tapwise.torch
from tests.accuracy import assert_close
from tests.api.common import assert_same_step, randn, step
from tests.api.test_conv import last, without_tf32  # noqa: F401  (a fixture)

NAMES = [f"{family}{rank}d" for family in ("conv", "conv_transpose") for rank in (1, 2, 3)]


def pair(name, *args, **kwargs):
    """Our function and PyTorch's, with the arguments after the bias."""
    return [
        lambda x, w, bias=None, module=module: getattr(module, name)(x, w, bias, *args, **kwargs)
        for module in (tapwise.torch, functional)
    ]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_values_and_gradients_with_positional_arguments(device, name, batch):
    rank = int(name[-2])
    settings = ([2] * rank, 1, 1, 2, (3,)) if "transpose" in name else ([2] * rank, 1, (3,), 2)
    shapes = (*batch, 4, *[5] * rank), (4, 2, *[2] * rank), (4,)
    assert_same_step(*pair(name, *settings), *(randn(*shape, device=device) for shape in shapes))
    assert getattr(tapwise.torch, name).__name__ == name
    assert list(inspect.signature(getattr(tapwise.torch, name)).parameters)[:3] == ["input", "weight", "bias"]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_paddings(device, padding):
    x, w = randn(2, 4, 6, 7, device=device), randn(3, 4, 2, 4, device=device)
    assert_same_step(*pair("conv2d", padding=padding, dilation=(3, 1)), x, w)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_result_has_pytorch_s_strides(device, name, dtype):
    rank, orders = int(name[-2]), (torch.clone, last)
    layers = itertools.product((1, 2), (1, 4), (1, 3), (1, 2), orders, orders)
    for batch, groups, kernel, dilation, order_x, order_w in layers:
        x = order_x(torch.zeros(batch, 4, *[6] * rank, device=device, dtype=dtype))
        w = order_w(torch.zeros(4, 4 // groups, *[kernel] * rank, device=device, dtype=dtype))
        with tw.options(algorithm="vendor"):
            ours, theirs = (function(x, w) for function in pair(name, groups=groups, dilation=dilation))
        assert ours.stride() == theirs.stride(), (x.shape, x.stride(), w.shape, w.stride(), dilation)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("conv2d", {"padding": "same", "stride": 2}, r"stride is \(2, 2\)"),
        ("conv2d", {"padding": "causal"}, "padding is 'causal'"),
        ("conv2d", {"padding": (1, 1, 1)}, r"padding is \(1, 1, 1\)"),
        ("conv_transpose2d", {"padding": "same"}, "padding is 'same'"),
        ("conv1d", {}, "expected 3 axes, or 2 unbatched"),
        ("conv2d", {"input": [1.0]}, "input is of type list"),
    ],
)
def test_what_pytorch_refuses_is_refused(name, changes, message):
    with pytest.raises(tw.ArgumentError, match=message):
        getattr(tapwise.torch, name)(**{"input": randn(1, 4, 5, 5), "weight": randn(4, 4, 3, 3)} | changes)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_a_result_may_be_changed_in_place(device, batch):
    ours, theirs = pair("conv1d")
    x, w = randn(*batch, 4, 6, device=device), randn(3, 4, 2, device=device)
    assert_same_step(lambda x, w: ours(x, w).relu_(), lambda x, w: theirs(x, w).relu(), x, w)


def test_torch_compile(device):
    def model(x, w):
        x = tapwise.torch.conv2d(x.sin(), w, padding="same")
        x = tapwise.torch.conv_transpose2d(x[0], w)
        return tw.conv(x[None], w, activation=tw.Activation("silu")).cos()

    torch.compiler.reset()
    arrays = randn(2, 4, 6, 7, device=device), randn(4, 4, 3, 3, device=device) / 6
    for actual, expected in zip(
        step(torch.compile(model, backend="eager", fullgraph=True), *arrays), step(model, *arrays), strict=True
    ):
        assert_close(actual, expected, "float32")

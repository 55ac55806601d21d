"""`tw.conv`, its backward passes and `tw.conv_transpose`, on our own kernels and on the vendor's."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import tapwise as tw
from tapwise.arrays.torch_private import onednn_supports
from tests.accuracy import assert_close
from tests.api.common import assert_same_step, randn, step

CHOICES = {"own": {"exclude": {"vendor", "naive"}}, "vendor": {"algorithm": "vendor"}}


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=CHOICES)
def choice(request):
    with tw.options(**CHOICES[request.param]):
        yield request.param


def moved(tensor):
    """The same values with the channel axis last."""
    return tensor.movedim(1, -1).contiguous()


def last(tensor):
    return moved(tensor).movedim(-1, 1)


def plain_conv(x, w, bias=None, *, padding, flip=False, **sliding):
    x = functional.pad(x, [amount for pair in reversed(padding) for amount in pair])
    w = w.flip(list(range(2, w.ndim))) if flip else w
    return getattr(functional, f"conv{w.ndim - 2}d")(x, w, bias, **sliding)


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_and_their_gradients(device, choice, seed):
    pick, rank = random.Random(seed).choice, 1 + seed % 3

    def per_axis(*choices):
        return tuple(pick(choices) for _ in range(rank))

    groups, inputs, outputs = pick([(1, 3, 5), (2, 2, 3), (4, 1, 1), (3, 1, 2)])
    shapes = (2, groups * inputs, *per_axis(5, 7)), (groups * outputs, inputs, *per_axis(1, 2, 3)), (groups * outputs,)
    x, w, bias = (randn(*shape, device=device) for shape in shapes)
    x, w = (pick([last, torch.clone])(tensor) for tensor in (x, w))
    settings = {"stride": per_axis(1, 2, 3), "dilation": per_axis(1, 2), "groups": groups, "flip": pick([False, True])}
    settings["padding"] = per_axis((0, 0), (1, 1), (2, 0), (1, 4))
    assert_same_step(partial(tw.conv, **settings), partial(plain_conv, **settings), x, w, bias)

    y, dx, dw = step(partial(tw.conv, **settings), x, w)
    assert y.stride(1) == 1 or x.stride(1) != 1
    assert dx.stride() == x.stride() and dw.is_contiguous() == w.is_contiguous()
    assert y._base is None


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_layout_moves_the_channels_of_every_array_but_the_weights(device, choice, rank):
    settings = {"stride": 2, "padding": "same"}
    nhwc = settings | {"layout": ("NWC", "NHWC", "NDHWC")[rank - 1]}
    x, w = randn(2, 4, *[4] * rank, device=device), randn(3, 4, *[3] * rank, device=device)
    dy, bias = randn(2, 3, *[2] * rank, device=device), randn(3, device=device)
    fused = partial(tw.conv, w=w, bias=bias, activation="relu")
    for actual, expected in [
        (fused(moved(x), residual=moved(dy), **nhwc), fused(x, residual=dy, **settings)),
        (
            tw.conv_backward_data(moved(dy), w, moved(x).shape, **nhwc),
            tw.conv_backward_data(dy, w, x.shape, **settings),
        ),
        (tw.conv_transpose(moved(dy), w, **nhwc), tw.conv_transpose(dy, w, **settings)),
    ]:
        assert actual.is_contiguous() and actual._base is None
        assert_close(actual, moved(expected), "float32")
    dw = tw.conv_backward_filter(moved(dy), moved(x), w.shape, **nhwc)
    assert_close(dw, tw.conv_backward_filter(dy, x, w.shape, **settings), "float32")
    assert_same_step(
        lambda x, w, bias: tw.conv(moved(x), w, bias, **nhwc).movedim(-1, 1), partial(tw.conv, **settings), x, w, bias
    )


def test_numpy_arrays_give_what_tensors_give():
    x, w, dy = randn(2, 4, 6, 7), randn(3, 4, 2, 3), randn(2, 3, 5, 5)
    for function, arrays, others in [
        (tw.conv, (x, w), ()),
        (tw.conv_transpose, (dy, w), ()),
        (tw.conv_backward_data, (dy, w), (x.shape,)),
        (tw.conv_backward_filter, (dy, x), (w.shape,)),
    ]:
        actual = function(*(tensor.numpy() for tensor in arrays), *others)
        assert type(actual) is np.ndarray and actual.dtype == np.float32
        assert_close(actual, function(*arrays, *others), "float32")


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("valid", [21, 43]), ("same", [21, 43, 5]), ("causal", [10, 32, 54]), ([(3, 0)], [0, 10, 32, 54])],
)
def test_named_paddings(padding, expected):
    x, w = np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5), np.float32([[[1, 10]]])
    assert tw.conv(x, w, stride=2, padding=padding).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "extra"), [(2, 1, 1, 1), (3, 2, 0, 2), (1, 3, 0, 2), (2, 4, 1, 3), (1, 1, 3, 0)]
)
def test_transposed_convolution(device, choice, stride, dilation, padding, extra):
    settings = {"stride": stride, "dilation": dilation, "padding": padding, "output_padding": extra, "groups": 2}
    arrays = [randn(*shape, device=device) for shape in ((2, 4, 6, 7), (4, 3, 2, 3), (6,))]
    assert_same_step(partial(tw.conv_transpose, **settings), partial(functional.conv_transpose2d, **settings), *arrays)


@pytest.mark.parametrize("kernel", [1, 3, 4])
def test_transposed_same_is_the_adjoint_of_same(kernel):
    x, w = randn(1, 2, 5), randn(2, 3, kernel)
    expected = tw.conv_backward_data(x, w, (1, 3, 10), stride=2, padding="same")
    assert_close(tw.conv_transpose(x, w, stride=2, padding="same"), expected, "float32")


def test_transposed_float16_on_the_cpu_is_finite_and_right():
    x, w = randn(1, 40, 6, 6, dtype=torch.float16), randn(40, 4, 4, 4, dtype=torch.float16)
    assert_close(
        tw.conv_transpose(x, w, stride=2), functional.conv_transpose2d(x.double(), w.double(), stride=2), x.dtype
    )


@pytest.mark.parametrize(
    ("activation", "formula"),
    [("relu", torch.relu), (tw.Activation("clipped_relu", 2.1), lambda z: z.clamp(0, 2.1)), ("silu", functional.silu)],
    ids=["relu", "clipped_relu", "silu"],
)
def test_the_epilogue_and_its_gradients(device, choice, activation, formula):
    arrays = [randn(*shape, device=device) for shape in ((2, 4, 6, 7), (3, 4, 3, 3), (3,), (2, 3, 4, 5))]
    assert_same_step(
        lambda x, w, bias, residual: tw.conv(x, w, bias, residual=residual, activation=activation),
        lambda x, w, bias, residual: formula(functional.conv2d(x, w, bias) + residual),
        *arrays,
    )


def test_relu_saves_only_the_factors_and_the_result():
    x, w, residual = (randn(*shape).requires_grad_() for shape in ((1, 2, 5), (3, 2, 2), (1, 3, 4)))
    y = tw.conv(x, w, residual=residual, activation="relu")
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [x.data_ptr(), w.data_ptr(), y.data_ptr()]


def test_each_gradient_alone(choice):
    arrays = [randn(*shape) for shape in ((2, 4, 6), (3, 4, 3), (3,), (2, 3, 4))]

    def fused(x, w, bias, residual):
        return tw.conv(x, w, bias, residual=residual, activation="relu")

    for index, expected in enumerate(step(fused, *arrays)[1:]):
        _, actual = step(lambda leaf, i=index: fused(*arrays[:i], leaf, *arrays[i + 1 :]), arrays[index])
        assert_close(actual, expected, "float32")


def assert_differentiable(function, *shapes):
    """To the third order. The rules are the same for every algorithm, and the reference compiles nothing."""
    inputs = [(randn(*shape, dtype=torch.float64) / 2).requires_grad_() for shape in shapes]

    def gradients(*inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)

    with tw.options(algorithm="reference"):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(gradients, inputs, fast_mode=True)


X, W, Y = (2, 4, 5, 4), (6, 2, 2, 3), (2, 6, 3, 3)
SLIDING = {"stride": (2, 1), "padding": ((1, 0), (1, 2)), "dilation": (1, 2), "groups": 2, "flip": True}


@pytest.mark.parametrize(
    "kind",
    [
        *(None, "identity", "relu", "leaky_relu", "elu", "sigmoid", "abs", "gelu", "hardswish"),
        *(("clipped_relu", 0.5), ("leaky_relu", -0.5), ("tanh", 0.7, 1.3), ("softplus", 2, 1), ("silu", 1.7)),
        ("power", 0.3, 0.5, 3),
    ],
    ids=str,
)
def test_the_forward_pass_is_differentiable_to_any_order(kind):
    activation = kind and tw.Activation.of(kind)
    assert_differentiable(
        lambda x, w, bias, residual: tw.conv(x, w, bias, residual=residual, activation=activation, **SLIDING),
        *(X, W, W[:1], Y),
    )


def test_the_other_passes_are_differentiable_to_any_order():
    assert_differentiable(partial(tw.conv_backward_data, x_shape=X, **SLIDING), Y, W)
    assert_differentiable(partial(tw.conv_backward_filter, w_shape=W, **SLIDING), Y, X)
    transposed = partial(tw.conv_transpose, dilation=3, output_padding=(2, 0), groups=2, layout="NHWC")
    assert_differentiable(transposed, (2, 3, 2, 6), W, (4,))


def test_out_and_blend(device, choice):
    x, w, dy = (randn(*shape, device=device) for shape in (X, W, Y))
    for call in (
        partial(tw.conv, x, w, activation="relu", **SLIDING),
        partial(tw.conv_transpose, dy, w, groups=2),
        partial(tw.conv_backward_data, dy, w, X, **SLIDING),
        partial(tw.conv_backward_filter, dy, x, W, **SLIDING),
    ):
        expected = call()
        out = last(torch.full_like(expected, torch.nan))
        assert call(out=out) is out
        assert_close(out, expected, "float32")
        assert_close(call(out=out, blend=(0.5, 2)), 2.5 * expected, "float32")


def test_out_may_be_an_input(device, choice):
    x, w, residual = (randn(*shape, device=device, seed=i) for i, shape in enumerate([(2, 4, 9), (4, 4, 3), (2, 4, 9)]))
    expected = tw.conv(x, w, residual=residual, padding=1)
    for name in "x", "residual":
        arrays = {"x": x.clone(), "residual": residual.clone()}
        assert_close(tw.conv(w=w, **arrays, padding=1, out=arrays[name]), expected, "float32")


def test_an_empty_batch(device, choice):
    y, dx, dw, dbias = step(tw.conv, *(randn(*shape, device=device) for shape in ((0, 4, 5, 5), (3, 4, 3, 3), (3,))))
    assert y.shape == (0, 3, 3, 3) and dx.shape == (0, 4, 5, 5) and not dw.any() and not dbias.any()


def test_autocast_casts_as_for_pytorch(device, choice):
    if (device, choice) == ("cpu", "vendor") and not onednn_supports("bfloat16"):
        pytest.skip("oneDNN lacks bfloat16 here")
    arrays = [randn(*shape, device=device) for shape in ((2, 4, 6, 7), (3, 4, 3, 3), (3,))]
    autocast = torch.autocast(device, torch.bfloat16)
    for actual, expected in zip(
        step(autocast(tw.conv), *arrays), step(autocast(functional.conv2d), *arrays), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, "bfloat16")

    y = tw.conv(arrays[0].requires_grad_(), arrays[1])
    (expected,) = torch.autograd.grad(y, arrays[0], y, retain_graph=True)
    with autocast:  # a backward pass keeps the type of its forward pass
        assert torch.equal(torch.autograd.grad(y, arrays[0], y)[0], expected)


def test_a_plan_gives_the_function_s_result_and_no_graph(device, choice):
    x, w = randn(*X, device=device).requires_grad_(), randn(*W, device=device)
    plan = tw.plan(tw.conv, x, w, activation="relu", **SLIDING)
    assert (plan.algorithm == "vendor") == (choice == "vendor")
    y = plan(x, w, workspace=torch.empty(plan.workspace_bytes + 1, dtype=torch.uint8, device=device))
    assert not y.requires_grad and torch.equal(y, tw.conv(x, w, activation="relu", **SLIDING))
    assert tw.plan(tw.conv_transpose, y, w, groups=2)(y, w).shape == (2, 4, 4, 5)


def test_huge_and_awkward_layers_have_a_kernel_of_ours():
    for x, w, groups in [
        ((1, 2, 32800, 32800), (2, 1, 3, 3), 2),
        ((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), 1),
        ((8, 384, 3, 34, 34), (384, 384, 3, 3, 3), 1),
    ]:
        plan = tw.plan(tw.conv, tw.Spec(x, "bfloat16"), tw.Spec(w, "bfloat16"), groups=groups)
        assert not plan.attributes & {"vendor", "naive"} and plan.workspace_bytes < 2**28


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


BAD_SLIDING = [
    ({"stride": 0}, "stride is 0"),
    ({"dilation": (1, 0)}, r"dilation is \(1, 0\)"),
    ({"groups": 0}, "groups is 0"),
    ({"groups": 3}, "groups is 3"),
    ({"padding": -1}, "padding is -1"),
    ({"padding": ((0, -1), (0, 0))}, "padding is"),
    ({"padding": "full"}, "padding is 'full'"),
    ({"layout": "NWC"}, "layout"),
    ({"w": zeros(4, 4, 3)}, "w has shape"),
    ({"w": zeros(3, 3, 3, 3)}, r"w has shape \(3, 3, 3, 3\)"),
    ({"w": zeros(4, 4, 3, 3, dtype=np.float64)}, "w has dtype float64"),
    ({"x": zeros(1, 4, 5, 5, dtype=np.int32)}, "x has dtype int32"),
    ({"x": zeros(4, 5)}, r"x has shape \(4, 5\)"),
    ({"bias": zeros(5)}, "bias has shape"),
]


@pytest.mark.parametrize(
    ("function", "case"),
    [
        *itertools.product([tw.conv, tw.conv_transpose], BAD_SLIDING),
        (tw.conv, ({"dilation": 3}, r"spans \(7, 7\); expected it to fit the input \(5, 5\)")),
        (tw.conv, ({"residual": zeros(1, 4, 5, 5)}, "residual has shape")),
        (tw.conv, ({"activation": "swish"}, "'swish'")),
        (tw.conv, ({"flip": 1}, "flip is 1")),
        (tw.conv_transpose, ({"output_padding": 2, "stride": 2}, r"output_padding is \(2, 2\)")),
        (tw.conv_transpose, ({"output_padding": 1, "stride": 2, "padding": "same"}, "expected 0")),
        (tw.conv_transpose, ({"padding": 4}, r"result of size \(-1, -1\)")),
    ],
)
def test_bad_arguments(function, case):
    changes, message = case
    with pytest.raises(tw.ArgumentError, match=message):
        function(**{"x": zeros(1, 4, 5, 5), "w": zeros(4, 4, 3, 3)} | changes)


def test_backward_passes_check_their_shapes():
    with pytest.raises(tw.ArgumentError, match=r"dy has shape \(1, 4, 3\); expected \(1, 4, 4\)"):
        tw.conv_backward_data(zeros(1, 4, 3), zeros(4, 2, 3), (1, 2, 6))
    with pytest.raises(tw.ArgumentError, match="w_shape is 3"):
        tw.conv_backward_filter(zeros(1, 4, 3), zeros(1, 2, 5), 3)

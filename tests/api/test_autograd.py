"""The functions within the rest of PyTorch."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tapwise as tw
import tapwise.torch
from tests.accuracy import assert_close
from tests.api.common import FORWARD_CALLS, IMAGE, deform, layer, needs_torchscript, randn, step


@pytest.fixture(params=FORWARD_CALLS)
def function(request):
    return FORWARD_CALLS[request.param]


@pytest.fixture
def x(device):
    return randn(*IMAGE, device=device).requires_grad_()


def test_gradcheck(function):
    assert torch.autograd.gradcheck(function, randn(*IMAGE, dtype=torch.float64).requires_grad_(), fast_mode=True)


def test_gradcheck_of_every_deformable_input():
    inputs = [tensor.requires_grad_() for tensor in layer(dtype=torch.float64)]
    assert torch.autograd.gradcheck(deform, inputs, fast_mode=True, eps=1e-7)


@pytest.mark.parametrize("name", ["activation", "binary", "permute", "lrn"])
def test_second_derivatives_where_they_exist(name):
    x = randn(*IMAGE, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(FORWARD_CALLS[name], x, fast_mode=True)


def test_the_second_derivative_of_deformable_convolution_raises():
    x = randn(*IMAGE).requires_grad_()
    (dx,) = torch.autograd.grad(FORWARD_CALLS["deform_conv"](x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="derivative of deform_conv_backward"):
        (dx.sum() + x.sum()).backward()


def test_forward_mode_raises(function):
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(randn(*IMAGE), randn(*IMAGE))
        with pytest.raises(NotImplementedError, match="jvp"):
            function(dual)


def test_torch_func_raises(function):
    x = randn(*IMAGE)
    function(x)
    batched = torch.func.vmap(function, randomness="same")
    for transformed in torch.func.grad(lambda x: function(x).sum()), lambda x: batched(x[None]):
        with pytest.raises(tw.ArgumentError, match=r"torch\.func"):
            transformed(x)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_torchscript_trace_raises_as_it_could_not_record_the_call():
    x = randn(*IMAGE)
    tw.lrn(x, 5)
    with pytest.raises(tw.ArgumentError):
        torch.jit.trace(lambda x: tw.lrn(x, 5), x)


def test_a_result_may_be_changed_in_place(function, x):
    for actual, expected in zip(
        step(lambda x: function(x).relu_(), x), step(lambda x: function(x).relu(), x), strict=True
    ):
        assert_close(actual, expected, "float32")


def test_a_changed_input_is_noticed():
    hidden = randn(*IMAGE).requires_grad_().clone()
    y = tw.lrn(hidden, 5)
    with torch.no_grad():
        tw.activation(hidden, "relu", out=hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(function, x, reentrant):
    (expected,) = torch.autograd.grad(function(x).square().sum(), x)
    checkpoint(function, x, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, expected, "float32")


@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda y: y.sgn().sum(), lambda y: (torch.complex(y.detach(), y).conj() * 1j).abs().sum()],
    ids=["broadcast", "unallocated zeros", "lazy negation"],
)
def test_gradients_that_arrive_in_disguise(loss):
    x = randn(*IMAGE).requires_grad_()
    actual, expected = (torch.autograd.grad(loss(y), x)[0] for y in (tw.activation(x, "tanh"), x.tanh()))
    assert_close(actual, expected, "float32")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_when_gradients_are_off(function, x, mode):
    with mode():
        y = function(x)
    assert not y.requires_grad and y.is_inference() == (mode is torch.inference_mode)


def test_a_result_is_an_ordinary_tensor(function, x):
    y = function(x.detach())
    assert y._base is None and y.resize_(2 * y.numel()).device == x.device


def test_no_tensor_outlives_its_graph(function):
    x = randn(*IMAGE).requires_grad_()
    gc.disable()
    try:
        y = function(x)
        references = weakref.ref(x), weakref.ref(y)
        del x, y
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_torch_compile_breaks_its_graph_around_plans_and_writes(device):
    _, offset, w, bias, mask = layer(device)
    plan = tw.plan(tw.activation, randn(*IMAGE, device=device), "silu")

    def model(x):
        x = tw.binary(tw.activation(x.sin(), tw.Activation("silu")), plan(x.detach()), "mul")
        x = x + tw.relayout(x.detach(), torch.empty_like(x))
        x = tapwise.torch.local_response_norm(x, 5, alpha=0.9)
        return tw.permute(tapwise.torch.deform_conv2d(x, offset, w, bias, padding=1, mask=mask), (0, 2, 3, 1)).cos()

    traced = []

    def backend(graph, inputs):
        traced.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    for seed in range(2):
        x = randn(*IMAGE, device=device, seed=seed)
        for actual, expected in zip(step(compiled, x), step(model, x), strict=True):
            assert_close(actual, expected, "float32")
    assert traced == ["sin", "detach", "detach", "cos"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORWARD_CALLS)
def test_a_batch_of_gradients(name):
    x = randn(*IMAGE).requires_grad_()
    y = FORWARD_CALLS[name](x)
    batch = randn(3, *y.shape)

    def gradient(dy, **more):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **more)[0]

    expected = torch.stack([gradient(dy) for dy in batch])
    torch.testing.assert_close(gradient(batch, is_grads_batched=True), expected)
    torch.testing.assert_close(torch.func.vmap(gradient)(batch), expected)


def test_a_sparse_gradient():
    x, rows = randn(5, 3).requires_grad_(), torch.tensor([1, 3, 3])
    ours, theirs = (
        torch.autograd.grad(torch.nn.functional.embedding(rows, y, sparse=sparse).sum(), x)[0]
        for y, sparse in ((tw.activation(x, "tanh"), True), (x.tanh(), False))
    )
    torch.testing.assert_close(ours, theirs)

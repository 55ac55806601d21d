"""Streams, graphs and devices."""

import pytest
import torch

import tapwise as tw
from tests.accuracy import assert_close
from tests.api.common import IMAGE, deform, layer, randn

pytestmark = pytest.mark.gpu


def training_step(x, offset, w, bias, mask):
    """Every operator, forwards and backwards."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, offset, w, bias, mask)]
    hidden = tw.binary(tw.activation(tw.lrn(leaves[0], 5, alpha=0.9), "silu"), leaves[0], "mul")
    y = tw.permute(deform(hidden, *leaves[1:]), (0, 2, 3, 1))
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))


def assert_all_close(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, "float32")


def test_work_goes_to_the_current_stream():
    x, *others = layer("cuda")
    expected = training_step(x, *others)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # cycles: a kernel on any other stream would read the zeros
        results = training_step(late.copy_(x), *others)
    stream.synchronize()
    assert_all_close(results, expected)


def test_no_call_synchronises():
    inputs = layer("cuda")
    training_step(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        # The debug mode sees only PyTorch's own waits; the event sees any.
        torch.cuda._sleep(1_000_000_000)
        asleep = torch.cuda.current_stream().record_event()
        training_step(*inputs)
        assert not asleep.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_is_captured_in_a_cuda_graph():
    x, *others = layer("cuda")
    expected = training_step(x, *others)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = training_step(static, *others)
    static.copy_(x)
    for _ in range(2):
        graph.replay()
        assert_all_close(results, expected)


def test_an_offset_on_the_cpu():
    x, offset, w, _, _ = layer("cuda")
    deform(x, offset, w)
    with pytest.raises(tw.ArgumentError, match="offset is on cpu but x is on cuda:0"):
        deform(x, offset.cpu(), w)


def test_an_unaligned_tensor_after_an_aligned_one():
    memory = randn(1 + 16 * 84, device="cuda")
    aligned, unaligned = memory[:-1].view(IMAGE), memory[1:].view(IMAGE)
    for x in aligned, unaligned:
        assert torch.equal(tw.activation(x, "relu"), x.relu())
    with pytest.raises(tw.ArgumentError, match="aligned=False"):
        tw.plan(tw.activation, aligned, "relu")(unaligned)


def test_tf32_follows_the_switch_for_matrix_products_unless_it_is_set(monkeypatch):
    inputs = layer("cuda")
    exact = deform(*inputs)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    rounded = deform(*inputs)
    assert_close(rounded, exact, "tf32")
    assert not torch.equal(rounded, exact)
    with tw.options(tf32=False):
        assert torch.equal(deform(*inputs), exact)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    results = training_step(*layer("cuda:1"))
    assert {result.device.index for result in results} == {1} and torch.cuda.current_device() == 0
    assert_all_close(results, training_step(*layer("cuda:0")))

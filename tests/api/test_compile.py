"""The registered operators: `torch.compile`, `torch.export` and `opcheck`."""

import contextlib
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import tapwise as tw
from tests.api.common import FORWARD_CALLS, IMAGE, randn, step
from tests.api.ecosystem import (
    Network,
    assert_all_close,
    installed,
    on_the_reference,  # noqa: F401  (a fixture)
    own_kernels,
    training_step,
)

ROUTES = pytest.mark.parametrize("explicit", [False, True], ids=["installed", "explicit"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def routed(explicit):
    return contextlib.nullcontext() if explicit else installed()


def calls_in(graph):
    return [node for node in graph.nodes if getattr(node.target, "namespace", None) == "tapwise"]


@ROUTES
def test_one_whole_graph_serves_every_size(device, explicit):
    model = Network(explicit).to(device)
    images = [randn(*shape, device=device) for shape in [(3, 4, 9, 7), (5, 4, 6, 12)]]
    expected = [training_step(Network().to(device), x) for x in images]
    with routed(explicit) as counts:
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        for x, wanted, stance in zip(images, expected, ["default", "fail_on_recompile"], strict=True):
            with torch.compiler.set_stance(stance):
                assert_all_close(training_step(compiled, x), wanted)
    assert explicit or (counts["own"], counts["untouched"]) == (20, 0)


def test_the_other_functions_compile(device):
    def model(x, w):
        x = tw.conv(x, w, padding="same", stride=2, flip=True, activation="silu", layout="NHWC")
        x = tw.conv_backward_data(
            x, w, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], 4), stride=2, padding=1, layout="NHWC"
        )
        return tw.permute(tw.binary(tw.activation(x, tw.Activation("elu", 0.5)), x[:1], "mul"), (0, 3, 1, 2))

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    arrays = randn(2, 6, 7, 4, device=device), randn(5, 4, 3, 3, device=device) / 6
    assert_all_close(step(compiled, *arrays), step(model, *arrays))


@pytest.mark.gpu
@ROUTES
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_inductor_which_checks_strides(explicit, order):
    model, x = Network(explicit).to("cuda", memory_format=order), randn(3, 4, 9, 7).to("cuda", memory_format=order)
    expected = training_step(Network().cuda(), x)
    with own_kernels(), routed(explicit):
        assert_all_close(training_step(torch.compile(model, fullgraph=True, dynamic=True), x), expected)


@ROUTES
def test_an_exported_program_can_be_saved_resized_and_trained(explicit):
    x, saved = randn(5, 4, 6, 12), io.BytesIO()
    expected = training_step(Network(), x)
    with routed(explicit) as counts:
        sizes = {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
        torch.export.save(torch.export.export(Network(explicit), (randn(3, 4, 9, 7),), dynamic_shapes=[sizes]), saved)
        assert_all_close(training_step(torch.export.load(saved).module(), x), expected)
    assert explicit or counts["own"] == 10


@pytest.mark.parametrize("name", FORWARD_CALLS)
def test_opcheck(device, name):
    """Of each operator that a training step calls, with the arguments that it passes."""

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tapwise":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    calls = []
    with Recorder():
        step(FORWARD_CALLS[name], randn(*IMAGE, device=device).to(memory_format=torch.channels_last))
    assert len(calls) >= 2
    for index, (op, args) in enumerate(calls):
        args = [a.detach().requires_grad_(index == 0) if isinstance(a, torch.Tensor) else a for a in args]
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(op, args, test_utils=checks + ["test_aot_dispatch_dynamic"] * (index == 0))


def test_forward_mode_through_an_operator_raises():
    graph = make_fx(FORWARD_CALLS["activation"])(randn(3))
    assert len(calls_in(graph.graph)) == 1
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        graph(forward_ad.make_dual(randn(3), randn(3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.lrn(x, 0), "size is 0"),
        (lambda x: tw.lrn(x, 3, alpha=float("nan")), "alpha is nan"),
        (lambda x: tw.conv(x, None), "w is of type NoneType"),
    ],
)
def test_a_wrong_call_raises_while_it_is_traced(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        make_fx(call, tracing_mode="fake")(randn(*IMAGE))

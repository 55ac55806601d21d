"""`install()`, `uninstall()` and `report()`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from timm.layers import Conv2dSame, ScaledStdConv2dSame
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.functional import conv2d, local_response_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import deform_conv2d

import tapwise as tw
import tapwise.torch
from tapwise.torch import platform
from tapwise.torch.routing import tally
from tests.api.common import IMAGE, layer, needs_torchscript, randn, step
from tests.api.ecosystem import (
    Network,
    assert_all_close,
    installed,
    on_the_reference,  # noqa: F401  (a fixture)
    own_kernels,
    training_step,
)

X = randn(2, 4, 6, 7)
FORWARD = {"conv", "deform_conv", "lrn", "conv_backward_data"}


def operators(counts, route="own"):
    return {key[1] for key in counts if isinstance(key, tuple) and key[0] == route}


def test_every_pass_is_routed_and_uninstall_restores_the_originals(device):
    model, x = Network().to(device), X.to(device)
    expected = training_step(model, x)
    with installed() as counts:
        tapwise.torch.install()
        assert_all_close(training_step(model, x), expected)
    assert operators(counts) == FORWARD | {"conv_backward_filter", "deform_conv_backward", "lrn_backward"}
    assert (counts["own"], counts["vendor"], counts["untouched"]) == (10, 0, 0)

    before = tapwise.torch.report()
    tapwise.torch.uninstall()
    assert_all_close(training_step(model, x), expected)
    assert tapwise.torch.report() == before
    assert local_response_norm.__code__.co_filename == functional.__file__
    assert "tapwise" not in torch.compiler.config.cache_key_tag


def test_functions_imported_earlier_run_on_our_kernels(device):
    def model(x, offset, w, bias, mask):
        x = local_response_norm(x, 5, alpha=0.9)
        return conv2d(x, w, bias, padding=1) + deform_conv2d(x, offset, w, bias, padding=1, mask=mask)

    expected = step(model, *layer(device))
    with own_kernels(), installed() as counts:
        assert_all_close(step(model, *layer(device)), expected)
    assert counts["own"] >= 5 and not counts["untouched"]  # a GPU's backward thread may choose the vendor


@pytest.mark.parametrize("kind", [Conv2dSame, ScaledStdConv2dSame], ids=["tf_efficientnet", "NFNet"])
def test_timm_layers_that_call_the_function_themselves(kind):
    model = kind(4, 6, 3, stride=2)
    expected = training_step(model, X)
    with installed() as counts:
        assert_all_close(training_step(model, X), expected)
    assert counts["own"] == 3


def in_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(model, x).result()


WAYS = {
    "thread": in_a_thread,
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_call(device, way):
    model, x = Network().to(device), X.to(device)
    expected = model(x)
    with installed() as counts:
        assert_all_close([WAYS[way](model, x)], [expected])
    assert operators(counts) == FORWARD and counts["own"] == 4 and not counts["untouched"]


@pytest.mark.parametrize("mode", [torch.device("cpu"), FlopCounterMode(display=False)], ids=["function", "dispatch"])
def test_under_a_mode(mode):
    with installed() as counts, mode:
        Network()(X)
    assert counts["own"] == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model, x = Network().to(device), X.to(device, copy=True).requires_grad_()
    expected = training_step(model, x)[1:]
    with installed() as counts:
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert_all_close([x.grad, *(parameter.grad for parameter in model.parameters())], expected)
    assert counts["own", "deform_conv"] == 2


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_result_has_pytorch_s_values_and_strides(device, rank, transposed):
    def results(order_x, order_w, groups, wanted):
        x, w = (
            order_x(randn(2, 4, *[3] * rank, device=device)),
            order_w(randn(4, 4 // groups, *[2] * rank, device=device)),
        )
        settings = [2] * rank, [1] * rank, [1] * rank, transposed, [int(transposed)] * rank, groups
        y = torch.convolution(x, w, randn(4, device=device), *settings)
        gradients = torch.ops.aten.convolution_backward(randn(*y.shape, device=device), x, w, [4], *settings, wanted)
        return [y, *itertools.compress(gradients, wanted)]

    orders = torch.clone, lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    cases = list(itertools.product(orders, orders, (1, 4), ([True] * 3, [True, False, True], [False, True, False])))
    originals = [results(*case) for case in cases]
    with installed():
        for case, expected in zip(cases, originals, strict=True):
            actual = results(*case)
            assert_all_close(actual, expected)
            for ours, theirs in zip(actual, expected, strict=True):
                assert tw.Spec(ours.shape, "float32", ours.stride()).same_layout(
                    tw.Spec(theirs.shape, "float32", theirs.stride())
                )


def test_the_vendor_gives_pytorch_s_very_bits():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 2, 2))
    expected = training_step(model, X)
    with tw.options(algorithm="vendor"), installed() as counts:
        assert all(map(torch.equal, training_step(model, X), expected))
    assert (counts["own"], counts["vendor"]) == (0, 6)


def test_a_plan_for_the_vendor_is_not_rerouted():
    w = randn(6, 4, 3, 3)
    with tw.options(algorithm="vendor"):
        plan = tw.plan(tw.conv, X, w)
    with installed() as counts:
        plan(X, w)
    assert not counts


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: conv2d(X.to("meta"), torch.ones(2, 4, 1, 1, device="meta")), "no kernels for meta tensors"),
        (lambda: conv2d(X.long(), torch.ones(2, 4, 1, 1).long()), "x has dtype int64"),
        (lambda: local_response_norm(X.to("meta"), 3), "no kernels for meta tensors"),
    ],
)
def test_what_has_no_kernel_goes_to_the_original(call, reason):
    expected = call()
    with installed() as counts:
        torch.testing.assert_close(call(), expected)
    assert (counts["own"], counts["untouched"]) == (0, 1)
    assert reason in str(tapwise.torch.report())


def test_complex_convolution():
    x, w = torch.complex(X, X.flip(0)), torch.complex(randn(2, 4, 3, 3), randn(2, 4, 3, 3, seed=1))
    expected = conv2d(x, w)
    with installed():
        torch.testing.assert_close(conv2d(x, w), expected, atol=1e-4, rtol=1e-4)


def test_a_platform_with_an_obstacle_is_left_alone(monkeypatch):
    monkeypatch.setattr("tapwise.torch.routing.common.obstacle", lambda device: "it is made of wood")
    with installed() as counts:
        training_step(Network(), X)
    assert counts["untouched"] and not counts["own"]
    assert "[it is made of wood]" in str(tapwise.torch.report())


def test_the_obstacles_on_a_gpu(monkeypatch):
    obstacle = platform.obstacle.__wrapped__
    assert obstacle("cpu") is None and "does not see" in obstacle("cuda:99")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "this GPU has 7.5" in obstacle("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "C compiler" in obstacle("cuda")


@pytest.mark.parametrize(
    "call",
    [
        lambda: conv2d(X, torch.ones(2, 3, 1, 1)),
        lambda: conv2d(X, torch.ones(2, 4, 1, 1).double()),
        lambda: local_response_norm(X[0, 0], 3),
        lambda: deform_conv2d(X, torch.ones(2, 2, 1, 1), torch.ones(2, 4, 1, 1)),
    ],
)
def test_a_wrong_call_raises_the_original_s_error(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call()
    with installed(), pytest.raises(expected.type) as actual:
        call()
    assert str(actual.value) == str(expected.value)


def test_options_that_cannot_be_met_raise():
    with installed(), tw.options(exclude={"naive"}), pytest.raises(tw.NoAlgorithmError):
        conv2d(X, torch.ones(2, 4, 1, 1))


def test_the_report_is_bounded(monkeypatch):
    monkeypatch.setattr(tally, "MEMO_SIZE", 2)
    monkeypatch.setattr(tally, "_lines", type(tally._lines)())
    with installed() as counts:
        for width in range(1, 7):
            local_response_norm(X[..., :width], 3)
    assert counts["own"] == 6 and len(tapwise.torch.report().entries) == 3


def smooth():
    """Without deformable convolution, which torchvision differentiates only once, and only in reverse mode."""
    return nn.Sequential(nn.Conv2d(4, 6, 3), nn.LocalResponseNorm(4, alpha=0.9), nn.ConvTranspose2d(6, 2, 2, 2))


def test_a_gradient_penalty(device):
    def penalty_gradients():
        x = X.to(device, torch.float64).requires_grad_()
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])

    model = smooth().to(device, torch.float64)
    expected = penalty_gradients()
    with installed() as counts:
        assert_all_close(penalty_gradients(), expected, "float64")
    assert counts["own"] and not counts["untouched"]


@pytest.mark.filterwarnings("ignore")
def test_torch_func_and_forward_mode_work_as_before():
    def results():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(X, X.flip(0)))).tangent
        per_sample = torch.func.vmap(torch.func.grad(lambda x: model(x[None]).square().sum()))(X)
        batched = torch.func.vmap(torch.no_grad()(network))(X[:, None])
        return tangent, per_sample, batched, *torch.func.jvp(model, (X,), (X.flip(0),))

    model, network = smooth(), Network()
    expected = results()
    with installed() as counts:
        assert_all_close(results(), expected)
    assert counts["own", "conv"]


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.norm = nn.Conv2d(4, 18, 3), nn.LocalResponseNorm(3, alpha=0.9)
        self.deform = torchvision.ops.DeformConv2d(4, 6, 3)

    def forward(self, x):
        return self.norm(self.deform(x, self.offsets(x)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "convert"),
    [
        pytest.param(Scriptable, lambda model: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(Scriptable, lambda model: torch.jit.trace(model, X), marks=needs_torchscript),
        (smooth, torch.fx.symbolic_trace),
    ],
)
def test_torchscript_and_fx_work_as_before(build, convert):
    model = build()
    x = randn(3, 4, 5, 5)
    expected = training_step(model, x)
    with installed():
        converted = convert(model)
    with installed() as counts:
        assert_all_close(training_step(converted, x, list(model.parameters())), expected)
    assert counts["own"]


@pytest.mark.parametrize("explicit", [False, True], ids=["installed", "explicit"])
def test_autocast_with_a_gradient_scaler(device, explicit):
    def gradients(model, enabled):
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device, 16.0, enabled=enabled)
        with torch.autocast(device, torch.float16, enabled=enabled):
            y = model(X.to(device))
        assert y.dtype == (torch.float16 if enabled else torch.float32)
        scaler.scale(y.float().square().sum()).backward()
        scaler.unscale_(optimizer)
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients(Network().to(device), False)
    with installed() as counts:
        assert_all_close(gradients(Network(explicit).to(device), True), expected, "bfloat16")  # four layers of float16
    assert not counts["untouched"]


def test_deterministic_mode(device):
    x, w = randn(*IMAGE, device=device), layer(device)[2]
    torch.use_deterministic_algorithms(True)
    try:
        with own_kernels(), installed():
            first, second = (step(lambda x, w: conv2d(x, w, padding=1), x, w) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True], ids=["installed", "explicit"])
def test_a_side_stream_and_a_cuda_graph(explicit):
    model, x = Network(explicit).cuda(), X.cuda()
    expected = [training_step(Network(), image) for image in (X, X.flip(0))]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with own_kernels(), installed():
        with torch.cuda.stream(stream):
            on_the_side = training_step(model, x)
        stream.synchronize()
        with torch.cuda.graph(graph):
            replayed = training_step(model, x)
    x.copy_(X.flip(0))
    graph.replay()
    assert_all_close(on_the_side, expected[0])
    assert_all_close(replayed, expected[1])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    expected = training_step(Network(), X)
    with own_kernels(), installed():
        assert_all_close(training_step(Network().to("cuda:1"), X.to("cuda:1")), expected)
    assert torch.cuda.current_device() == 0

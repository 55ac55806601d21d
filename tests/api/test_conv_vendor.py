"""When `vendor` may run, and that it leaves PyTorch as it finds it."""

import pytest
import torch
from torch.backends import cudnn

import tapwise as tw
from tapwise.arrays import torch_private
from tapwise.arrays.kind import Switches
from tapwise.arrays.torch_kind import TORCH
from tapwise.backends.algorithm import Target
from tapwise.backends.vendor.conv import Vendor
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.problems.parsing import parse
from tests.api.common import randn


def vendor(*arrays, **settings):
    first = tw.algorithms(tw.conv, *arrays, **settings)[0]
    assert first.name == "vendor"
    return first


@pytest.fixture
def arrays(device):
    return randn(2, 4, 6, 7, device=device), randn(3, 4, 3, 3, device=device)


def test_it_takes_only_tensors(arrays):
    assert vendor(*arrays).declined is None
    assert "tensors" in vendor(*(tensor.cpu().numpy() for tensor in arrays)).declined


def test_it_declines_under_a_workspace_limit(arrays):
    with tw.options(workspace_limit=2**40):
        assert "workspace" in vendor(*arrays).declined
        assert tw.plan(tw.conv, *arrays).algorithm != "vendor"
        with tw.options(algorithm="vendor"), pytest.raises(tw.NoAlgorithmError, match="workspace limit"):
            tw.conv(*arrays)


def test_it_declines_past_2_to_the_31_bytes():
    x = torch.zeros((), dtype=torch.bfloat16).expand(1, 16, 124, 1282, 722)
    assert "2^31" in vendor(x, torch.zeros(16, 16, 1, 3, 3, dtype=torch.bfloat16)).declined


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("option", [False, True])
def test_on_a_gpu_it_is_chosen_unless_the_options_disagree_with_the_flags(dtype, flag, option):
    problem = parse("conv x=2x32x6x7 w=32x32x3x3", dtype=dtype, device="cuda")

    def chosen(options, tf32, switches):
        return chooser.choose(problem, options, Target(4, "sm_90", 2**17, tf32, switches)).name == "vendor"

    assert chosen(Options(), option, Switches(tf32=flag, has_vendor=True)) == (flag == option or dtype != "float32")
    options = Options(require=frozenset({"deterministic"} if option else ()))
    assert chosen(options, False, Switches(deterministic=flag, has_vendor=True)) == (flag or not option)


@pytest.mark.parametrize(
    ("line", "arch", "expected"),
    [
        ("conv x=8x64x40x40 w=64x64x3x3", "avx2", "winograd"),
        ("conv x=1x96x20x20 w=96x1x7x7 groups=96", "avx2", "depthwise"),
        ("conv x=8x96x60x60:last w=24x96x1x1", "avx2", "vendor"),
        ("conv x=1x96x6x6:last w=24x96x1x1", "avx2", "blocked"),
        ("conv bfloat16 x=8x64x40x40 w=64x64x3x3", "avx512", "vendor"),
        ("conv bfloat16 x=1x96x20x20 w=96x1x7x7 groups=96", "avx512", "depthwise"),
        ("conv bfloat16 cuda x=1x96x20x20 w=96x1x7x7 groups=96", "sm_90", "direct"),
        ("conv bfloat16 cuda x=1x96x20x20 w=96x1x7x7 groups=96", "sm_80", "vendor"),
        ("conv bfloat16 cuda x=8x64x40x40 w=64x64x3x3", "sm_90", "vendor"),
        ("conv bfloat16 cuda x=8x64x40x40 w=64x64x3x3 bias=64 activation=relu", "sm_90", "implicit"),
    ],
)
def test_the_heuristic_leaves_it_the_layers_that_it_wins(line, arch, expected, monkeypatch):
    monkeypatch.setattr(torch_private, "onednn_supports", lambda dtype: True)
    target = Target(2, arch, 2**17, switches=Switches(has_vendor=True))
    assert chooser.choose(parse(line), Options(), target).name == expected


def test_it_declines_a_gradient_that_it_rounds_too_often():
    problem = parse("conv_backward_data bfloat16 cuda dy=1x2x4x4x4 w=2x1x3x3x3 x_shape=1,2,6,6,6 groups=2")
    target = Target(2, "sm_80", 2**17, switches=Switches(has_vendor=True))
    assert "not accurate" in chooser.candidates(problem, Options(), target)[0].declined


def test_cudnn_s_switches_apply_to_gpus_only():
    keys = set()
    for tf32, deterministic in (False, False), (True, False), (False, True):
        with cudnn.flags(enabled=True, allow_tf32=tf32, deterministic=deterministic):
            assert TORCH.switches("cudnn", "cuda:0") == Switches(tf32, deterministic, has_vendor=True)
            assert TORCH.switches("cudnn", "cpu") == Switches(has_vendor=True)
            keys.add(TORCH.key((), "cudnn"))
    assert len(keys) == 3


def test_it_and_its_plans_refuse_onednn_s_reduced_precision(request):
    x, w = randn(2, 4, 6, 7), randn(3, 4, 3, 3)
    with tw.options(algorithm="vendor"):
        plan = tw.plan(tw.conv, x, w)
    plan(x, w)
    with pytest.raises(tw.ArgumentError, match="expected a PyTorch tensor"):
        plan(x.numpy(), w.numpy())

    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "none"))
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    assert "precision" in vendor(x, w).declined
    with pytest.raises(tw.ArgumentError, match="as planned"):
        plan(x, w)


def test_pytorch_differentiates_a_plain_call_only_if_the_vendor_would_run_every_pass(arrays, monkeypatch):
    x, w = (tensor.requires_grad_() for tensor in arrays)
    with tw.options(algorithm="vendor"):
        assert tw.conv(x, w).grad_fn.name() == "ConvolutionBackward0"
        assert tw.conv(x, w, flip=True).grad_fn.name() == "TapwiseBackward"
    monkeypatch.setattr(Vendor, "favours", lambda self, problem, config, target: problem.name == "conv")
    assert tw.conv(x, w, padding=(7, 9)).grad_fn.name() == "TapwiseBackward"


def test_plain_dispatch_records_and_casts_nothing(arrays, device):
    x, w = arrays
    with torch.autocast(device, torch.bfloat16):
        with torch_private.plain_dispatch():
            y = torch.conv2d(x.requires_grad_(), w)[0]
        assert y.dtype == torch.float32 and not y.requires_grad and y._base is None
        assert torch.conv2d(x, w).dtype == torch.bfloat16 and torch.conv2d(x, w).requires_grad

"""Each short cut through another library's internals agrees with the public call that it replaces."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tapwise.arrays import torch_private
from tapwise.arrays.numpy_kind import NUMPY
from tapwise.arrays.torch_kind import TORCH


def test_the_address_of_a_numpy_array():
    base = np.zeros((4, 6))
    for array in base, base[1:, ::-2], base.view(np.recarray)[2:], np.frombuffer(b"abc", np.uint8, offset=1):
        assert NUMPY.address(array) == array.ctypes.data


def test_allocation(device):
    actual = torch_private.allocator((2, 3), (1, 2), torch.bfloat16, on_gpu=device == "cuda")()
    expected = torch.empty_strided((2, 3), (1, 2), dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(actual.zero_(), expected.zero_(), check_stride=True)
    assert actual.untyped_storage().nbytes() == 12 and actual.untyped_storage().resizable()


@pytest.mark.gpu
def test_the_current_device_and_stream():
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            assert torch_private.current_device() == torch.cuda.current_device()
            assert torch_private.current_stream(stream.device.index) == stream.cuda_stream


def test_the_switch_for_determinism():
    for enabled in True, False:
        torch.use_deterministic_algorithms(enabled)
        assert torch_private.is_deterministic() == enabled


def test_autocast_and_forward_mode(device):
    assert not torch_private.any_autocast() and not torch_private.forward_mode_active()
    with torch.autocast(device), forward_ad.dual_level():
        assert torch_private.any_autocast() and torch_private.forward_mode_active()


@pytest.mark.parametrize(
    ("setting", "tf32"),
    [
        ("pass", False),
        ("torch.backends.cuda.matmul.allow_tf32 = True", True),
        ("torch.set_float32_matmul_precision('high')", True),
        ("torch.set_float32_matmul_precision('medium')", True),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", True),
        ("torch.backends.fp32_precision = 'tf32'", True),
        ("torch.backends.fp32_precision = 'tf32'; torch.backends.cuda.matmul.fp32_precision = 'ieee'", False),
        ("torch.set_float32_matmul_precision('high'); torch.backends.cuda.matmul.allow_tf32 = False", False),
    ],
)
def test_the_tf32_switch_whichever_way_it_was_set(setting, tf32):
    before = TORCH.key((), "matmul")
    try:
        exec(setting)
        assert torch_private.matmul_precision() == torch.backends.cuda.matmul.fp32_precision
        assert TORCH.switches("matmul", "cuda:0").tf32 == tf32 and not TORCH.switches(None, "cuda:0").tf32
        assert TORCH.key((), "matmul") != before or not tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:
            owner.fp32_precision = "none"

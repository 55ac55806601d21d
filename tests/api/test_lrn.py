from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tapwise as tw
from tapwise.torch import local_response_norm
from tests.accuracy import assert_close
from tests.api.common import IMAGE, assert_same_step, randn, step


def compare(x, size, **settings):
    assert_same_step(*(partial(f, size=size, **settings) for f in (local_response_norm, F.local_response_norm)), x)


@pytest.mark.parametrize(
    ("size", "settings"), [(5, {}), (5, {"alpha": 0.9}), (4, {"alpha": 1.1, "beta": 0.6, "k": 2}), (40, {"alpha": 9})]
)
def test_result_and_gradient_match_pytorch(device, size, settings):
    compare(randn(*IMAGE, device=device), size, **settings)


@pytest.mark.parametrize("shape", [(2, 16, 42), (2, 16, 3, 2, 7), (2, 16, 3, 1, 2, 7)])
def test_any_number_of_spatial_axes(shape):
    compare(randn(*shape), 5, alpha=0.9)
    assert local_response_norm(randn(*shape), 5)._base is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_squares_are_summed_in_float32(device, dtype):
    compare(randn(*IMAGE, device=device, dtype=dtype) * 20 + 300, 5)


def test_a_huge_channel_reaches_only_its_window(device):
    x = randn(*IMAGE, device=device)
    spoilt = x.clone()
    spoilt[:, 3] = 1e30
    outside = [0, *range(6, 16)]
    assert torch.equal(tw.lrn(spoilt, 5, alpha=0.9)[:, outside], tw.lrn(x, 5, alpha=0.9)[:, outside])


def test_the_result_has_pytorchs_strides(device):
    x = randn(*IMAGE, device=device)
    for variant in x, x.contiguous(memory_format=torch.channels_last), x[:, ::2], x[:0]:
        assert local_response_norm(variant, 5).stride() == F.local_response_norm(variant, 5).stride()


@pytest.mark.parametrize("shape", [IMAGE, (2, 16, 42)])
def test_the_result_has_pytorchs_type_under_autocast(device, shape):
    for x in randn(*shape, device=device, dtype=torch.bfloat16), randn(*shape, device=device):
        with torch.autocast(device, torch.bfloat16):
            assert local_response_norm(x, 5).dtype == F.local_response_norm(x, 5).dtype


def test_a_pair_gives_the_other_lean_of_an_even_window():
    def mirrored(x):
        return F.local_response_norm(x.flip(1), 4, alpha=0.9).flip(1)

    assert_same_step(partial(tw.lrn, size=(1, 2), alpha=0.9), mirrored, randn(*IMAGE))


def test_within_a_channel(device):
    def pooled(x):
        return x * (1 + 0.9 * F.avg_pool2d(x * x, 3, stride=1, padding=1)) ** -0.75

    assert_same_step(partial(tw.lrn, size=3, alpha=0.9, mode="within"), pooled, randn(*IMAGE, device=device))


def test_numpy_arrays_with_the_channel_axis_last():
    x, dy = randn(*IMAGE), randn(*IMAGE, dtype=torch.bfloat16, seed=1).float()
    y, dx = step(partial(F.local_response_norm, size=5, alpha=0.9), x.double())
    x, dy, y, dx = (tensor.movedim(1, -1).contiguous().numpy() for tensor in (x, dy, y, dx))
    result = tw.lrn(x, 5, alpha=0.9, layout="NHWC")
    assert result.flags.c_contiguous
    assert_close(result, y, "float32")
    assert_close(tw.lrn_backward(dy, x, 5, alpha=0.9, layout="NHWC"), dx, "float32")

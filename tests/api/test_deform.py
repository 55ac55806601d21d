from functools import partial

import numpy as np
import pytest
import torch
import torchvision.ops

import tapwise as tw
import tapwise.torch
from tests.accuracy import assert_close
from tests.api.common import assert_same_step, deform, layer, randn, step


def padded(library, x, offset, w, bias=None, mask=None):
    return library.deform_conv2d(x, offset, w, bias, padding=1, mask=mask)


ours, theirs = partial(padded, tapwise.torch), partial(padded, torchvision.ops)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_result_and_all_five_gradients_match_torchvision(device, dtype):
    assert_same_step(ours, theirs, *layer(device, dtype))


def test_groups_and_offset_groups_follow_from_the_shapes(device):
    """With no mask or bias, and no setting that is the same for height and width."""
    settings = {"stride": (2, 1), "padding": (2, 0), "dilation": (1, 2)}
    inputs = [randn(*shape, device=device) for shape in [(2, 12, 7, 6), (2, 3 * 10, 4, 6), (10, 6, 5, 1)]]
    assert_same_step(*(partial(lib.deform_conv2d, **settings) for lib in (tapwise.torch, torchvision.ops)), *inputs)


def test_zero_offsets_give_a_plain_convolution_and_the_slope_at_minus_one(device):
    x, offset, w, bias, mask = layer(device)
    offset, mask = torch.zeros_like(offset), torch.ones_like(mask)
    plain = torch.conv2d(*(tensor.cpu().double() for tensor in (x, w, bias)), padding=1)
    assert_close(ours(x, offset, w, bias, mask), plain, "float32")
    assert_same_step(ours, theirs, x, offset, w, bias, mask)


def test_the_slope_at_an_integer_coordinate_is_towards_the_next_pixel(device):
    column = torch.tensor([10.0, 30, 70], device=device).view(1, 1, 3, 1).expand(6, 1, 3, 1)
    offset = torch.zeros(6, 2, 1, 1, device=device)
    offset[:, 0, 0, 0] = torch.tensor([-1.5, -1, -0.5, 0, 2, 3])
    y = tapwise.torch.deform_conv2d(column, offset.requires_grad_(), column.new_ones(1, 1, 1, 1), stride=3)
    y.sum().backward()
    assert y.flatten().tolist() == [0, 0, 5, 10, 70, 0]
    assert offset.grad[:, 0].flatten().tolist() == [0, 10, 10, 20, -70, 0]


def test_channels_last_input(device):
    x, *others = layer(device)
    x = x.contiguous(memory_format=torch.channels_last)
    assert_same_step(ours, theirs, x, *others)
    assert ours(x, *others).stride() == theirs(x, *others).stride()
    assert deform(x, *others).is_contiguous(memory_format=torch.channels_last)


def test_layout_moves_the_channel_axis_of_all_but_the_weights(device):
    def channels_last(x, offset, w, bias, mask):
        x, offset, mask = (image.movedim(1, -1) for image in (x, offset, mask))
        return deform(x, offset, w, bias, mask, layout="NHWC").movedim(-1, 1)

    assert_same_step(channels_last, theirs, *layer(device))


def test_an_empty_batch(device):
    x, offset, w, bias, mask = layer(device)
    y, dx, _, dw, dbias, _ = step(ours, x[:0], offset[:0], w, bias, mask[:0])
    assert (y.shape, dx.shape) == ((0, 8, 6, 7), (0, 16, 6, 7))
    assert not dw.any() and not dbias.any()


def test_only_the_gradients_that_are_needed_are_computed():
    inputs = layer()
    expected = step(ours, *inputs)[1:]
    for index in range(5):
        _, gradient = step(lambda leaf, at=index: ours(*inputs[:at], leaf, *inputs[at + 1 :]), inputs[index])
        assert_close(gradient, expected[index], "float32")


@pytest.mark.parametrize("input_type", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_narrows_the_products_and_not_the_offsets(device, input_type):
    x, offset, w, bias, mask = layer(device)
    # A whole number of rows plus a fraction that bfloat16 cannot hold.
    offset[:, ::2] += 3
    inputs = x.to(input_type), offset, w, bias, mask
    narrowed = torch.autocast(device, torch.bfloat16)(ours)
    assert [tensor.dtype for tensor in step(narrowed, *inputs)] == [input_type, *(tensor.dtype for tensor in inputs)]
    assert_same_step(narrowed, theirs, *inputs, precision="bfloat16")
    with torch.autocast(device, torch.bfloat16):
        assert tw.plan(tw.deform_conv, *inputs[:3], padding=1).problem.product == "bfloat16"
        assert tw.plan(tw.deform_conv, *layer(device, torch.float64)[:3], padding=1).problem.product == "float64"


def test_float32_offsets_with_float16_input(device):
    x, offset, w, bias, mask = layer(device)
    assert_same_step(ours, theirs, x.half(), offset, w.half(), bias.half(), mask)


def test_wild_offsets(device):
    x, offset, w, bias, mask = layer(device)
    wild, outside = offset.clone(), offset.clone()
    wild[0, 0, 0, :3], outside[0, 0, 0, :3] = torch.tensor([torch.inf, -torch.inf, 1e30]), 100
    wild[1, 5, 2, 3] = torch.nan
    expected = theirs(*(tensor.cpu().double() for tensor in (x, outside, w, bias, mask)))
    expected[1, :, 2, 3] = torch.nan
    assert_close(ours(x, wild, w, bias, mask), expected, "float32")


def test_numpy_arrays_and_the_backward_functions():
    y, dx, doffset, dw, _, dmask = step(theirs, *layer(dtype=torch.float64))
    x, offset, w, bias, mask = (tensor.numpy() for tensor in layer())
    dy = randn(*y.shape, dtype=torch.bfloat16, seed=1).float().numpy()
    results = [
        deform(x, offset, w, bias, mask),
        *tw.deform_conv_backward_data(dy, x, offset, w, mask=mask, padding=1),
        tw.deform_conv_backward_filter(dy, x, offset, w.shape, mask=mask, padding=1),
    ]
    for actual, expected in zip(results, (y, dx, doffset, dmask, dw), strict=True):
        assert type(actual) is np.ndarray and actual.dtype == np.float32
        assert_close(actual, expected, "float32")
    assert tw.deform_conv_backward_data(dy, x, offset, w, padding=1)[2] is None


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [("valid", 0), ("same", ((0, 1), (1, 1))), ("causal", ((2, 0), (2, 0))), ([1, 2], [[1, 1], [2, 2]])],
)
def test_spellings_of_padding(padding, pairs):
    x, w = tw.Spec((1, 4, 8, 7), "float32"), tw.Spec((4, 4, 3, 3), "float32")
    output = {"valid": (3, 3), "same": (4, 4), "causal": (4, 4)}.get(str(padding), (4, 5))
    plan = partial(tw.plan, tw.deform_conv, x, tw.Spec((1, 18, *output), "float32"), w, stride=2)
    assert plan(padding=padding).problem == plan(padding=pairs).problem


@pytest.mark.parametrize("keywords", [{}, {"stride": 2, "padding": (1, 0), "dilation": 2, "groups": 2, "bias": False}])
def test_the_module_is_built_like_torchvisions(keywords):
    modules = []
    for library in tapwise.torch, torchvision.ops:
        torch.manual_seed(0)
        modules.append(library.DeformConv2d(4, 6, (3, 2), **keywords))
    assert repr(modules[0]) == repr(modules[1])
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    public = [{name: value for name, value in vars(module).items() if name[0] != "_"} for module in modules]
    assert public[0] == public[1]


def test_the_module_runs_a_torchvision_checkpoint(device):
    original, module = (lib.DeformConv2d(16, 8, 3, padding=1).to(device) for lib in (torchvision.ops, tapwise.torch))
    module.load_state_dict(original.state_dict())
    x, offset, _, _, mask = layer(device)
    assert_close(module(x, offset, mask), original(x, offset, mask), "float32")

"""`tapwise.torch.mmcv`, and `install()` beneath mmcv's own classes. torchvision is the oracle."""

import math
import pickle
import runpy
import sys

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import tapwise as tw
import tapwise.torch
from tapwise.torch import mmcv
from tests.api.common import assert_same_step, randn
from tests.api.ecosystem import (
    assert_all_close,
    installed,
    on_the_reference,  # noqa: F401  (a fixture)
)

X, W, BIAS = randn(3, 4, 6, 7), randn(6, 2, 3, 1), randn(6)
OFFSET, MASK = randn(3, 12, 3, 7), randn(3, 6, 3, 7)
SETTINGS = (2, 1), (1, 0), 1


def oracle(x, offset, mask, w, bias):
    return torchvision.ops.deform_conv2d(x, offset, w, bias, *SETTINGS, mask)


def modulated(*tensors):
    return mmcv.modulated_deform_conv2d(*tensors, *SETTINGS, 2, 2)


def test_the_functions_with_positional_arguments():
    assert_same_step(modulated, oracle, X, OFFSET, MASK, W, BIAS)
    assert_same_step(
        lambda x, offset, w: mmcv.deform_conv2d(x, offset, w, *SETTINGS, 2, 2, False, 2),
        lambda x, offset, w: oracle(x, offset, None, w, None),
        *(X, OFFSET, W),
    )


def test_the_result_has_the_type_of_the_offsets():
    assert modulated(X, OFFSET.half(), MASK, W, BIAS).dtype == torch.float16
    assert mmcv.deform_conv2d(X.half(), OFFSET, W, *SETTINGS, 2, 2).dtype == torch.float32


def test_oversized_offsets_and_masks_are_read_flat():
    def flat(field, like):
        return torch.stack([sample.flatten()[: like[0].numel()].view(like.shape[1:]) for sample in field])

    assert_same_step(
        modulated,
        lambda x, offset, mask, w, bias: oracle(x, flat(offset, OFFSET), flat(mask, MASK), w, bias),
        *(X, randn(3, 12, 6, 14), randn(3, 6, 6, 14), W, BIAS),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: modulated(X, OFFSET[:, :, :2], MASK, W, BIAS), r"offset has shape \(3, 12, 2, 7\)"),
        (lambda: mmcv.deform_conv2d(X, OFFSET, W, *SETTINGS, 1, 2), "groups is 1"),
        (lambda: mmcv.deform_conv2d(X, OFFSET, W, *SETTINGS, 2, 1), "deform_groups is 1"),
        (lambda: mmcv.deform_conv2d(X[0], OFFSET, W), "input has shape"),
        (lambda: mmcv.DeformConv2d(4, 4, 3, bias=True), "bias is True"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("kind", "keys", "bound"),
    [
        (mmcv.DeformConv2d, ["weight"], math.sqrt(6 / 72)),
        (mmcv.DeformConv2dPack, ["weight", "conv_offset.weight", "conv_offset.bias"], math.sqrt(6 / 72)),
        (mmcv.ModulatedDeformConv2d, ["weight", "bias"], 1 / 12),
        (mmcv.ModulatedDeformConv2dPack, ["weight", "bias", "conv_offset.weight", "conv_offset.bias"], 1 / 12),
    ],
)
def test_state_dicts_attributes_and_initialisation(kind, keys, bound):
    module = kind(16, 32, 3, groups=2, deformable_groups=4)
    state = module.state_dict()
    assert list(state) == keys
    assert 0.95 * bound < state.pop("weight").abs().max() <= bound and not any(map(torch.any, state.values()))
    assert (module.deform_groups, module.deformable_groups, module.stride) == (4, 4, (1, 1))
    assert (module.transposed, module.output_padding) == (False, (0,))


def test_the_packs_split_their_predictions_as_mmcv_does():
    plain, pack = mmcv.DeformConv2dPack(4, 6, 3, 2, 1), mmcv.ModulatedDeformConv2dPack(4, 6, (3, 1), *SETTINGS, 2, 2)
    assert_all_close([plain(X)], [functional.conv2d(X, plain.weight, None, 2, 1)])
    nn.init.normal_(pack.conv_offset.weight)
    predicted = pack.conv_offset(X)
    assert_all_close([pack(X)], [oracle(X, predicted[:, :12], predicted[:, 12:].sigmoid(), pack.weight, pack.bias)])


@pytest.mark.parametrize("kind", [mmcv.DeformConv2dPack, mmcv.ModulatedDeformConv2dPack])
def test_an_old_checkpoint_loads(kind):
    model = nn.ModuleDict({"conv2": kind(4, 4, 3)})
    assert model.state_dict()._metadata["conv2"]["version"] == 2
    old = {key.replace(".conv_offset", "_offset"): value + 1 for key, value in model.state_dict().items()}
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(old)
    assert model.conv2.conv_offset.weight.eq(1).all() and model.conv2.conv_offset.bias.eq(1).all()


def test_a_subclass_in_the_style_of_basicsr():
    class Alignment(mmcv.ModulatedDeformConv2d):
        def __init__(self, *args, **kwargs):
            self.largest_residue = kwargs.pop("largest_residue")
            super().__init__(*args, **kwargs)
            self.conv_offset = nn.Sequential(nn.Conv2d(4, 27 * self.deformable_groups, 3))

    assert Alignment(4, 4, 3, deform_groups=2, largest_residue=10).conv_offset[0].out_channels == 54


@pytest.fixture
def imitation(tmp_path, monkeypatch):
    """A package with the modules and functions of mmcv, which takes long to build, and a head that imports one."""
    function = "def {0}(*arguments):\n    return 'original'\n\ndef layer(*arguments):\n    return {0}(*arguments)\n"
    sources = {
        "mmcv/__init__.py": "",
        "mmcv/ops/__init__.py": "from .deform_conv import *\nfrom .modulated_deform_conv import *\n",
        "mmcv/ops/deform_conv.py": function.format("deform_conv2d"),
        "mmcv/ops/modulated_deform_conv.py": function.format("modulated_deform_conv2d"),
        "mmcv/head.py": "from mmcv.ops import deform_conv2d\n",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "mmcv"]:
        del sys.modules[name]


def test_install_reroutes_the_functions_beneath_mmcv_s_classes(imitation):
    from mmcv import head, ops

    def results():
        return (
            ops.modulated_deform_conv.layer(X, OFFSET, MASK, W, BIAS, *SETTINGS, 2, 2),
            head.deform_conv2d(X, OFFSET, W, *SETTINGS, 2, 2),
        )

    expected = oracle(X, OFFSET, MASK, W, BIAS), oracle(X, OFFSET, None, W, None)
    runpy.run_module("tapwise.torch.auto")  # what `custom_imports` does
    try:
        assert_all_close(results(), expected)
        assert ops.deform_conv2d(X.to("meta"), OFFSET, W) == "original"
    finally:
        tapwise.torch.uninstall()
    assert results() == ("original", "original")


def test_an_mmcv_without_its_extension_is_left_alone(imitation):
    (imitation / "mmcv/ops/deform_conv.py").write_text("import mmcv._ext\n")
    with pytest.warns(UserWarning, match="leaves mmcv alone.*mmcv._ext"), installed() as counts:
        functional.conv2d(X, W, groups=2)
    assert counts["own"] == 1

"""The demo's own logic. It needs a download, so `make demo` is what runs it whole."""

import pytest
import torch
import torchvision
from torch import nn

from examples import deformable_resnet as demo


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.Sequential(nn.Conv2d(4, 10, 3, 1, 1, bias=False)), nn.Conv2d(10, 10, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_a_deformable_network_starts_as_the_plain_one_and_training_moves_its_offsets(network):
    model, images = demo.make_deformable(network, torchvision.ops.deform_conv2d), torch.randn(2, 3, 9, 9)
    layers = [layer for layer in model.modules() if isinstance(layer, demo.Deformable)]
    assert len(layers) == 2
    torch.testing.assert_close(model(images), network(images))
    demo.train(model, images, torch.tensor([0, 1]), steps=2)
    assert all(layer.largest_offset > 0 for layer in layers)


def test_a_different_top_five_fails_loudly(network, monkeypatch):
    def wrong(*args, **kwargs):
        return -100 * torchvision.ops.deform_conv2d(*args, **kwargs)

    monkeypatch.setattr("tapwise.torch.deform_conv2d", wrong)
    with pytest.raises(SystemExit, match="top five differ"):
        demo.compare_top_five(network, torch.randn(3, 9, 9))

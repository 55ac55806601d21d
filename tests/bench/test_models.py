"""The `models` suite, on a small network."""

import pytest
import torch
from torch import nn

import tapwise.torch
from tapwise.bench import models, networks
from tapwise.bench.contest import Settings
from tapwise.bench.workload import PASSES


@pytest.fixture
def small(monkeypatch):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten())

    monkeypatch.setattr(networks, "NETWORKS", {"small": networks.Network(build, 32, (6, 6))})


@pytest.mark.usefixtures("small")
def test_only_our_entry_runs_installed():
    for task in models.tasks("cpu", PASSES):
        before = tapwise.torch.report().own
        (ours,), (theirs,) = task.contest(Settings(seconds=0.01))
        assert ours.is_sound and ours.seconds and theirs.seconds
        assert (after := tapwise.torch.report().own) > before
        task._call()()
        assert tapwise.torch.report().own == after


@pytest.mark.usefixtures("small")
def test_wrong_logits_are_reported(monkeypatch):
    monkeypatch.setattr("tapwise.torch.routing.conv._own", lambda *_: torch.ones(1, 4, 4, 4))
    (ours,), _ = models.ModelTask("small", "cpu", "forward").contest(Settings(seconds=0.01))
    assert ours.wrong == "logits"


def test_the_altered_networks_have_their_layers():
    with torch.device("meta"):
        deformable, large = (networks.NETWORKS[name].build() for name in ("ResNet-50, deformable", "ConvNeXt-T, 31x31"))
    assert sum(hasattr(module, "deform") for module in deformable.modules()) == 13
    assert sum(getattr(module, "kernel_size", None) == (31, 31) for module in large.modules()) == 18

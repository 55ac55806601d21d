"""The harness on tiny rows. Our side runs the reference, so nothing is compiled."""

import dataclasses
import math
import sys
import time

import numpy as np
import pytest
import torch

import tapwise as tw
from tapwise.arrays import samples
from tapwise.bench import contest, machine, memory
from tapwise.bench.contest import Contest, Settings
from tapwise.bench.rows import read_rows
from tapwise.bench.workload import Peer
from tapwise.bench.workloads import WORKLOADS
from tapwise.engine import timing
from tapwise.problems.activation import KINDS

DEFORM = "deform_conv x=2x4x5x6 offset=2x36x5x6 w=6x2x3x3 bias=6 mask=2x18x5x6 padding=1 groups=2"
LRN = "lrn x=2x8x3x4 size=5"
LINES = [
    DEFORM,
    f"{DEFORM} data=zero_offsets",
    f"{DEFORM} data=smooth_offsets",
    "deform_conv x=1x2x7x9:last offset=1x12x3x5 w=3x2x3x2 stride=2,1 dilation=1,4",
    LRN,
    "lrn x=2x8x3x4:last size=3 alpha=0.01 beta=0.5 k=2",
    "relayout uint8 src=5x4x3@1,5,20",
    "relayout bfloat16 src=5x4@1,5",
    "relayout bool src=5x4@0,2",
    "relayout uint8 src=5x4@1,5 dst=2x10@1,2:float16",
    *(f"activation x=3x50 kind={kind}" for kind in KINDS),
    *(f"activation x=3x50 kind={kind}" for kind in ("tanh,0.5,2", "power,1,2,0.5", "silu,1.7", "softplus,2,5")),
    *(f"binary a=3x4x5 b=4x1 op={op} scales=2,-0.5" for op in ("add", "mul", "min", "max")),
]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing.HostClock, "batch_seconds", 1e-5)
    monkeypatch.setattr(timing.HostClock, "settle", lambda self: None)
    with tw.options(algorithm="reference"):
        yield


def run(line, pass_name="forward", device="cpu", **settings):
    (row,) = read_rows(line, device)
    played = Contest(row, pass_name, Settings(seconds=1e-4, **settings))
    played.run()
    return played


def replace_ours(monkeypatch, name, function):
    monkeypatch.setattr(WORKLOADS[name], "ours", lambda problem, on_tensors: function)


@pytest.mark.parametrize("line", LINES)
def test_every_contestant_computes_the_same_function(line, device):
    peers = ["torchvision", "onnxruntime", "pytorch", "numpy", "copy"]
    for pass_name in read_rows(line)[0].passes:
        played = run(line, pass_name, device, peers=peers)
        assert played.peers
        for entry in played.ours + played.peers:
            assert entry.is_sound and entry.turns >= 2, entry


@pytest.mark.parametrize(
    "line", ["lrn x=1x2x5x5 size=3 mode=within", "deform_conv x=1x2x6 offset=1x3x6 w=2x2x3 padding=1"]
)
def test_a_peer_without_the_operation_says_so(line):
    played = run(line, "step")
    assert played.ours[0].is_sound
    assert played.peers[0].failure.startswith("it has")


@pytest.mark.parametrize("line", [DEFORM, LRN, "activation x=40 kind=gelu", "relayout v3 src=5x4@-1,5"])
def test_without_pytorch_rows_run_on_numpy_arrays(line, monkeypatch):
    for module in samples, contest:
        monkeypatch.setattr(module, "is_installed", lambda name: not name.startswith("torch"))
    for pass_name in read_rows(line)[0].passes:
        played = run(line, pass_name)
        assert not played.library.is_torch
        assert all(entry.is_sound for entry in played.ours + played.peers)


@pytest.mark.parametrize(
    ("function", "pass_name", "wrong"),
    [
        (lambda x: tw.lrn(x, 4), "forward", "y"),
        (lambda x: tw.lrn(x, 5) * math.nan, "forward", "y"),
        (lambda x: tw.lrn(x, 5)[:1], "forward", "y"),
        (lambda x: tw.lrn(x, 5) + 1e-3 * (x - x.detach()), "step", "dx"),
    ],
)
def test_a_wrong_result_of_ours_is_caught(monkeypatch, function, pass_name, wrong):
    replace_ours(monkeypatch, "lrn", function)
    played = run(LRN, pass_name, peers=["pytorch"])
    assert played.ours[0].wrong == wrong
    assert played.peers[0].is_sound


def test_a_copy_must_be_exact(monkeypatch):
    replace_ours(monkeypatch, "relayout", lambda src: src * (1 + 2**-22))
    assert run("relayout src=5x4@1,5").ours[0].wrong == "dst"


def test_a_peer_that_fails_or_is_inaccurate_is_reported_and_costs_no_other_result(monkeypatch):
    broken, sloppy = Peer("broken", lambda problem: lambda x: 1 / 0), Peer("sloppy", lambda problem: torch.clone)
    monkeypatch.setattr(WORKLOADS["lrn"], "peers", (WORKLOADS["lrn"].peers[0], broken, sloppy))
    played = run(LRN)
    assert played.ours[0].is_sound and played.ours[0].seconds
    assert played.peers[1].failure.startswith("ZeroDivisionError") and played.peers[1].seconds is None
    assert played.peers[2].wrong == "y" and played.peers[2].seconds


def test_float16_stands_in_for_torchvisions_bfloat16(device):
    (peer,) = run(f"{DEFORM} bfloat16", "step", device, peers=["torchvision"]).peers
    assert (peer.stand_in, peer.failure) == ("float16", None)


def test_an_autocast_row_is_held_to_the_type_of_its_products(device):
    played = run("deform_conv x=1x4x5x6 offset=1x2x5x6 w=6x4x1x1 autocast=bfloat16", "step", device)
    assert played.row.tolerance == 8e-3
    assert played.ours[0].is_sound and played.peers[0].is_sound


@pytest.mark.parametrize(("fraction", "limit"), [(0.5, 50_000 - 2 * 768), (0.02, 3000)])
def test_a_memory_fraction_leaves_room_for_the_results_or_takes_the_least_workspace(monkeypatch, fraction, limit):
    def needs_workspace(x):
        allowed = tw.engine.options.current().workspace_limit
        for least in 1000, 3000:
            if allowed is not None and allowed < least:
                raise tw.NoAlgorithmError("too little", least)
        return tw.lrn(x, 5)

    replace_ours(monkeypatch, "lrn", needs_workspace)
    monkeypatch.setattr(memory, "peak_bytes", lambda call, device: 100_000)
    default, limited = run(LRN, "step", peers=["pytorch"], memory_fraction=fraction).ours
    assert (default.workspace_limit, limited.workspace_limit) == (None, limit)
    assert limited.is_sound


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_counts_what_a_call_frees_before_it_returns(device):
    peak = memory.peak_bytes(lambda: torch.ones(64 << 20, dtype=torch.uint8, device=device)[0].item(), device)
    assert peak == pytest.approx(64 << 20, rel=0.1)


@pytest.mark.parametrize("library", [samples.Numpy(), samples.Torch()])
def test_arrays_have_the_strides_of_their_spec(library):
    spec = tw.Spec((3, 4, 5), "bfloat16", (1, 0, 4))
    values = library.as_numpy(library.random(spec, samples.Fill(), seed=0))
    assert (values.shape, values.strides, values.dtype) == (spec.shape, (2, 0, 8), spec.dtype)
    assert len(np.unique(values.astype(float))) > 10


def test_turns_alternate_and_a_slow_runner_gets_few(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return timing.Runner([lambda: now.__setitem__(0, now[0] + seconds)])

    fast, slow, order = taking(0.01), taking(5), []
    for runner in timing.turns([fast, slow], seconds=1):
        order.append(runner)
        runner.take_turn(timing.HostClock())
    assert order[:4] == [fast, slow, fast, slow]
    assert slow.samples == pytest.approx([5, 5])
    assert len(fast.samples) > 20 and fast.samples == pytest.approx([0.01] * len(fast.samples))


def test_the_floor_is_the_slower_of_memory_and_arithmetic(device):
    probed = machine.probe("cuda:0" if device == "cuda" else device, ["float32"])
    assert probed.copy_bytes_per_second > 0 and probed.flops_per_second["float32"] > 0
    known = dataclasses.replace(probed, copy_bytes_per_second=10, flops_per_second={"float32": 100})
    assert [known.floor_seconds(20, flops, "float32") for flops in (0, 100, 500)] == [2, 2, 5]

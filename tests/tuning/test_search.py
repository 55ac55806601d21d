import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tapwise as tw
from tapwise.arrays import devices, samples
from tapwise.engine import cache
from tests.accuracy import assert_close


def faults():
    (entry,) = cache.entries()
    return {timing.algorithm: timing.fault for timing in entry.timings if timing.fault}


def test_nothing_is_timed_by_default(world):
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    assert world.choice() == "usual"
    assert not world.runs


def test_fast_tries_the_likeliest_few_and_exhaustive_all(world):
    world.add("usual", 0.02, 0.021, 0.022)
    world.add("other", 0.03, 0.031, 0.01)
    assert world.choice(search="fast") == "usual"
    assert {seconds for _, seconds in world.runs} == {0.02, 0.03, 0.021, 0.031}
    assert world.choice(search="exhaustive") == "other"
    assert len(set(world.runs)) == 6


def test_a_gain_within_noise_leaves_the_usual_choice(world):
    world.add("usual", 0.0100)
    world.add("other", 0.0099)
    assert world.choice(search="fast") == "usual"


def test_a_very_slow_algorithm_runs_once(world):
    world.add("usual", 0.01)
    world.add("slow", 2.0, 2.1, 2.2)
    assert world.choice(search="exhaustive") == "usual"
    assert [run for run in world.runs if run[0] == "slow"] == [("slow", 2.0)]


@pytest.mark.parametrize("result", [np.abs, lambda x: None, lambda x: x * np.nan], ids=["wrong", "unwritten", "nan"])
@pytest.mark.parametrize("order", [("right", "broken"), ("broken", "right")], ids=" ".join)
def test_a_wrong_result_never_wins(world, result, order):
    for name in order:
        world.add(name, 0.001, result=result) if name == "broken" else world.add(name, 0.02)
    assert world.choice(search="fast") == "right"
    assert "differs from that of reference" in faults()["broken"]


def test_a_failure_is_recorded_and_passed_over(world):
    def exhausted(x):
        raise MemoryError("no room")

    world.add("greedy", 0.001, result=exhausted)
    world.add("modest", 0.02)
    assert world.choice(search="fast") == "modest"
    assert faults() == {"greedy": "MemoryError: no room"}


def test_without_memory_for_scratch_arrays_it_warns_and_keeps_nothing(world, monkeypatch, caplog):
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    monkeypatch.setattr(samples.Numpy, "random", lambda *_, **__: np.empty(2**60, np.uint8))
    assert world.choice(search="fast") == "usual"
    assert "scratch arrays could not be made" in caplog.text
    assert not cache.entries()


def test_only_what_meets_the_options_runs(world):
    world.add("usual", 0.03)
    world.add("roomy", 0.001, workspace=10_000)
    world.add("erratic", 0.001, attributes=frozenset())
    world.add("modest", 0.02, workspace=100)
    assert world.choice(search="exhaustive", workspace_limit=1000, require={"deterministic"}) == "modest"
    assert {name for name, _ in world.runs} == {"usual", "modest"}


def test_a_batch_invariant_choice_is_never_timed(world):
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    assert world.choice(search="exhaustive", require={"batch_invariant"}) == "usual"


def test_the_callers_arrays_see_one_run(world):
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    x = np.linspace(-1, 1, 50, dtype=np.float32)
    expected = np.maximum(x, 0)
    with tw.options(search="fast"):
        tw.activation(x, "relu", out=x)
    np.testing.assert_array_equal(x, expected)
    assert world.runs[-1] == ("quick", 0.01)


def test_a_search_waits_until_a_graph_has_been_captured(world, monkeypatch):
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    x = np.ones(5, np.float32)
    with tw.options(search="fast"):
        with monkeypatch.context() as capture:
            capture.setattr(devices, "is_capturing", lambda device: True)
            tw.activation(x, "relu")
        assert world.runs == [("usual", 0.02)]
        tw.activation(x, "relu")
    assert world.runs[-1] == ("quick", 0.01)


def test_threads_share_one_search(world, caplog):
    world.add("usual", 0.02)
    world.add("quick", 0.01)

    def choose(_):
        with tw.options(search="fast"):
            return tw.plan(tw.activation, tw.Spec((9,), "float32"), "relu").algorithm

    with caplog.at_level(logging.INFO, "tapwise"), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(choose, range(32))) == {"quick"}
    assert caplog.text.count("by a search") == 1


def test_real_kernels_and_the_vendor_all_pass_the_check(device, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    x, w = torch.randn(2, 4, 9, 9, device=device), torch.randn(4, 1, 3, 3, device=device)
    expected = torch.conv2d(x.double(), w.double(), padding=1, groups=4)
    state = torch.get_rng_state()
    with tw.options(search="exhaustive"):
        out = tw.conv(x, w, padding=1, groups=4)
    assert_close(out, expected, "float32" if device == "cpu" else "tf32")
    assert torch.equal(state, torch.get_rng_state())
    (entry,) = cache.entries()
    assert {"vendor", "direct"} <= {timing.algorithm for timing in entry.timings}
    assert all(timing.fault is None or timing.fault.startswith("not run") for timing in entry.timings)


@pytest.mark.gpu
def test_capturing_a_real_graph_starts_no_search(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    x = torch.randn(33, 65, device="cuda")
    tw.permute(x, (1, 0))
    graph = torch.cuda.CUDAGraph()
    with tw.options(search="exhaustive"), torch.cuda.graph(graph):
        y = tw.permute(x, (1, 0))
    graph.replay()
    assert torch.equal(y, x.T)
    assert not cache.entries()

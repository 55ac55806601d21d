import json
import os
import signal
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

import pytest
from typer.testing import CliRunner

import tapwise as tw
from tapwise.bench import machine, processes
from tapwise.bench.results import Entry, Measurement, sections
from tapwise.bench.workloads import WORKLOADS
from tapwise.cli import app, terminal

LRN = "lrn x=2x8x3x4 size=5"


def bench(*words):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", "--seconds", "0.001", *map(str, words)])


@pytest.fixture
def in_process(monkeypatch):
    """Runs rows here, where a test can tamper with them."""
    monkeypatch.setattr(processes.Worker, "__init__", lambda self: None)
    monkeypatch.setattr(processes.Worker, "close", lambda self: None)
    monkeypatch.setattr(processes.Worker, "call", lambda self, function, *args: function(*args))
    monkeypatch.setattr(machine, "probe", lambda device, types: machine.Machine(device, "abacus", 1, {}, 1e9, {}))
    with tw.options(algorithm="reference"):
        yield


def test_a_run_prints_tables_and_json_and_keeps_labels_as_text(tmp_path):
    problems, output = tmp_path / "[red].txt", tmp_path / "results.json"
    problems.write_text(f"{LRN}  # [/bold] :smile:\nlrn x=1x4x3 size=3  # second\n")
    options = ["--device=cpu", "--seconds=0.001", "--pass=Forward", "--peers=pytorch, copy", "--jobs=1", "--json"]
    result = subprocess.run(
        [sys.executable, "-m", "tapwise", "bench", problems, *options, "--output", output],
        env=os.environ | {"TAPWISE_ALGORITHM": "reference", "TAPWISE_NUM_THREADS": "1"},
        capture_output=True,
        encoding="utf-8",
    )

    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report == json.loads(output.read_text())
    assert [[peer["name"] for peer in row["peers"]] for row in report["measurements"]] == [["pytorch", "copy"]] * 2
    (summary,) = report["summaries"]
    assert summary["ratios"]["pytorch"]["rows"] == summary["floor_share"]["rows"] == 2
    assert "[red].txt: lrn, float32, forward" in result.stderr
    assert "\n[/bold] :smile: " in result.stderr


def test_wrong_and_failed_rows_give_status_1_and_spare_the_others(in_process, monkeypatch):
    ways = {1: lambda x: x + 1, 2: lambda x: 1 / 0, 3: lambda x: tw.lrn(x, 3)}
    monkeypatch.setattr(WORKLOADS["lrn"], "ours", lambda problem, on_tensors: ways[problem.norm.size])
    lines = [f"lrn x=1x4x3 size={size} # size {size}" for size in ways]
    result = bench(*lines, "--passes", "forward", "--peers", "pytorch", "--json")

    assert result.exit_code == 1
    assert "tapwise is WRONG on size 1: y has an error" in result.stderr
    assert "tapwise failed on size 2: ZeroDivisionError" in result.stderr
    ratio = json.loads(result.stdout)["summaries"][0]["ratios"]["pytorch"]
    assert (ratio["rows"], ratio["worst_row"]) == (1, "size 3")


def test_a_workspace_limit_adds_a_table(in_process):
    result = bench(LRN, "--passes", "step", "--peers", "none", "--workspace-limit", "1 KiB")
    assert result.exit_code == 0
    assert "lrn, float32, step\n" in result.stdout
    assert "lrn, float32, step, in 1,024 bytes of workspace\n" in result.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["deforn"], "one of the suites"),
        (["lrn x=[red] size=5"], "x is '[red]'"),
        (["lrn x=100000x100000x1000 size=5"], "GiB"),
        (["permute", "--passes", "step"], "no row has the pass step"),
        ([LRN, "--device", "cuda:99"], "device is cuda:99"),
        ([LRN, "--dtype", "int8"], "--dtype is 'int8'"),
        ([LRN, "--peers", "cudnn"], "--peers is 'cudnn'"),
        ([LRN, "--workspace-limit", "0.6"], "--workspace-limit is '0.6'"),
        ([LRN, "--memory-fraction", "nan"], "--memory-fraction is nan"),
        ([LRN, "--output", "."], "--output is '.'"),
    ],
)
def test_a_wrong_request_gives_its_cause_and_status_2(words, cause):
    result = bench(*words)
    assert result.exit_code == 2
    assert cause in result.stderr and not result.stdout


@pytest.mark.parametrize(("text", "count"), [("0", 0), ("100", 100), ("2k", 2048), (" 1.5 MiB", 3 << 19)])
def test_byte_counts(text, count):
    assert terminal.byte_count("limit", text) == count


def test_a_worker_that_dies_is_replaced():
    worker = processes.Worker()
    try:
        first = worker.call(os.getpid)
        with pytest.raises(BrokenProcessPool):
            worker.call(signal.raise_signal, signal.SIGTERM)
        assert worker.call(os.getpid) != first
    finally:
        worker.close()


def test_means_are_geometric_and_name_the_worst_row():
    def row(label, theirs):
        ours, peer = Entry("tapwise", 1.0, peak_bytes=10), Entry("peer", theirs, peak_bytes=10 * theirs)
        return Measurement("suite", label, "lrn", LRN, None, "step", 1e-3, 0.5, [ours], [peer])

    (section,) = sections([row("a", 8), row("b", 2)])
    assert section.ratio("peer") == (pytest.approx(4), 2, "b", 2)
    assert section.memory_fraction == (pytest.approx(0.25), 0.5, "b", 2)
    assert section.floor_share.mean == pytest.approx(0.5)

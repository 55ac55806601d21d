import json
import random
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tapwise as tw
from tapwise.bench import chart
from tapwise.bench.results import Entry, Measurement, Report
from tapwise.cli import app
from tapwise.engine import cache
from tapwise.engine.lines import Line
from tapwise.problems.parsing import parse
from tests.conformance.cases import CASES

LINE = "activation cpu x=8x100 kind=relu"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def rivals(world):
    world.add("usual", 0.02)
    world.add("quick", 0.01, workspace=1000)
    return world


def test_explain_gives_the_grounds(rivals):
    assert "Chosen: usual, by the heuristic" in run("explain", LINE)
    assert "over the limit of 10" in run("explain", *LINE.split(), "--workspace-limit", "10")
    assert not rivals.runs
    run("tune", LINE)
    assert "Chosen: quick, by the tuning cache (exhaustive search)" in run("explain", LINE)
    assert "search of 'activation float32 cpu x=8x100 kind=relu'" in run("explain", LINE.replace("100", "150"))


def test_a_log_is_a_file_to_tune(rivals, tmp_path, monkeypatch):
    log, options = tmp_path / "model.txt", {"workspace_limit": 5000, "require": {"deterministic"}}
    with monkeypatch.context() as program, tw.options(**options):
        program.setenv("TAPWISE_LOG", str(log))
        for _ in range(3):
            tw.activation(np.ones((8, 100), np.float32), "relu")
    assert log.read_text() == "activation float32 cpu x=8x100 kind=relu workspace_limit=5000 require=deterministic\n"
    assert "quick, 10.0 ms, by a search" in run("tune", "--file", log)
    assert (rivals.choice(**options), rivals.runs) == ("quick", [])
    assert "by the tuning cache" in run("tune", "--file", log)
    assert "by a search" in run("tune", "--file", log, "--again")


def test_a_file_as_people_type_it(rivals, tmp_path):
    file = tmp_path / "problems.txt"
    file.write_bytes("\ufeff# mine\r\n\r\n  Activation\tCPU  X = 8X100 KIND=ReLU  # first\r\n".encode())
    assert "[1/1] activation float32 cpu x=8x100 kind=relu: quick" in run("tune", "-f", file)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("activation cpu x=8y100 kind=relu", "x is '8y100'"),
        (f"{LINE} require=speed", "'speed'"),
        (f"{LINE} tf32=1 tf32=0", "tf32 is given twice"),
        (f"{LINE} require=vendor", "no algorithm"),
        ("activation cuda:99 x=8 kind=relu", "a GPU that PyTorch sees"),
        ("activation cpu x=1000000x1000000x1000 kind=relu", "expected it to fit"),
    ],
)
def test_a_wrong_line_is_refused_before_any_search(rivals, tmp_path, line, cause):
    file = tmp_path / "problems.txt"
    file.write_text(f"{LINE}\n\n{line}\n")
    message = run("tune", "--file", file, status=2)
    assert "problems.txt, line 3" in message and cause in message
    assert not rivals.runs


def test_entries_move_between_caches(rivals, tmp_path):
    file = tmp_path / "tuning.json"
    run("tune", LINE)
    assert "x=8x100" in run("cache", "list")
    run("cache", "export", file)
    assert json.loads(run("cache", "export")) == json.loads(file.read_text())
    assert "Deleted 1 entry" in run("cache", "clear")
    assert rivals.choice() == "usual"
    assert "Imported 1 entry" in run("cache", "import", file)
    assert rivals.choice() == "quick"


def test_format_1_opens_whole(rivals):
    file = Path(__file__).with_name("format_1.json")
    run("cache", "import", file)
    stored, again = (json.loads(text)["entries"] for text in (file.read_text(), run("cache", "export")))
    assert sorted(again, key=str) == sorted(stored, key=str)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data | {"format": 2}, "has format 2; expected format 1"),
        (lambda data: data["entries"], "has no format"),
        (lambda data: data | {"entries": [*data["entries"], {}]}, "entry 2: the entry has other fields"),
    ],
)
def test_a_wrong_export_changes_nothing(rivals, tmp_path, change, cause):
    run("tune", LINE)
    (file := tmp_path / "tuning.json").write_text(json.dumps(change(json.loads(run("cache", "export")))))
    run("cache", "clear")
    assert cause in run("cache", "import", file, status=2)
    assert not cache.entries()


def test_imported_text_stays_text(rivals, tmp_path):
    run("tune", LINE)
    data = json.loads(run("cache", "export"))
    data["entries"][0]["machine"] = "[red]\x1b[2J"
    (file := tmp_path / "tuning.json").write_text(json.dumps(data))
    run("cache", "import", file)
    assert r"[red]\x1b[2J" in run("cache", "list")


def test_info():
    report = run("info")
    assert all(part in report for part in (f"tapwise {tw.__version__}", "numba", "threads", "cache folder"))


def test_a_chart_keeps_labels_as_text(tmp_path):
    ours, peers = [Entry("tapwise", seconds=1.0)], [Entry("pytorch", seconds=2.5), Entry("numpy", failure="broke")]
    measured = Measurement("suite", r"$\bad{ <b>$", "lrn", "", "float32", "forward", 0, ours=ours, peers=peers)
    chart.draw(Report(measurements=[measured]), file := tmp_path / "ratios.svg")
    assert r"$\bad{ &lt;b&gt;$" in file.read_text() and "pytorch: mean 2.50×" in file.read_text()
    assert "--plot is" in run("bench", "lrn", "--plot", tmp_path / "ratios.doc", status=2)


@pytest.mark.parametrize("seed", range(3))
def test_a_mangled_line_is_read_or_refused(seed):
    rng = random.Random(seed)
    splinters = [*"x@:,=-#. \t019e", "", "9" * 30, "nan", "inf", "last", "true", "cuda", "\0", "é", " tf32=", "1e999"]
    for case in rng.choices(CASES, k=1000):
        text = case.line
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            text = text[:start] + rng.choice(splinters) + text[start + rng.choice([0, 1, 1, 5]) :]
        try:
            problem = parse(Line.of("", text).split()[0])
        except tw.ArgumentError:
            continue
        assert parse(str(problem)) == problem, text

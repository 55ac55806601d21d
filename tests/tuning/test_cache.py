import itertools
import json
import multiprocessing
import os
import random
import signal

import pytest

from tapwise.engine import cache, entries
from tapwise.problems.parsing import parse


@pytest.fixture
def tuned(world):
    world.add("usual", 0.02)
    world.add("quick", 0.01, workspace=1000)
    assert world.choice(search="fast") == "quick"
    return world


def test_an_entry_answers_its_own_effort_and_less(tuned):
    for effort in ("off", "fast"):
        assert (tuned.choice(search=effort), tuned.runs) == ("quick", [])
    tuned.choice(search="exhaustive")
    assert tuned.runs


@pytest.mark.parametrize(("shape", "expected"), [((5, 200), "quick"), ((17, 100), "usual"), ((800,), "usual")])
def test_an_entry_serves_nearby_sizes(tuned, shape, expected):
    assert tuned.choice(shape) == expected


def test_only_batch_and_image_size_are_free_within_a_family():
    def family(line):
        return entries.family_of(parse(f"conv_backward_data {line}"), "")

    usual = family("dy=2x8x9x9 w=8x4x3x3 x_shape=2,4,11,11")
    assert family("dy=3x8x20x7 w=8x4x3x3 x_shape=3,4,22,9") == usual
    others = [
        "dy=2x8x9x9 w=8x5x3x3 x_shape=2,5,11,11",
        "dy=2x8x9x9:last w=8x4x3x3 x_shape=2,4,11,11",
        "dy=2x8x9x9 w=8x4x3x3 x_shape=2,4,9,9 padding=1",
        "float16 dy=2x8x9x9 w=8x4x3x3 x_shape=2,4,11,11",
        "cuda dy=2x8x9x9 w=8x4x3x3 x_shape=2,4,11,11",
    ]
    assert len({usual, *map(family, others)}) == 1 + len(others)


def test_other_constraints_or_another_machine_are_a_miss(tuned, monkeypatch):
    assert tuned.choice(workspace_limit=10**6) == "usual"
    monkeypatch.setattr(entries, "machine_of", lambda device: "an abacus")
    assert tuned.choice() == "usual"


def test_a_winner_that_is_gone_gives_way_to_the_next(tuned):
    tuned.algorithms["quick"].seconds = ()
    assert tuned.choice() == "usual"


def test_any_damage_is_a_miss_or_still_a_valid_choice(tuned):
    (path,) = tuned.folder.glob("*/*.json")
    whole, rng = path.read_bytes(), random.Random(0)
    for ruin in (b"", whole[:-9], b"\xff\x00", b"[]", b"[" * 10**5, whole.replace(b"8x100", b"8x101")):
        path.write_bytes(ruin)
        assert tuned.choice() == "usual"
    for _ in range(100):
        data = json.loads(whole)
        holder = rng.choice([data, *data["timings"]])
        holder[rng.choice(list(holder))] = rng.choice([None, -1, 10**400, 1e999, True, "", "reference", [], [1], {}])
        path.write_text(json.dumps(data))
        assert tuned.choice() in ("usual", "quick")
    assert tuned.choice(search="exhaustive") == "quick"


def test_a_folder_that_cannot_be_written_costs_only_persistence(world, caplog):
    world.folder.write_text("a file, in which nobody can make a folder")
    world.add("usual", 0.02)
    world.add("quick", 0.01)
    assert world.choice(search="fast") == "quick"
    assert (world.choice(search="fast"), world.runs) == ("quick", [])
    assert "only for this process" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_are_killed_lose_no_finished_entry(tuned):
    reading, writing = os.pipe()

    def tune(worker):
        for count in itertools.count():
            # Every other problem is one that the others are writing too.
            shape = (3 ** (count // 2 % 8), 1 + worker * (count % 2), 7)
            tuned.choice(shape, search="fast")
            os.write(writing, f"{json.dumps(shape)}\n".encode())

    workers = [multiprocessing.get_context("fork").Process(target=tune, args=(k,), daemon=True) for k in range(8)]
    for worker in workers:
        worker.start()
    os.close(writing)
    with os.fdopen(reading) as reports:
        finished = []
        for worker in workers:
            finished += itertools.islice(reports, 6)
            worker.kill()
        finished += reports
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL] * 8
    assert all(tuned.choice(json.loads(shape)) == "quick" for shape in set(finished))
    assert len(cache.entries()) == len(list(tuned.folder.glob("*/*.json")))

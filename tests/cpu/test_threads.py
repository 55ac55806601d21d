import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest
import torch

import tapwise as tw
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.runtime import team
from tapwise.backends.cpu.runtime.atomics import fetch_add, pause, peek
from tests.cpu.kernels import prepare, run


@simd.routine
def _meet(task, worker, arrivals, owners, visits, expected):
    """The first tasks wait for each other, so this returns only if `expected` threads run at once."""
    fetch_add(arrivals, 1)
    while peek(arrivals) < expected:
        pause()
    owners[task] = worker
    visits[task] += 1


def meet(threads, expected, tasks=200):
    owners, visits = np.full(tasks, -1), np.zeros(tasks, np.int64)
    run(_meet, tasks, threads, arrivals=np.zeros(1, np.int64), owners=owners, visits=visits, expected=expected)
    assert np.all(visits == 1)
    assert expected <= len(set(owners)) and set(owners) <= set(range(threads))


@pytest.fixture(params=["pytorch's team", "private pool"])
def three_threads(request, monkeypatch):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    meet(2, 1)
    if request.param == "private pool":
        monkeypatch.setattr(team, "_openmp", None)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_each_task_runs_once_and_all_threads_take_part(three_threads, threads):
    meet(threads, threads)


def test_python_threads_call_at_once(three_threads):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: meet(3, 1), range(100)))


@pytest.mark.parametrize("unready", [None, ModuleType("torch")])
def test_pytorch_is_blocked_or_still_being_imported(unready, monkeypatch):
    meet(2, 1)
    monkeypatch.setattr(team, "_torch_threads", None)
    monkeypatch.setitem(sys.modules, "torch", unready)
    meet(2, 2)


def test_no_call_is_lost_while_the_pool_falls_asleep(monkeypatch):
    monkeypatch.setattr(team, "run", team._pool.run)
    for pause_microseconds in range(0, 400, 2):
        time.sleep(pause_microseconds * 1e-6)
        meet(2, 2, tasks=2)


def _layer():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((2, 16, 20, 20), (2, 18, 18, 18), (8, 16, 3, 3))]


def test_python_threads_share_a_plan(three_threads):
    x, offset, w = _layer()
    plan = tw.plan(tw.deform_conv, x, offset, w)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda power: plan(x * 2**power, offset, w) / 2**power, range(16)))
    assert all(torch.equal(result, results[0]) for result in results)


@simd.routine
def _count(task, worker, counters, steps):
    for _ in range(steps):
        fetch_add(counters + task * 16, 1)


def test_an_interrupt_arrives_after_all_threads_have_finished(three_threads):
    counters, steps = np.zeros((6, 16), np.int64), 10**6
    step, frame = prepare(_count, 6, 3, counters=counters, steps=steps)
    step(frame)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while True:
                step(frame)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert np.all(counters[:, 0] == counters[0, 0]) and counters[0, 0] % steps == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_after_calls_in_the_parent(three_threads):
    expected = tw.deform_conv(*_layer())
    meet(5, 5)

    def collate(batch):
        torch.set_num_threads(3)  # a worker starts with one
        meet(3, 3)
        return tw.deform_conv(*_layer()).numpy()

    options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork", "collate_fn": collate}
    for result in torch.utils.data.DataLoader(range(2), **options):
        np.testing.assert_array_equal(result, expected)


FIRST_IMPORT_IN_A_CHILD = """
import os, signal, sys, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sin()  # starts the OpenMP threads that the child will lack
child = os.fork()
signal.alarm(120)
from tests.cpu.test_threads import meet, team
meet(2, 2)
assert (team._openmp is not None) == bool(child), "only the parent may use PyTorch's team, and it should"
if child:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP hangs after a fork")
def test_a_forked_child_is_the_first_to_import_tapwise(pytestconfig):
    command = [sys.executable, "-c", FIRST_IMPORT_IN_A_CHILD]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""A whole run: from rows to measurements."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import tapwise as tw
from tapwise.arrays import devices
from tapwise.bench import machine, processes
from tapwise.bench.contest import Contest, Settings, describe
from tapwise.bench.models import ModelTask
from tapwise.bench.results import Entry, Measurement
from tapwise.bench.rows import Row
from tapwise.bench.workload import STEP, least_traffic
from tapwise.engine.timing import clock_for
from tapwise.errors import ArgumentError

_LEAST_JOBS = 4  # with fewer cores, starting processes costs more than compiling side by side saves
_MOST_JOBS = 16
_PROCESS_BYTES = 2 << 30  # PyTorch, its compiler and a GPU context


class Task(NamedTuple):
    row: Row
    pass_name: str

    def __str__(self) -> str:
        row = self.row
        return ", ".join(
            filter(None, (row.suite, row.label, row.workload.group(row.problem), row.dtype, self.pass_name))
        )

    @property
    def suite(self) -> str:
        return self.row.suite

    @property
    def device(self) -> str:
        return self.row.problem.device

    def contestants(self, settings: Settings) -> list[str]:
        return settings.contestants(self.row)

    def blank(self, probed: machine.Machine | None) -> Measurement:
        """All but the entries."""
        row, problem = self.row, self.row.problem
        measurement = Measurement(
            row.suite, row.label, problem.name, row.text, row.dtype, self.pass_name, row.tolerance
        )
        measurement.group = row.workload.group(problem)
        if probed:
            flops = problem.flops * (3 if self.pass_name == STEP else 1)
            traffic = least_traffic(problem, self.pass_name)
            measurement.floor_seconds = probed.floor_seconds(traffic, flops, row.product_type)
        return measurement

    def contest(self, settings: Settings) -> tuple[list[Entry], list[Entry]]:
        with tw.options(**self.row.options):
            contest = Contest(*self, settings)
            contest.run()
        return contest.ours, contest.peers


type AnyTask = Task | ModelTask


def plan(rows: Sequence[Row], passes: Sequence[str]) -> list[Task]:
    """The passes to time. Refuses at once a row that this machine cannot run."""
    tasks = [Task(row, name) for row in rows for name in row.passes if name in passes]
    if not tasks:
        raise ArgumentError(f"no row has the pass {' or '.join(passes)}; expected {' or '.join(rows[0].passes)}")
    for task in tasks:
        try:
            device = devices.checked(task.row.problem.device)
        except ArgumentError as error:
            raise ArgumentError(f"{task.row.place}: {error}") from None
        if (needed := _least_memory(task)) > (capacity := devices.capacity(device)):
            raise ArgumentError(
                f"{task.row.place}: the problem needs {needed >> 30:,} GiB with its check; "
                f"expected it to fit in the {capacity / 2**30:.1f} GiB of {device}"
            )
    return tasks


def _least_memory(task: Task) -> int:
    """The operands and a second result, then as much in float64 for the oracle; a step has gradients too."""
    problem, total = task.row.problem, 0
    for name, spec in problem.operands.items():
        low, high = spec.extent
        stored = (high - low) * spec.itemsize * (2 if name in problem.outputs else 1)
        total += stored + (8 * spec.size if task.row.tolerance else 0)
    return total * (2 if task.pass_name == STEP else 1)


def _of_rows(tasks: Sequence[AnyTask]) -> list[Task]:
    return [task for task in tasks if isinstance(task, Task)]


def default_jobs(tasks: Sequence[AnyTask]) -> int:
    """How many processes should compile ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    on_gpu = [task for task in _of_rows(tasks) if task.device != "cpu"]  # the CPU's kernels are few
    fitting = [devices.capacity(t.row.problem.device) / (_least_memory(t) + _PROCESS_BYTES) for t in on_gpu]
    jobs = int(min(cores, len(on_gpu), _MOST_JOBS, devices.capacity("cpu") / _PROCESS_BYTES, *fitting))
    return jobs if jobs >= _LEAST_JOBS else 0


class Run(contextlib.AbstractContextManager["Run"]):
    def __init__(self, tasks: Sequence[AnyTask], settings: Settings) -> None:
        self._tasks, self._settings = tasks, settings
        self._worker = processes.Worker()
        self._machines: dict[str, machine.Machine] = {}

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def compile_ahead(self, jobs: int) -> Iterator[None]:
        """Yields as each task's kernels are ready. Whatever fails here fails again when measured, and is reported."""
        with processes.pool(jobs) as pool, contextlib.suppress(BrokenProcessPool):
            for _ in as_completed([pool.submit(_rehearse, task, self._settings) for task in _of_rows(self._tasks)]):
                yield

    def probe(self) -> list[machine.Machine]:
        rows = [task.row for task in _of_rows(self._tasks)]
        for device in dict.fromkeys(task.device for task in self._tasks):
            types = {row.product_type for row in rows if row.problem.device == device and row.problem.flops}
            self._machines[device] = self._worker.call(machine.probe, device, sorted(types))
        return list(self._machines.values())

    def measure(self, task: AnyTask) -> Measurement:
        measurement = task.blank(self._machines.get(task.device))
        try:
            measurement.ours, measurement.peers = self._worker.call(_contest, task, self._settings)
        except BrokenProcessPool:
            measurement.ours = _all_failed(task, self._settings, "the process died; a kernel crashed or memory ran out")
        except Exception as cause:
            measurement.ours = _all_failed(task, self._settings, describe(cause))
        return measurement


def _rehearse(task: Task, settings: Settings) -> None:
    with tw.options(**task.row.options):
        Contest(*task, settings).rehearse()
    _release_memory(task)


def _contest(task: AnyTask, settings: Settings) -> tuple[list[Entry], list[Entry]]:
    """Raises only if this process should be replaced."""
    try:
        return task.contest(settings)
    except Exception as cause:
        try:
            clock_for(task.device).wait()
        except RuntimeError:
            raise RuntimeError(str(cause)) from None
        return _all_failed(task, settings, f"the row could not be set up or checked: {describe(cause)}"), []


def _release_memory(task: Task) -> None:
    if task.row.problem.device != "cpu":
        import torch

        gc.collect()
        torch.cuda.empty_cache()


def _all_failed(task: AnyTask, settings: Settings, why: str) -> list[Entry]:
    return [Entry(name, failure=why) for name in task.contestants(settings)]

"""Setting memory to zero."""

from collections.abc import Iterable

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch
from tapwise.backends.schedule import Schedule
from tapwise.problems.clear import Clear

TASK_BYTES = 256 << 10


@simd.routine
def _fill(task, worker, dst, size, LANES):
    start = task * TASK_BYTES
    stop = simd.minimum(start + TASK_BYTES, size)
    whole = stop - (stop - start) % LANES
    for i in range(start, whole, LANES):
        simd.store(dst, i, simd.zeros(dst, LANES))
    for i in range(whole, stop):
        dst[i] = 0


class Fill(Solver[Clear, None]):
    def configs(self, problem: Clear, target: Target) -> Iterable[None]:
        return [None]

    def attributes(self, problem: Clear, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Clear, config: None, schedule: Schedule) -> None:
        size = problem.dst.nbytes
        dst = schedule["dst"].restride([size], [1], "uint8")
        lanes = Constant(isa_of(schedule.target).vector_bytes)
        launch(schedule, _fill, -(-size // TASK_BYTES), size, dst=dst, size=size, LANES=lanes)

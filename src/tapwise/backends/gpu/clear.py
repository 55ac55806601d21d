"""Setting memory to zero."""

from collections.abc import Iterable

import triton
import triton.language as tl

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.gpu.indexing import program_index
from tapwise.backends.gpu.launch import launch, needs_wide_indices
from tapwise.backends.schedule import Schedule
from tapwise.problems.clear import Clear

BLOCK_BYTES = 8192  # four of the widest stores for each of 128 threads


class Fill(Solver[Clear, None]):
    """Works on bytes, so one kernel serves every type."""

    def configs(self, problem: Clear, target: Target) -> Iterable[None]:
        return [None]

    def attributes(self, problem: Clear, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Clear, config: None, schedule: Schedule) -> None:
        size = problem.dst.nbytes
        dst = schedule["dst"].restride([size], [1], "int8")
        wide = needs_wide_indices([dst.spec])
        launch(schedule, fill_zeros, [triton.cdiv(size, BLOCK_BYTES)], dst=dst, size=size, BLOCK=BLOCK_BYTES, WIDE=wide)


@triton.jit
def fill_zeros(dst, size, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    start = program_index(WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:
        tl.store(dst + index, 0)  # without a mask, the stores are wide whatever the size
    else:
        tl.store(dst + index, 0, index < size)

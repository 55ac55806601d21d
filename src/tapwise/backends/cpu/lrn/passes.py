"""The two algorithms: they choose a memory order, cut tiles and claim buffers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch, worker_count
from tapwise.backends.cpu.lrn import kernels
from tapwise.backends.cpu.lrn.grid import count_tiles, cut_tiles, grid_of, mirror, spans_rows_only
from tapwise.backends.schedule import Schedule
from tapwise.problems import dtypes
from tapwise.problems.lrn import Lrn, LrnBackward
from tapwise.problems.problem import OVERWRITE
from tapwise.problems.spec import channels_last

Order = tuple[int, ...]

TASKS_PER_WORKER = 8
WORK_PER_ELEMENT = 16  # bytes that could be moved in the time that one sweep takes
#: The power is a long chain of dependent steps, and four chains at once are 15% faster than two.
REGISTERS, MOST_VECTOR_BYTES = 4, 128


def _lanes(problem: Lrn | LrnBackward, target: Target) -> int:
    vector_bytes = min(MOST_VECTOR_BYTES, REGISTERS * isa_of(target).vector_bytes)
    return vector_bytes // dtypes.ITEMSIZE[dtypes.accumulator(problem.x.dtype)]


class _Tiled:
    """What both passes prepare. `sweeps` is how many window sums follow each other."""

    def __init__(self, problem: Lrn | LrnBackward, order: Order, schedule: Schedule, sweeps: int) -> None:
        self.problem, self.order, self.schedule, self.sweeps = problem, order, schedule, sweeps
        self.wide = dtypes.accumulator(problem.x.dtype)
        self.lanes = _lanes(problem, schedule.target)
        self.grid = cut_tiles(grid_of(problem.x.shape, order, problem.norm), self.lanes)
        self.tasks = min(count_tiles(self.grid), TASKS_PER_WORKER * schedule.target.workers)
        self.work = problem.x.size * sweeps * WORK_PER_ELEMENT

    def buffer(self, margin: int = 0) -> kernels.Buffer:
        """For the largest box that is swept. Rows have `margin` on each side, and room for a vector to run over."""
        planes, rows, columns = (
            dimension.covered(self.sweeps - 1) for dimension in (self.grid.planes, self.grid.rows, self.grid.columns)
        )
        lead = margin + -margin % self.lanes
        pitch = lead + columns + margin + self.lanes
        pitch += -pitch % self.lanes
        workers, share = worker_count(self.schedule.target, self.tasks, self.work), planes * rows * pitch
        return kernels.Buffer(self.schedule.scratch([workers, share], self.wide).shift(lead), pitch, share)

    def run(self, kernel: Any, **arguments: Any) -> None:
        problem, norm, order, schedule = self.problem, self.problem.norm, self.order, self.schedule
        (name,) = problem.outputs
        result = out = schedule[name]
        blend, later_blend = problem.blend, OVERWRITE
        if not out.spec.same_layout(out.spec.dense(order=order)):
            if blend.existing:
                blend, later_blend = OVERWRITE, blend
            result = schedule.scratch(out.spec.shape, out.spec.dtype if later_blend == OVERWRITE else self.wide, order)
        number = float if self.wide == "float64" else np.float32
        with np.errstate(over="ignore"):
            factors = [number(f) for f in (norm.k, norm.scale, -norm.beta, -2 * norm.scale * norm.beta, *blend)]
        reach = max(self.grid.columns.before, self.grid.columns.after)
        arguments |= {name: schedule.staged_input(schedule[name], problem.x.dtype, order) for name in problem.inputs}
        launch(
            schedule,
            kernel,
            self.tasks,
            self.work,
            **arguments,
            **{name: result},
            partial=None if spans_rows_only(norm, order) else self.buffer(reach),
            grid=self.grid,
            tiles=count_tiles(self.grid),
            tasks=self.tasks,
            factors=kernels.Factors(*factors),
            LANES=Constant(self.lanes),
        )
        if result is not out:
            schedule.copy(result, out, later_blend)


class _Pass[PassT: (Lrn, LrnBackward)](Solver[PassT, Order]):
    """The configuration is the memory order to work in. Operands that are not dense in it are copied."""

    def configs(self, problem: PassT, target: Target) -> Iterable[Order]:
        x = problem.x
        orders = sorted((tuple(range(x.ndim)), channels_last(x.ndim)), key=lambda order: order != x.image_order)
        own, other = (grid_of(x.shape, order, problem.norm).columns.size for order in orders)
        # Rows shorter than a vector cost twice as much as changing the memory order and back.
        return orders[::-1] if own < _lanes(problem, target) <= other else orders

    def attributes(self, problem: PassT, config: Order) -> frozenset[str]:
        return REPRODUCIBLE


class Forward(_Pass[Lrn]):
    def schedule(self, problem: Lrn, config: Order, schedule: Schedule) -> None:
        _Tiled(problem, config, schedule, sweeps=1).run(kernels.forward)


class Backward(_Pass[LrnBackward]):
    def schedule(self, problem: LrnBackward, config: Order, schedule: Schedule) -> None:
        tiled = _Tiled(problem, config, schedule, sweeps=2)
        tiled.run(kernels.backward, direct=tiled.buffer(), terms=tiled.buffer(), mirrored=mirror(tiled.grid))

"""A pass as the algorithms that multiply see it: three spatial axes, whose outputs are divided into boxes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tapwise.backends.algorithm import Target
from tapwise.backends.conv import lifted, lifted_window, oriented
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.isa import Isa, isa_of
from tapwise.backends.cpu.launch import worker_count
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.conv import Conv, ConvPass, ConvSizes
from tapwise.problems.window import Window

Shape = tuple[int, ...]  # samples, planes, rows, columns

FLOPS_PER_BYTE = 8  # the arithmetic that takes as long as moving a byte
TASKS_PER_THREAD = 8  # so that a thread that falls behind delays the call by little
PARTS_BYTES = 1 << 20  # of partial sums for each thread, beyond those that keep all threads busy


@dataclass(frozen=True)
class Layer:
    """A 1x1 layer has all its positions in one row, if its arrays allow that."""

    problem: ConvPass
    sizes: ConvSizes
    isa: Isa
    dtype: str  # of the sums
    lanes: int

    @classmethod
    def of(cls, problem: ConvPass, target: Target) -> Self:
        window, pixels = problem.sizes.window, problem.sizes.pixels
        images = (spec for name, spec in problem.operands.items() if name in problem.images)
        pointwise = window.taps == 1 and window.image == window.padded == window.output
        if pointwise and all(spec.reshape(*spec.shape[:2], pixels) for spec in images):
            window = Window((pixels,), (1,), (1,), (1,), (0,), (0,))
        isa, dtype = isa_of(target), dtypes.accumulator(problem.dtype)
        return cls(problem, replace(problem.sizes, window=lifted_window(window, 3)), isa, dtype, isa.lanes(dtype))

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def has_adjacent_channels(self) -> bool:
        """Whether any image is channels last."""
        images = (spec for name, spec in self.problem.operands.items() if name in self.problem.images)
        return any(spec.strides[1] == 1 and spec.shape[1] > 1 for spec in images)

    @property
    def work(self) -> int:
        sizes = self.sizes
        elements = sum(map(math.prod, (sizes.x_shape, sizes.w_shape, sizes.y_shape)))
        return sizes.product_flops // FLOPS_PER_BYTE + elements * self.itemsize

    def x_view(self, view: View) -> View:
        return view.reshape(*self.sizes.x_shape)

    def y_view(self, view: View) -> View:
        return view.reshape(*self.sizes.y_shape)

    def w_view(self, view: View) -> View:
        return lifted(oriented(view, self.problem), 3)

    def epilogue(self, schedule: Schedule, problem: Conv) -> Epilogue:
        y, residual = self.y_view(schedule["y"]), schedule.get("residual")
        residual = residual and self.y_view(residual)
        return Epilogue.create(schedule, y, schedule.get("bias"), residual, problem.activation, problem.blend)

    def part_count(self, target: Target, shares: int, boxes: int) -> int:
        """For backward-filter: into how many parts to divide the boxes, if `shares` tasks divide the weights."""
        workers = worker_count(target, shares * boxes, self.work)
        affordable = PARTS_BYTES * workers // (math.prod(self.sizes.w_shape) * self.itemsize)
        wanted = 1 if workers == 1 else -(-TASKS_PER_THREAD * workers // shares)
        most = min(boxes, max(-(-workers // shares), min(affordable, wanted)))
        return min(range(most, most // 2, -1), key=lambda parts: -(-parts * shares // workers) * -(-boxes // parts))


def even_part(size: int, most: int) -> int:
    """The length of the fewest, nearly equal parts that are no longer than `most`."""
    return -(-size // -(-size // most))


def rounds(tasks: int, workers: int) -> float:
    """Threads seldom keep step, so half a task is lost at the end even if they divide evenly."""
    return max(-(-tasks // workers), tasks / workers + 0.5 * (workers > 1))


class Grid(NamedTuple):
    box: Shape
    counts: Shape


@simd.routine
def corner_of(grid, index):
    """The first output position of a box."""
    box, counts = grid
    rows = index // counts[3]
    planes = rows // counts[2]
    return (
        planes // counts[1] * box[0],
        planes % counts[1] * box[1],
        rows % counts[2] * box[2],
        index % counts[3] * box[3],
    )

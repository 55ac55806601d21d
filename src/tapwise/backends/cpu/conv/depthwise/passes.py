"""The algorithms for the three passes."""

import math

from tapwise.backends.algorithm import DETERMINISTIC, REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.conv import oriented
from tapwise.backends.cpu.conv.depthwise import kernels
from tapwise.backends.cpu.conv.depthwise.division import Pass
from tapwise.backends.cpu.conv.depthwise.strips import Clamp
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import WORK_PER_THREAD, launch, worker_count
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.activation import Activation
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

TASKS_PER_WORKER = 4  # so that a thread that starts late holds nobody up
FILTER_TASKS = 32  # a constant, so that the bits of `dw` do not depend on the number of threads


class _Depthwise[PassT: ConvPass](Solver[PassT, None]):
    def configs(self, problem: PassT, target: Target) -> list[None]:
        if problem.sizes.group_inputs != 1:
            raise Declined(f"its groups have {problem.sizes.group_inputs} input channels each, not 1")
        return [None]

    def attributes(self, problem: PassT, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def favours(self, problem: PassT, config: None, target: Target) -> bool:
        """Direct convolution, whose lanes are columns, draws level where a quarter of a lone vector is idle."""
        sizes, lanes = problem.sizes, isa_of(target).lanes(dtypes.accumulator(problem.dtype))
        channels = sizes.in_channels if isinstance(problem, ConvBackwardData) else sizes.out_channels
        return sizes.groups > 1 and 4 * channels >= 3 * lanes


class Forward(_Depthwise[Conv]):
    def schedule(self, problem: Conv, config: None, schedule: Schedule) -> None:
        _correlate(schedule, problem, schedule["x"], schedule["y"], problem.activation)


class BackwardData(_Depthwise[ConvBackwardData]):
    def schedule(self, problem: ConvBackwardData, config: None, schedule: Schedule) -> None:
        _correlate(schedule, problem, schedule["dy"], schedule["dx"], None)


class BackwardFilter(_Depthwise[ConvBackwardFilter]):
    """Each task sums some positions for a block of channels, `dbias` included. A second step adds them up."""

    def attributes(self, problem: ConvBackwardFilter, config: None) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: None, schedule: Schedule) -> None:
        x, dy, sizes, work = schedule["x"], schedule["dy"], problem.sizes, _work(problem)
        layer = Pass.of(problem, isa_of(schedule.target), x, dy, plain=True)
        wanted = max(1, min(FILTER_TASKS, math.isqrt(work // WORK_PER_THREAD)))  # each has totals to clear and add
        size = layer.box_size(wanted)
        boxes, lanes = layer.boxes(size), layer.lanes
        parts = min(-(-wanted // boxes.channel_blocks), sizes.batch * boxes.per_block)
        tasks = parts * boxes.channel_blocks
        scratch = layer.claim_scratch(schedule, size, worker_count(schedule.target, tasks, work))
        part_pitch = boxes.channel_blocks * size.vectors * scratch.taps_pitch
        totals = schedule.scratch((parts * part_pitch + lanes,), "float64")
        launch(
            *(schedule, kernels.sum_taps, tasks, work),
            x=Image.of(x),
            dy=Image.of(dy),
            totals=totals,
            parts=parts,
            samples=sizes.batch,
            boxes=boxes,
            scratch=scratch,
            shape=layer.shape,
        )
        results = [(_as_image(oriented(schedule["dw"], problem)), boxes.kernel, totals)]
        if dbias := schedule.get("dbias"):
            results.append((dbias.reshape(1, sizes.out_channels, 1), (1, 1, 1), totals.shift(layer.taps * lanes)))
        for result, kernel, first in results:
            launch(
                *(schedule, kernels.sum_parts, layer.whole.vectors, parts * result.spec.size * totals.spec.itemsize),
                totals=first,
                parts=parts,
                part_pitch=part_pitch,
                vector_pitch=scratch.taps_pitch,
                channels=sizes.out_channels,
                overlaps=boxes.overlaps,
                kernel=kernel,
                epilogue=Epilogue.create(schedule, result, blend=problem.blend),
                LANES=layer.shape.LANES,
            )


def _correlate(
    schedule: Schedule, problem: ConvPass, source: View, target: View, activation: Activation | None
) -> None:
    epilogue = Epilogue.create(
        schedule, target, schedule.get("bias"), schedule.get("residual"), activation, problem.blend
    )
    plain, work = epilogue.is_plain, _work(problem)
    workers = worker_count(schedule.target, schedule.target.workers, work)
    wanted = TASKS_PER_WORKER * workers if workers > 1 else 1
    layer = Pass.of(problem, isa_of(schedule.target), source, target, plain)
    size = layer.box_size(wanted)
    boxes = layer.boxes(size)
    box_count = problem.sizes.batch * boxes.channel_blocks * boxes.per_block
    tasks = min(box_count, 2 * wanted)
    launch(
        *(schedule, kernels.correlate, tasks, work),
        source=Image.of(source),
        w=Image.of(_as_image(oriented(schedule["w"], problem))),
        epilogue=epilogue,
        clamp=Clamp(plain and bool(epilogue.floor > -math.inf), epilogue.floor, epilogue.ceiling),
        boxes=boxes,
        box_count=box_count,
        tasks=tasks,
        scratch=layer.claim_scratch(schedule, size, workers),
        shape=layer.shape,
    )


def _as_image(weights: View) -> View:
    """One sample, with the filters as its channels."""
    return weights.permute(1, 0, *range(2, weights.spec.ndim))


def _work(problem: ConvPass) -> int:
    """Bytes moved, or their equal in time: a core moves one in the time of about four operations."""
    sizes = problem.sizes
    return dtypes.ITEMSIZE[problem.dtype] * (math.prod(sizes.x_shape) + math.prod(sizes.y_shape)) + problem.flops // 4

"""Stores the matrix that `implicit` only gathers, a chunk at a time, and then multiplies it.

That pays where gathering is slow and would be done again for each tile of outputs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import DETERMINISTIC, Declined, Solver, Target
from tapwise.backends.conv import AsForward, oriented
from tapwise.backends.gpu import chunking, weights
from tapwise.backends.gpu.conv import implicit, windows
from tapwise.backends.gpu.indexing import program_index
from tapwise.backends.gpu.launch import launch
from tapwise.backends.gpu.matmul import Tiling
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv, ConvBackwardFilter
from tapwise.problems.spec import channels_last
from tapwise.problems.window import Window

_BLOCK = 64  # rows and columns that a program stores


class Config(NamedTuple):
    images: int  # in a chunk
    rows: int  # of the outermost output axis, in a chunk
    tiling: Tiling
    splits: int = 1  # of the weight gradient's sum over positions


class _Chunk(NamedTuple):
    first_image: int
    top: int
    columns: View  # (images, groups × taps × inputs of a group, *output), channels last

    def of(self, view: View) -> View:
        """This chunk's part of an array of the output's size."""
        images, _, rows, *_ = self.columns.spec.shape
        return view.narrow(0, self.first_image, images).narrow(2, self.top, rows)


def _cuts(problem: Conv | ConvBackwardFilter) -> Iterator[tuple[int, int, int]]:
    """(images, rows, positions) of ever smaller chunks."""
    if windows.is_pointwise(problem):
        raise Declined("the input is that matrix already")
    sizes = problem.sizes
    for images, rows in chunking.column_cuts(sizes, problem.dtype):
        yield images, rows, images * rows * sizes.pixels // sizes.window.output[0]


def _gathers_slowly(problem: Conv | ConvBackwardFilter) -> bool:
    return windows.slots_of(problem) % 4 != 0 and problem.sizes.group_outputs > 128


def _chunks(schedule: Schedule, problem: Conv | ConvBackwardFilter, config: Config) -> Iterator[_Chunk]:
    """Stores each chunk's columns. Scratch memory claimed for a chunk is released after it."""
    sizes, (height, *rest) = problem.sizes, problem.sizes.window.output
    for first in range(0, sizes.batch, config.images):
        images = min(config.images, sizes.batch - first)
        with schedule.scope():
            part = replace(problem, sizes=replace(sizes, batch=images))
            largest = problem.x.dense((images, sizes.in_channels * sizes.window.taps, config.rows, *rest))
            arguments = windows.arguments(schedule, part, schedule["x"].narrow(0, first, images), largest)
            layer, axes = arguments["LAYER"], arguments["geometry"]
            for top in range(0, height, config.rows):
                rows = min(config.rows, height - top)
                shape = (*largest.shape[:2], rows, *rest)
                with schedule.scope():
                    columns = schedule.scratch(shape, problem.dtype, channels_last(len(shape)))
                    positions = columns.spec.size // shape[1]
                    launch(
                        schedule,
                        _store_columns,
                        [triton.cdiv(positions, _BLOCK) * triton.cdiv(layer.depth, _BLOCK) * layer.groups],
                        x=arguments["x"],
                        columns=columns,
                        geometry=(*axes[:-1], axes[-1].band(top, rows)),
                        rows=positions,
                        LAYER=layer,
                        BLOCK=_BLOCK,
                    )
                    yield _Chunk(first, top, columns)


class Forward(Solver[Conv, Config]):
    def configs(self, problem: Conv, target: Target) -> Iterator[Config]:
        sizes = problem.sizes
        product = sizes.group_outputs, sizes.window.taps * sizes.group_inputs, problem.dtype, target, sizes.groups
        return (Config(images, rows, Tiling.of(positions, *product)) for images, rows, positions in _cuts(problem))

    def attributes(self, problem: Conv, config: Config) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: Conv, config: Config, target: Target) -> bool:
        return _gathers_slowly(problem)

    def schedule(self, problem: Conv, config: Config, schedule: Schedule) -> None:
        """The product is a pointwise convolution of the columns, which brings the epilogue."""
        sizes, bias, residual = problem.sizes, schedule.get("bias"), schedule.get("residual")
        ones, zeros = (1,) * sizes.window.rank, (0,) * sizes.window.rank
        w = weights.packed(schedule, oriented(schedule["w"], problem), 1, problem.dtype)
        w = w.reshape(*w.spec.shape[1:], *ones)
        for chunk in _chunks(schedule, problem, config):
            x, y, added = chunk.columns, chunk.of(schedule["y"]), residual and chunk.of(residual)
            images, channels, *output = x.spec.shape
            window = Window(tuple(output), ones, ones, ones, zeros, zeros)
            part_sizes = replace(sizes, batch=images, in_channels=channels, window=window)
            specs = x.spec, w.spec, problem.bias, added.spec if added else None, y.spec
            part = Conv(*specs, part_sizes, activation=problem.activation, blend=problem.blend)
            schedule.delegate(part, implicit.Forward(), config.tiling, x=x, w=w, bias=bias, residual=added, y=y)


class BackwardData(AsForward):
    forward = Forward()


class BackwardFilter(Solver[ConvBackwardFilter, Config]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterator[Config]:
        sizes = problem.sizes
        result = sizes.group_outputs, sizes.window.taps * sizes.group_inputs
        for images, rows, positions in _cuts(problem):
            yield Config(images, rows, *Tiling.split(*result, positions, problem.dtype, target, sizes.groups))

    def attributes(self, problem: ConvBackwardFilter, config: Config) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: ConvBackwardFilter, config: Config, target: Target) -> bool:
        return _gathers_slowly(problem)

    def schedule(self, problem: ConvBackwardFilter, config: Config, schedule: Schedule) -> None:
        groups, order = problem.sizes.groups, channels_last(problem.dy.ndim)

        def by_group(image: View) -> View:
            """(groups, positions, channels of a group)."""
            channels = image.spec.shape[1]
            matrix = schedule.staged_input(image, problem.dtype, order).permute(*order)
            return matrix.reshape(image.spec.size // channels, groups, channels // groups).permute(1, 0, 2)

        weights.bias_gradient(schedule, schedule["dy"], schedule.get("dbias"), problem.blend)
        with weights.partial_gradients(schedule, oriented(schedule["dw"], problem), config.splits, problem.blend) as dw:
            for index, chunk in enumerate(_chunks(schedule, problem, config)):
                dy, columns = by_group(chunk.of(schedule["dy"])), by_group(chunk.columns)
                weights.add_product(schedule, dy, columns, dw, config.tiling, accumulate=index > 0)


@triton.jit
def _store_columns(x, columns, geometry, rows, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    BLOCKS: tl.constexpr = (LAYER.depth + BLOCK - 1) // BLOCK
    program = program_index(LAYER.wide)
    start, group = program % BLOCKS * BLOCK, program // BLOCKS % LAYER.groups
    row = program // (BLOCKS * LAYER.groups) * BLOCK + tl.arange(0, BLOCK)
    values = windows.gather(x, geometry, row, rows, group, start, LAYER, False, BLOCK)
    windows.store_unpadded(columns, values, row * LAYER.groups + group, row < rows, start, LAYER)

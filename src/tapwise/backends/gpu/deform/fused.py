"""The algorithm that never stores a sample. It needs the least workspace and the fewest launches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tapwise.backends.algorithm import DETERMINISTIC, REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.gpu import chunking, weights
from tapwise.backends.gpu.deform import chunks, fused_kernels
from tapwise.backends.gpu.deform.sampler import Tile
from tapwise.backends.gpu.matmul import tile_side
from tapwise.backends.schedule import Schedule
from tapwise.problems import dtypes
from tapwise.problems.deform import DeformConv, DeformConvBackward, DeformSizes


class ForwardConfig(NamedTuple):
    images: int  # in a chunk
    tile: Tile


class BackwardConfig(NamedTuple):
    images: int
    data: Tile
    filter: Tile
    splits: int  # of the sum over positions


def most_outputs(dtype: str) -> int:
    """The output channels whose sums one program can keep in registers."""
    return 64 if dtype == "float64" else 128


def _registers(dtype: str) -> int:
    """With 168, three programs of four warps share a multiprocessor. Wider types would spill."""
    return 168 if dtypes.ITEMSIZE[dtype] == 2 else 255


def _shared_length(sizes: DeformSizes) -> int:
    """The longest runs of channels that lie in one weight group and one offset group."""
    return math.gcd(sizes.group_inputs, sizes.offset_channels)


def _spans(sizes: DeformSizes, tile: Tile) -> int:
    return -(-sizes.group_inputs // (tile.segments * tile.length))


def _filter_programs(sizes: DeformSizes, tile: Tile) -> int:
    blocks = _spans(sizes, tile) * -(-tile.length // tile.channels)
    return sizes.groups * -(-sizes.group_outputs // tile.outputs) * blocks * sizes.window.taps


class Forward(Solver[DeformConv, ForwardConfig]):
    def configs(self, problem: DeformConv, target: Target) -> Iterator[ForwardConfig]:
        chunks.check_rank(problem)
        sizes, itemsize = problem.sizes, dtypes.ITEMSIZE[problem.product]
        depth, length = tile_side(sizes.group_inputs, 128 // itemsize), _shared_length(sizes)
        length = depth if length % depth == 0 else length  # a cache line of each pixel at a time keeps a tile in L1
        outputs = tile_side(sizes.group_outputs, most_outputs(problem.product))
        tiles = [Tile.of(64, depth, length, outputs, registers=_registers(problem.product))]
        if itemsize == 2 and outputs <= 64:  # few sums leave the registers for twice the warps, which share the weights
            tiles.insert(0, Tile.of(128, depth, length, outputs, warps=8, registers=128))
        return (ForwardConfig(images, tile) for images in chunking.image_counts(sizes) for tile in tiles)

    def attributes(self, problem: DeformConv, config: ForwardConfig) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: DeformConv, config: ForwardConfig, schedule: Schedule) -> None:
        sizes, tile, bias = problem.sizes, config.tile, schedule.get("bias")
        w = weights.packed(schedule, schedule["w"], problem.sizes.groups, problem.product)
        for chunk in chunks.image_chunks(schedule, problem, config.images):
            programs = -(-chunk.positions // tile.positions) * sizes.groups * -(-sizes.group_outputs // tile.outputs)
            with chunks.planar_output(schedule, chunk.whole_images("y"), problem.blend) as y:
                chunk.launch(
                    fused_kernels.forward,
                    (programs,),
                    tile,
                    w=w,
                    bias=bias,
                    bias_stride=bias and bias.spec.strides[0],
                    y=y,
                    **chunks.result_layout("y", y),
                )


class Backward(Solver[DeformConvBackward, BackwardConfig]):
    def configs(self, problem: DeformConvBackward, target: Target) -> Iterator[BackwardConfig]:
        chunks.check_rank(problem)
        sizes, itemsize = problem.sizes, dtypes.ITEMSIZE[problem.product]
        if problem.wants_data and sizes.group_inputs % sizes.offset_channels:
            raise Declined("an offset group spans several weight groups")
        depth, registers = tile_side(sizes.group_inputs, 128 // itemsize), _registers(problem.product)
        data = Tile.of(
            64, depth, sizes.offset_channels, tile_side(sizes.group_outputs, 128 // itemsize), warps=8, registers=128
        )
        outputs = tile_side(sizes.group_outputs, most_outputs(problem.product))
        filter_tile = Tile.of(128 // itemsize, depth, _shared_length(sizes), outputs, strip=0, registers=registers)
        tiles = -(-sizes.batch * sizes.pixels // filter_tile.positions)
        most_splits = max(1, min(3 * target.workers // _filter_programs(sizes, filter_tile), tiles // 4))
        for images in chunking.image_counts(sizes):
            for splits in dict.fromkeys((most_splits, -(-most_splits // 3))):
                yield BackwardConfig(images, data, filter_tile, splits)

    def attributes(self, problem: DeformConvBackward, config: BackwardConfig) -> frozenset[str]:
        return frozenset() if problem.dx else frozenset({DETERMINISTIC})

    def schedule(self, problem: DeformConvBackward, config: BackwardConfig, schedule: Schedule) -> None:
        sizes = problem.sizes
        with chunks.weight_operands(schedule, problem, config.splits) as (w, dw, dbias):
            for chunk in chunks.image_chunks(schedule, problem, config.images):
                dy = chunk.dy()
                weights.add_bias_gradient(schedule, dy, dbias, accumulate=not chunk.is_first)
                if dw is not None:
                    chunk.launch(
                        fused_kernels.backward_filter,
                        (_filter_programs(sizes, config.filter), config.splits),
                        config.filter,
                        dy=dy,
                        partials=dw,
                        tiles=-(-chunk.positions // config.filter.positions),
                        accumulate=int(not chunk.is_first),
                    )
                if problem.wants_data:
                    tiles = -(-chunk.positions // config.data.positions)
                    programs = tiles * sizes.groups * _spans(sizes, config.data) * sizes.window.taps
                    with chunk.scattered_dx(problem.dx is not None) as dx, chunk.point_gradients() as gradients:
                        chunk.launch(
                            fused_kernels.backward_data, (programs,), config.data, w=w, dy=dy, dx=dx, **gradients
                        )

"""The algorithm that stores the samples of a chunk as a matrix, and multiplies that at full tensor-core speed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.gpu import weights
from tapwise.backends.gpu.deform import binning, chunks, columns_kernels
from tapwise.backends.gpu.deform.binning import BinTile
from tapwise.backends.gpu.deform.chunks import Chunk, Deform
from tapwise.backends.gpu.deform.sampler import Tile
from tapwise.backends.gpu.matmul import Tiling, matmul, tile_side
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.deform import DeformConv, DeformConvBackward

_MOST_COLUMN_BYTES = 256 << 20


class Config(NamedTuple):
    images: int  # in a chunk
    rows: int  # of output, in a chunk
    tile: Tile
    taps: int  # that one program samples
    splits: int = 1  # of the weight gradient's sum over positions
    bins: BinTile | None = None  # None scatters the input's gradient with atomics
    product: Tiling | None = None
    filter: Tiling | None = None


def _cuts(problem: Deform) -> list[tuple[int, int]]:
    chunks.check_rank(problem)
    sizes = problem.sizes
    row_bytes = sizes.window.output[1] * sizes.in_channels * sizes.window.taps * dtypes.ITEMSIZE[problem.product]
    cuts = list(chunks.cuts(sizes))
    return [(images, rows) for images, rows in cuts if images * rows * row_bytes <= _MOST_COLUMN_BYTES] or cuts[-1:]


def _tile(problem: Deform) -> Tile:
    depth = min(1 << (problem.sizes.in_channels - 1).bit_length(), 128 // dtypes.ITEMSIZE[problem.product])
    return Tile.of(32, depth, problem.sizes.offset_channels)


def _columns(chunk: Chunk) -> View:
    """Scratch memory as (groups, positions, taps × inputs of a group)."""
    sizes = chunk.problem.sizes
    shape = (sizes.groups, chunk.positions, sizes.window.taps * sizes.group_inputs)
    return chunk.schedule.scratch(shape, chunk.problem.product, order=(1, 0, 2))


def _sample(chunk: Chunk, config: Config, **arguments: Any) -> None:
    sizes, tile = chunk.problem.sizes, config.tile
    spans = -(-sizes.in_channels // (tile.segments * tile.length))
    programs = -(-chunk.positions // tile.positions) * spans * (sizes.window.taps // config.taps)
    absent = dict.fromkeys(("columns", "dcolumns", "dx", "doffset", "dmask", "doffset_strides", "dmask_strides"))
    chunk.launch(columns_kernels.sample, (programs,), tile, TAPS=config.taps, **absent | arguments)


class Forward(Solver[DeformConv, Config]):
    def configs(self, problem: DeformConv, target: Target) -> Iterator[Config]:
        return (Config(images, rows, _tile(problem), problem.sizes.window.taps) for images, rows in _cuts(problem))

    def attributes(self, problem: DeformConv, config: Config) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: DeformConv, config: Config, target: Target) -> bool:
        return problem.sizes.group_outputs > 128 or problem.sizes.group_inputs < 16

    def schedule(self, problem: DeformConv, config: Config, schedule: Schedule) -> None:
        sizes, bias = problem.sizes, schedule.get("bias")
        by_group = (sizes.groups, sizes.group_outputs)
        w = weights.packed(schedule, schedule["w"], problem.sizes.groups, problem.product).permute(0, 2, 1)
        for images in chunks.image_chunks(schedule, problem, config.images):
            for chunk in images.bands(config.rows):
                columns = _columns(chunk)
                _sample(chunk, config, columns=columns)
                band = chunk.whole_images("y").narrow(2, chunk.top, chunk.rows)
                with chunks.planar_output(schedule, band, problem.blend) as y:
                    y = y.reshape(chunk.images, *by_group, y.spec.shape[2]).permute(1, 0, 3, 2)
                    matmul(schedule, columns, w, y, bias and bias.reshape(*by_group), tiling=config.product)


class Backward(Solver[DeformConvBackward, Config]):
    def configs(self, problem: DeformConvBackward, target: Target) -> Iterator[Config]:
        sizes, itemsize = problem.sizes, dtypes.ITEMSIZE[problem.product]
        for images, rows in _cuts(problem):
            positions = images * rows * sizes.window.output[1]
            tiles = sizes.groups * -(-sizes.group_outputs // 128) * -(-sizes.window.taps * sizes.group_inputs // 128)
            splits = max(1, min(2 * target.workers // tiles, positions // 256))
            samples = positions * sizes.offset_groups * sizes.window.taps
            can_bin = rows == sizes.window.output[0] and samples <= binning.MOST_SAMPLES
            bins = BinTile(128 // itemsize, tile_side(sizes.offset_channels, 256 // itemsize), 4, 2)
            config = Config(images, rows, _tile(problem), sizes.window.taps, splits)
            if problem.dx and can_bin and sizes.offset_channels >= 16:
                yield config._replace(bins=bins)
            yield config

    def attributes(self, problem: DeformConvBackward, config: Config) -> frozenset[str]:
        return frozenset() if problem.dx else frozenset({DETERMINISTIC})  # a bin's order varies from run to run

    def schedule(self, problem: DeformConvBackward, config: Config, schedule: Schedule) -> None:
        w = weights.packed(schedule, schedule["w"], problem.sizes.groups, problem.product) if problem.wants_data else None
        with (
            weights.partial_gradients(schedule, schedule.get("dw"), config.splits, problem.blend) as dw,
            weights.partial_bias_gradients(schedule, schedule.get("dbias"), problem.blend) as dbias,
        ):
            for images in chunks.image_chunks(schedule, problem, config.images):
                with images.scattered_dx(problem.dx is not None and config.bins is None) as dx:
                    for chunk in images.bands(config.rows):
                        dy = chunk.dy()
                        weights.add_bias_gradient(schedule, dy, dbias, accumulate=not chunk.is_first)
                        if w or dw:
                            _schedule_chunk(chunk, config, dy, w, dx, dw)


def _schedule_chunk(chunk: Chunk, config: Config, dy: View, w: View | None, dx: View | None, dw: View | None) -> None:
    """One matrix holds first the samples' gradients, for the data's, and then the samples, for the weights'."""
    schedule, sizes, blend = chunk.schedule, chunk.problem.sizes, chunk.problem.blend
    columns = _columns(chunk)
    groups, positions, depth = columns.spec.shape
    dy = dy.reshape(positions, groups, sizes.group_outputs).permute(1, 0, 2)
    if w is not None:
        matmul(schedule, dy, w, columns.reshape(groups, 1, positions, depth), tiling=config.product)
    if config.bins is not None:
        with schedule.scope(), chunks.planar_output(schedule, chunk.whole_images("dx"), blend) as planar_dx:
            binning.gather_input_gradient(schedule, chunk, columns, planar_dx, config.bins)
    with chunk.point_gradients() as gradients:
        if dw or dx or any(gradients.values()):
            _sample(chunk, config, columns=dw and columns, dcolumns=w and columns, dx=dx, **gradients)
    if dw is not None:
        partials = dw.reshape(config.splits, groups, sizes.group_outputs, depth).permute(1, 0, 2, 3)
        matmul(schedule, dy.permute(0, 2, 1), columns, partials, split=True, accumulate=not chunk.is_first, tiling=config.filter)

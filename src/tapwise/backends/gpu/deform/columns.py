"""The algorithm that stores the samples of a chunk as a matrix, and multiplies that at full tensor-core speed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.gpu import chunking, weights
from tapwise.backends.gpu.deform import binning, chunks, columns_kernels, fused
from tapwise.backends.gpu.deform.binning import BinTile
from tapwise.backends.gpu.deform.chunks import Chunk, Deform
from tapwise.backends.gpu.deform.sampler import Tile
from tapwise.backends.gpu.indexing import power_of_two
from tapwise.backends.gpu.matmul import LEAST_SIDE, Tiling, matmul, tile_side
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.deform import DeformConv, DeformConvBackward, DeformSizes

_SMALL_COLUMN_BYTES = 32 << 20  # below this, binning's launches cost more than the atomics that they spare


class Config(NamedTuple):
    images: int  # in a chunk
    rows: int  # of output, in a chunk
    tile: Tile
    taps: int  # that one program samples
    product: Tiling  # of the product that has a row for each position
    filter: Tiling | None = None  # of the weight gradient's product
    splits: int = 1  # of its sum over positions
    bins: BinTile | None = None  # None scatters the input's gradient with atomics


def _configs(problem: Deform, target: Target, columns: int, depth: int) -> Iterator[Config]:
    """For ever smaller chunks. Each group's product is (positions × depth) by (depth × columns)."""
    chunks.check_rank(problem)
    sizes, cache_line = problem.sizes, 128 // dtypes.ITEMSIZE[problem.product]
    is_deep = sizes.offset_channels % (2 * cache_line) == 0  # then fewer threads repeat the work of locating a sample
    tile_depth = min(power_of_two(sizes.in_channels), cache_line * (1 + is_deep))
    tile_positions = 16 if is_deep or sizes.offset_channels < cache_line <= sizes.in_channels else 32
    for images, rows in chunking.column_cuts(sizes, problem.product):
        positions = images * rows * sizes.window.output[1]
        # Without offset gradients to sum, a long segment can be cut up among programs.
        can_cut = isinstance(problem, DeformConv) and sizes.offset_channels % tile_depth == 0
        tile = Tile.of(tile_positions, tile_depth, tile_depth if can_cut else sizes.offset_channels)
        fills_gpu = positions // tile.positions * _spans(sizes, tile) >= 8 * target.workers
        product = Tiling.of(positions, columns, depth, problem.product, target, sizes.groups)
        yield Config(images, rows, tile, sizes.window.taps if fills_gpu else sizes.window.kernel[1], product)


def _spans(sizes: DeformSizes, tile: Tile) -> int:
    return -(-sizes.in_channels // (tile.segments * tile.length))


def _columns(chunk: Chunk) -> View:
    """Scratch memory as (groups, positions, taps × inputs of a group)."""
    sizes = chunk.problem.sizes
    shape = (sizes.groups, chunk.positions, sizes.window.taps * sizes.group_inputs)
    return chunk.schedule.scratch(shape, chunk.problem.product, order=(1, 0, 2))


def _sample(chunk: Chunk, config: Config, **arguments: Any) -> None:
    sizes, tile = chunk.problem.sizes, config.tile
    programs = -(-chunk.positions // tile.positions) * _spans(sizes, tile) * (sizes.window.taps // config.taps)
    absent = dict.fromkeys(("columns", "dcolumns", "dx", "doffset", "dmask", "gradient_strides"))
    chunk.launch(columns_kernels.sample, (programs,), tile, TAPS=config.taps, **absent | arguments)


class Forward(Solver[DeformConv, Config]):
    def configs(self, problem: DeformConv, target: Target) -> Iterator[Config]:
        sizes = problem.sizes
        return _configs(problem, target, sizes.group_outputs, sizes.window.taps * sizes.group_inputs)

    def attributes(self, problem: DeformConv, config: Config) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: DeformConv, config: Config, target: Target) -> bool:
        """Where `fused` would sample again for each tile of outputs, or leave most of its tiles empty."""
        sizes = problem.sizes
        return sizes.group_outputs > fused.most_outputs(problem.product) or sizes.group_inputs < LEAST_SIDE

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
                    matmul(schedule, columns, w, y, config.product, bias and bias.reshape(*by_group))


class Backward(Solver[DeformConvBackward, Config]):
    def configs(self, problem: DeformConvBackward, target: Target) -> Iterator[Config]:
        sizes = problem.sizes
        depth = sizes.window.taps * sizes.group_inputs
        bins = BinTile(128, tile_side(sizes.offset_channels, 128), warps=4)
        for config in _configs(problem, target, depth, sizes.group_outputs):
            positions = config.images * config.rows * sizes.window.output[1]
            tiling, splits = Tiling.split(sizes.group_outputs, depth, positions, problem.product, target, sizes.groups)
            config = config._replace(filter=tiling, splits=splits)
            samples = positions * sizes.offset_groups * sizes.window.taps
            can_bin = config.rows == sizes.window.output[0] and samples <= binning.MOST_SAMPLES
            if problem.dx and can_bin and _bins_pay(problem):
                yield config._replace(bins=bins)
            yield config

    def favours(self, problem: DeformConvBackward, config: Config, target: Target) -> bool:
        """A chunk is about half of a large problem, which keeps the peak below that of holding all the columns."""
        sizes = problem.sizes
        if chunking.column_bytes(sizes, problem.product, sizes.batch, sizes.window.output[0]) < _SMALL_COLUMN_BYTES:
            return config.bins is None
        is_part = config.images < sizes.batch or config.rows < sizes.window.output[0]
        # Where 16-bit gradients must be scattered, the atomics hide the products of `fused`, if it can fill its tiles.
        is_fused_faster = dtypes.ITEMSIZE[problem.product] == 2 and sizes.group_inputs >= LEAST_SIDE and not config.bins
        return is_part and not is_fused_faster

    def attributes(self, problem: DeformConvBackward, config: Config) -> frozenset[str]:
        return frozenset() if problem.dx else frozenset({DETERMINISTIC})  # a bin's order varies from run to run

    def schedule(self, problem: DeformConvBackward, config: Config, schedule: Schedule) -> None:
        with chunks.weight_operands(schedule, problem, config.splits) as (w, dw, dbias):
            for images in chunks.image_chunks(schedule, problem, config.images):
                with images.scattered_dx(problem.dx is not None and config.bins is None) as dx:
                    for chunk in images.bands(config.rows):
                        dy = chunk.dy()
                        weights.add_bias_gradient(schedule, dy, dbias, accumulate=not chunk.is_first)
                        if w or dw:
                            _schedule_chunk(chunk, config, dy, w, dx, dw)


def _bins_pay(problem: DeformConvBackward) -> bool:
    """Their products are mostly of zeros, which only 16-bit tensor cores get through faster than L2 does atomics."""
    return dtypes.ITEMSIZE[problem.product] == 2 and problem.sizes.offset_channels >= LEAST_SIDE


def _schedule_chunk(chunk: Chunk, config: Config, dy: View, w: View | None, dx: View | None, dw: View | None) -> None:
    """One matrix holds first the samples' gradients, for the data's, and then the samples, for the weights'."""
    schedule, sizes, blend = chunk.schedule, chunk.problem.sizes, chunk.problem.blend
    columns = _columns(chunk)
    groups, positions, depth = columns.spec.shape
    dy = dy.reshape(positions, groups, sizes.group_outputs).permute(1, 0, 2)
    if w is not None:
        matmul(schedule, dy, w, columns.reshape(groups, 1, positions, depth), config.product)
    if config.bins is not None:
        with schedule.scope(), chunks.planar_output(schedule, chunk.whole_images("dx"), blend) as planar_dx:
            binning.gather_input_gradient(schedule, chunk, columns, planar_dx, config.bins)
    with chunk.point_gradients() as gradients:
        if dw or dx or gradients["doffset"] or gradients["dmask"]:
            _sample(chunk, config, columns=dw and columns, dcolumns=w and columns, dx=dx, **gradients)
    if dw is not None and config.filter is not None:
        weights.add_product(schedule, dy, columns, dw, config.filter, accumulate=not chunk.is_first)

"""Matrix products on tensor cores, and the sum that finishes a split one."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tapwise.backends.algorithm import Target
from tapwise.backends.gpu.indexing import power_of_two, program_index
from tapwise.backends.gpu.launch import Constant, launch, multiple, needs_wide_indices, stride
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes

LEAST_SIDE = 16  # of a tile in `tl.dot`
_LEAST_STRETCH = 512  # of depth in a split; below it, storing the partial result costs more than computing it
_SHARED_AREA = 128 * 128  # of the largest tile of which two share a multiprocessor
_DEEP = 2048  # enough to hide the start and end of a tile that has a multiprocessor to itself


def tile_side(size: int, most: int) -> int:
    """The side of a tile for an axis of `size`: a power of two that `tl.dot` accepts."""
    return max(LEAST_SIDE, min(most, power_of_two(size)))


def precision(dtype: str, target: Target) -> str:
    """`input_precision` for `tl.dot`. Three TF32 products give float32's accuracy at several times its speed."""
    if dtype != "float32" or not target.arch.startswith("sm_") or int(target.arch[3:]) < 80:
        return "ieee"
    return "tf32" if target.tf32 else "tf32x3"


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def arguments(self) -> dict[str, Any]:
        return {"TILE": self, "num_warps": self.warps, "num_stages": self.stages}

    @classmethod
    def of(cls, rows: int, columns: int, depth: int, dtype: str, target: Target, copies: int = 1) -> "Tiling":
        """The largest tile that still gives each multiprocessor work, when the product is done `copies` times."""
        itemsize = dtypes.ITEMSIZE[dtype]
        shapes = {2: [(128, 128), (64, 128), (64, 64)], 4: [(128, 64), (64, 64)], 8: [(64, 32)]}[itemsize]
        if itemsize == 2 and target.arch == "sm_90" and depth >= _DEEP and columns % 256 == 0:
            shapes.insert(0, (128, 256))
        for most_rows, most_columns in shapes:
            tile_rows, tile_columns = tile_side(rows, most_rows), tile_side(columns, most_columns)
            if copies * -(-rows // tile_rows) * -(-columns // tile_columns) >= 0.85 * target.workers:
                break
        tile_depth, area = tile_side(depth, 128 // itemsize), tile_rows * tile_columns
        stage_bytes = (tile_rows + tile_columns) * tile_depth * itemsize
        stages = 4 if area > _SHARED_AREA else max(1, min(3, target.shared_bytes // 2 // stage_bytes))
        return cls(tile_rows, tile_columns, tile_depth, 8 if area >= _SHARED_AREA else 4, stages)

    @classmethod
    def split(
        cls, rows: int, columns: int, depth: int, dtype: str, target: Target, copies: int = 1
    ) -> tuple["Tiling", int]:
        """For a small result of a deep product: a tiling, and into how many parts to cut the depth to fill the GPU."""
        most_splits = max(1, depth // _LEAST_STRETCH)
        tiling = cls.of(rows, columns, depth, dtype, target, copies * most_splits)
        tiles = copies * -(-rows // tiling.rows) * -(-columns // tiling.columns)
        slots = target.workers * (1 if tiling.rows * tiling.columns > _SHARED_AREA else 2)

        def duration(splits: int) -> float:
            return -(-tiles * splits // slots) * (depth / splits + _LEAST_STRETCH)

        return tiling, min(range(1, min(most_splits, slots) + 1), key=duration)


def matmul(
    schedule: Schedule,
    a: View,
    b: View,
    c: View,
    tiling: Tiling,
    bias: View | None = None,
    *,
    split: bool = False,
    accumulate: bool = False,
) -> None:
    """`c = a @ b + bias` for each group.

    `a` is (groups, rows, depth), `b` is (groups, depth, columns) and `bias` is (groups, columns).
    `c` is (groups, parts, rows / parts, columns), so that rows can span the images of a channels-first result.
    With `split` it is (groups, parts, rows, columns), and each part is the sum over one stretch of the depth.
    With `accumulate`, the product is added to what `c` holds.
    """
    groups, rows, depth = a.spec.shape
    _, parts, part_rows, columns = c.spec.shape
    splits = parts if split else 1
    tiles = -(-rows // tiling.rows) * -(-columns // tiling.columns)

    def strides(view: View) -> tuple[object, ...]:
        return tuple(
            stride(step if size > 1 else 0) for size, step in zip(view.spec.shape, view.spec.strides, strict=True)
        )

    def size(value: int, *unit_strides: int) -> object:
        """Only along a contiguous axis does it help the compiler to know what divides a size."""
        return multiple(value) if 1 in unit_strides else value

    launch(
        schedule,
        _matmul,
        (tiles * splits * groups,),
        a=a,
        b=b,
        c=c,
        bias=bias,
        a_strides=strides(a),
        b_strides=strides(b),
        c_strides=strides(c),
        bias_strides=bias and bias.spec.strides,
        rows=size(rows, a.spec.strides[1], c.spec.strides[2]),
        columns=size(columns, b.spec.strides[2], c.spec.strides[3]),
        depth=size(depth, a.spec.strides[2], b.spec.strides[1]),
        part_rows=None if split or parts == 1 else size(part_rows, c.spec.strides[2]),
        splits=splits if split else Constant(1),
        accumulate=int(accumulate) if split else Constant(accumulate),
        PRECISION=precision(a.spec.dtype, schedule.target),
        WIDE=needs_wide_indices(view.spec for view in (a, b, c)),
        **tiling.arguments,
    )


def sum_rows(schedule: Schedule, src: View, dst: View, *, accumulate: bool = False) -> None:
    """Sums the rows of src (rows, outer, middle, inner) into dst (parts, outer, inner, middle), in a fixed order.

    Each part is the sum of one stretch of rows. Both arrays are without gaps.
    """
    rows, _, middle, inner = src.spec.shape
    parts, width = dst.spec.shape[0], src.spec.size // rows
    part_rows = -(-rows // parts)
    tile_rows = 1 if width > 32768 else 32  # a wide sum has enough programs, and a narrow one needs loads in flight
    tile_width = min(power_of_two(width), 256 if tile_rows == 1 else 64)
    launch(
        schedule,
        _sum_rows,
        (-(-width // tile_width), parts),
        src=src,
        dst=dst,
        rows=rows,
        part_rows=part_rows,
        width=multiple(width),
        accumulate=int(accumulate),
        MIDDLE=middle,
        INNER=inner if middle > 1 else 1,
        TILE_ROWS=tile_rows,
        TILE_WIDTH=tile_width,
        WIDE=needs_wide_indices((src.spec, dst.spec)),
    )


@triton.constexpr_function
def accumulator(dtype):
    return tl.float64 if dtype == tl.float64 else tl.float32


@triton.jit
def within(coordinate, size):
    """0 <= coordinate < size, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if coordinate.dtype == tl.int64 else tl.uint32
    return coordinate.to(UNSIGNED) < size.to(UNSIGNED)


@triton.jit
def _split_tf32(values):
    """The 11 leading bits of each value, and the rest."""
    leading = (values.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return leading, values - leading


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b`."""
    if PRECISION == "tf32x3":
        # Triton's own tf32x3 spends three times the instructions to keep an inf from turning into NaN.
        a_leading, a_rest = _split_tf32(a)
        b_leading, b_rest = _split_tf32(b)
        product = tl.dot(a_rest, b_leading, input_precision="tf32")
        product = tl.dot(a_leading, b_rest, product, input_precision="tf32")
        # Tensor cores round their sums towards zero, so the long sum is kept outside them.
        return total + tl.dot(a_leading, b_leading, product, input_precision="tf32")
    else:
        return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _matmul(
    a, b, c, bias, a_strides, b_strides, c_strides, bias_strides, rows, columns, depth, part_rows, splits, accumulate,
    TILE: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    # Columns vary fastest, so the programs that share rows of `a` run together and find them in L2.
    program = program_index(WIDE)
    column_tiles, row_tiles = tl.cdiv(columns, TILE.columns), tl.cdiv(rows, TILE.rows)
    column = program % column_tiles * TILE.columns + tl.arange(0, TILE.columns)
    row = program // column_tiles % row_tiles * TILE.rows + tl.arange(0, TILE.rows)
    split = program // (column_tiles * row_tiles) % splits
    group = program // (column_tiles * row_tiles * splits)
    live_rows, live_columns = (row < rows)[:, None], (column < columns)[None, :]

    stretch = tl.cdiv(depth, splits * TILE.depth) * TILE.depth
    a += group * a_strides[0] + row[:, None] * a_strides[1]
    b += group * b_strides[0] + column[None, :] * b_strides[2]
    total = tl.zeros((TILE.rows, TILE.columns), accumulator(a.dtype.element_ty))
    for start in range(split * stretch, tl.minimum(depth, (split + 1) * stretch), TILE.depth):
        k = start + tl.arange(0, TILE.depth)
        a_tile = tl.load(a + k[None, :] * a_strides[2], live_rows & (k < depth)[None, :], 0)
        b_tile = tl.load(b + k[:, None] * b_strides[1], (k < depth)[:, None] & live_columns, 0)
        total = dot(a_tile, b_tile, total, PRECISION)

    if bias is not None:
        total += tl.load(bias + group * bias_strides[0] + column[None, :] * bias_strides[1], live_columns).to(
            total.dtype
        )
    if part_rows is None:
        row_start = split * c_strides[1] + row * c_strides[2]
    else:
        row_start = row // part_rows * c_strides[1] + row % part_rows * c_strides[2]
    c += group * c_strides[0] + row_start[:, None] + column[None, :] * c_strides[3]
    # One program adds to each element, so the order is fixed. A load would double the registers.
    if accumulate:
        tl.atomic_add(c, total, live_rows & live_columns, sem="relaxed")
    else:
        tl.store(c, total, live_rows & live_columns)


@triton.jit
def _sum_rows(
    src, dst, rows, part_rows, width, accumulate,
    MIDDLE: tl.constexpr, INNER: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index = program_index(WIDE) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    part = tl.program_id(1).to(index.dtype)
    source = index
    if MIDDLE > 1:
        within = index % (MIDDLE * INNER)
        source += within % MIDDLE * INNER + within // MIDDLE - within
    end = tl.minimum(rows, (part + 1) * part_rows)
    totals = tl.zeros((TILE_ROWS, TILE_WIDTH), accumulator(src.dtype.element_ty))
    # An unrolled loop that starts past its end runs backwards into its remainder, so the start is capped too.
    for start in tl.range(tl.minimum(end, part * part_rows), end, TILE_ROWS, loop_unroll_factor=4):
        row = start + tl.arange(0, TILE_ROWS)[:, None]
        totals += tl.load(src + row * width + source[None, :], (row < end) & (index < width)[None, :], 0).to(
            totals.dtype
        )
    total = tl.sum(totals, 0)
    dst += part * width + index
    if accumulate:
        total += tl.load(dst, index < width).to(total.dtype)
    tl.store(dst, total, index < width)

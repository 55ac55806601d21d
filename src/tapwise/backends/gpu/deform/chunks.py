"""What both algorithms do around their kernels: cut the batch into chunks, and lay each out for the sampler."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from tapwise.backends.algorithm import Declined
from tapwise.backends.gpu import weights
from tapwise.backends.gpu.deform.sampler import Geometry, Layer, Strides, Tile
from tapwise.backends.gpu.launch import launch, needs_wide_indices, stride
from tapwise.backends.gpu.matmul import precision
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.deform import DeformConv, DeformConvBackward
from tapwise.problems.problem import OVERWRITE, Blend
from tapwise.problems.spec import channels_last

Deform = DeformConv | DeformConvBackward

LAST = channels_last(4)
_GROUPS_OUTSIDE = (0, 1, 3, 4, 2)  # (N, offset groups, channels of a group, H, W), with those channels innermost


def check_rank(problem: Deform) -> None:
    if problem.sizes.window.rank != 2:
        raise Declined(f"it takes 2 spatial axes, not {problem.sizes.window.rank}")


@dataclass(frozen=True)
class Chunk:
    """Some images, or a band of output rows of one, with `x` in the sampler's layout."""

    schedule: Schedule
    problem: Deform
    first_image: int
    images: int
    top: int
    rows: int
    x: View
    offset: View  # of the whole images, as (image, channel, pixel)
    mask: View | None

    def bands(self, rows: int) -> Iterator["Chunk"]:
        """Scratch memory claimed for a band is released after it."""
        for top in range(0, self.rows, rows):
            with self.schedule.scope():
                yield replace(self, top=top, rows=min(rows, self.rows - top))

    @property
    def is_first(self) -> bool:
        return self.first_image == 0 and self.top == 0

    @property
    def positions(self) -> int:
        return self.images * self.rows * self.problem.sizes.window.output[1]

    @property
    def geometry(self) -> Geometry:
        window = self.problem.sizes.window
        (height, width), (top, left) = window.image, window.before
        sliding = (*window.stride, *window.dilation, top - self.top * window.stride[0], left)
        return Geometry._make((self.images, height, width, self.rows, window.output[1], *sliding))

    @functools.cached_property
    def layer(self) -> Layer:
        sizes, window = self.problem.sizes, self.problem.sizes.window
        columns = self.x.spec.dense((self.positions, sizes.in_channels * window.taps))
        # A 32-bit coordinate must hold a position plus an offset of up to 2^30.
        wide = needs_wide_indices([columns, *self.problem.operands.values()]) or max(window.padded) >= 2**27
        product = self.problem.product
        real = getattr(tl, dtypes.accumulator(product))
        channels = (sizes.groups, sizes.group_inputs, sizes.group_outputs, sizes.offset_groups, sizes.offset_channels)
        return Layer(window.kernel[1], window.taps, *channels, precision(product, self.schedule.target), real, wide)

    @property
    def arguments(self) -> dict[str, Any]:
        """What every kernel takes to find the samples."""
        skipped = self.top * self.problem.sizes.window.output[1]
        views = [view and view.shift(skipped * view.spec.strides[2]) for view in (self.offset, self.mask)]
        offset, mask, strides = _point_arguments(*views)
        return {
            "x": self.x,
            "offset": offset,
            "mask": mask,
            "strides": strides,
            "geometry": self.geometry,
            "LAYER": self.layer,
        }

    def part(self, name: str) -> View | None:
        """This chunk's part of an operand of the output's spatial size."""
        view = self.schedule.get(name)
        return view and view.narrow(0, self.first_image, self.images).narrow(2, self.top, self.rows)

    def whole_images(self, name: str) -> View:
        return self.schedule[name].narrow(0, self.first_image, self.images)

    def dy(self) -> View:
        """(positions, K) without gaps, in the type of the products."""
        dy = self.whole_images("dy").narrow(2, self.top, self.rows)
        return (
            self.schedule.staged_input(dy, self.problem.product, LAST)
            .permute(*LAST)
            .reshape(self.positions, dy.spec.shape[1])
        )

    def launch(self, kernel: Any, grid: tuple[int, ...], tile: Tile, **arguments: Any) -> None:
        # One stage: pipelining would fetch the corners with asynchronous copies, which bypass L1 and so read each
        # pixel from L2 some 36 times.
        options = {"num_warps": tile.warps, "num_stages": 1, "maxnreg": tile.registers}
        launch(self.schedule, kernel, grid, **self.arguments, **arguments, TILE=tile, **options)

    @contextlib.contextmanager
    def point_gradients(self) -> Iterator[dict[str, Any]]:
        """The kernel arguments for `doffset` and `dmask`."""
        with contextlib.ExitStack() as stack:
            parts = self.part("doffset"), self.part("dmask")
            views = [
                view and stack.enter_context(planar_output(self.schedule, view, self.problem.blend)) for view in parts
            ]
            yield dict(zip(("doffset", "dmask", "gradient_strides"), _point_arguments(*views), strict=True))

    @contextlib.contextmanager
    def scattered_dx(self, wanted: bool) -> Iterator[View | None]:
        """Zeros, laid out like `x`, for kernels to add to. They become these images' `dx` afterwards."""
        if not wanted:
            yield None
            return
        sums = self.schedule.zeros(self.x.spec.shape, dtypes.accumulator(self.problem.product), _GROUPS_OUTSIDE)
        yield sums
        self.schedule.copy(sums, self.whole_images("dx").reshape(*sums.spec.shape), self.problem.blend)


def image_chunks(schedule: Schedule, problem: Deform, images: int) -> Iterator[Chunk]:
    """Scratch memory claimed for a chunk is released after it."""
    sizes = problem.sizes
    for first in range(0, sizes.batch, images):
        count = min(images, sizes.batch - first)
        x = schedule["x"].narrow(0, first, count)
        x = x.reshape(count, sizes.offset_groups, sizes.offset_channels, *sizes.window.image)
        mask = schedule.get("mask")
        with schedule.scope():
            x = schedule.staged_input(x, problem.product, _GROUPS_OUTSIDE)
            offset = _planar_input(schedule, schedule["offset"].narrow(0, first, count))
            mask = mask and _planar_input(schedule, mask.narrow(0, first, count))
            yield Chunk(schedule, problem, first, count, 0, sizes.window.output[0], x, offset, mask)


@contextlib.contextmanager
def weight_operands(
    schedule: Schedule, problem: DeformConvBackward, splits: int
) -> Iterator[tuple[View | None, View | None, View | None]]:
    """The packed weights, and the partial sums of `dw` and `dbias` that the chunks add to, where each is needed."""
    w = weights.packed(schedule, schedule["w"], problem.sizes.groups, problem.product) if problem.wants_data else None
    with contextlib.ExitStack() as stack:
        dw = schedule.get("dw")
        dw = dw and stack.enter_context(weights.partial_gradients(schedule, dw, splits, problem.blend))
        yield w, dw, stack.enter_context(weights.partial_bias_gradients(schedule, schedule.get("dbias"), problem.blend))


@contextlib.contextmanager
def planar_output(schedule: Schedule, view: View, blend: Blend) -> Iterator[View]:
    """A place for kernels to overwrite, as (image, channel, pixel), that ends up blended into `view`."""
    if blend == OVERWRITE and (planar := _planar(view)):
        yield planar
    else:
        with schedule.staged_output(view, dtypes.accumulator(view.spec.dtype), view.spec.image_order, blend) as staged:
            yield staged.reshape(*_planar_shape(staged))


def result_layout(name: str, view: View) -> dict[str, Any]:
    """How a kernel stores a tile of a `planar_output`. Only adjacent channels make vectors."""
    strides = view.spec.strides
    return {f"{name}_strides": tuple(map(stride, strides)) if strides[1] == 1 else strides, "PLANAR": strides[1] != 1}


def _planar_shape(view: View) -> tuple[int, int, int]:
    return view.spec.shape[0], view.spec.shape[1], math.prod(view.spec.shape[2:])


def _planar(view: View) -> View | None:
    spec = view.spec.reshape(*_planar_shape(view))
    return replace(view, spec=spec) if spec else None


def _planar_input(schedule: Schedule, view: View) -> View:
    return _planar(view) or schedule.staged_input(view, view.spec.dtype).reshape(*_planar_shape(view))


def _point_arguments(offset: View | None, mask: View | None) -> tuple[View | None, View | None, Strides]:
    """These arrays are accessed an element at a time, so their alignment would only add compiled variants."""
    views = [view and replace(view, spec=replace(view.spec, aligned=False)) for view in (offset, mask)]
    return views[0], views[1], Strides(*(view.spec.strides if view else (0, 0, 0) for view in views))

"""Copies between interleaved and planar forms of a short axis, such as the three colours of an image.

A thread moves a few whole pixels and reorders them in its registers, so all its accesses are wide.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import blending, indexing, lanes
from tapwise.backends.gpu.indexing import offsets, program_index
from tapwise.backends.gpu.launch import Multiple, launch
from tapwise.backends.gpu.mapping.task import Task
from tapwise.backends.schedule import Schedule
from tapwise.problems.spec import ALIGNMENT, Spec

MOST_CHANNELS = 7  # from 8 on, tiles have wide accesses on both sides too


class Config(NamedTuple):
    axis: int  # the short one
    interleaves: bool  # whether it is the destination's fastest axis, rather than the source's
    vector: int
    num_warps: int = 4


def configs(task: Task) -> list[Config]:
    """Empty unless one side is interleaved, the other planar, and both allow whole vectors."""
    src, dst = task.a.spec, task.dst.spec
    vector = ALIGNMENT // task.itemsize
    return [
        Config(axis, interleaves, vector)
        for axis, channels in enumerate(dst.shape)
        for interleaves, packed, planar in [(False, src, dst), (True, dst, src)]
        if 1 < channels <= MOST_CHANNELS
        and packed.strides[axis] == 1
        and indexing.vector_width(planar, _pixel_axes(dst, axis)) >= vector
        and _packs_whole_vectors(packed, axis, vector)
    ]


def _pixel_axes(spec: Spec, channel_axis: int) -> list[int]:
    return [axis for axis in range(spec.ndim) if axis != channel_axis]


def _packs_whole_vectors(spec: Spec, axis: int, vector: int) -> bool:
    *outer, (pixels, stride) = spec.permute(*_pixel_axes(spec, axis)).runs() or ((1, 0),)
    steps = [pixels, *(step for _, step in outer)]
    return spec.aligned and stride == spec.shape[axis] and all(step % vector == 0 for step in steps)


def add(schedule: Schedule, task: Task, config: Config) -> None:
    src, dst = task.a.spec, task.dst.spec
    axes, block = _pixel_axes(dst, config.axis), 32 * config.num_warps
    pixels = indexing.count(dst, axes)
    launch(
        schedule,
        copy_channels,
        [triton.cdiv(pixels, config.vector * block)],
        dst=task.dst,
        src=task.a,
        dst_walk=indexing.walk(dst, task.wide, axes),
        src_walk=indexing.walk(src, task.wide, axes),
        pixels=pixels,
        plane_stride=Multiple((src if config.interleaves else dst).strides[config.axis], config.vector),
        blend=task.arguments()["blend"],
        CHANNELS=dst.shape[config.axis],
        INTERLEAVES=config.interleaves,
        VECTOR=config.vector,
        BLOCK=block,
        WIDE=task.wide,
        num_warps=config.num_warps,
    )


@triton.jit
def copy_channels(
    dst,
    src,
    dst_walk,
    src_walk,
    pixels,
    plane_stride,
    blend,
    CHANNELS: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    index = (program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)) * VECTOR
    mask = (index < pixels)[:, None]
    src_starts, dst_starts = offsets(index, src_walk), offsets(index, dst_walk)
    src_step = plane_stride.to(index.dtype) if INTERLEAVES else VECTOR
    dst_step = VECTOR if INTERLEAVES else plane_stride.to(index.dtype)

    values: tl.tuple = ()
    for k in tl.static_range(CHANNELS):
        values += lanes.unpack(tl.load(indexing.vectors(src, src_starts + k * src_step, VECTOR), mask))
    # Either way it is a transposition, of a matrix with this many rows.
    ROWS: tl.constexpr = CHANNELS if INTERLEAVES else VECTOR
    reordered: tl.tuple = ()
    for k in tl.static_range(CHANNELS * VECTOR):
        reordered += (values[k % ROWS * (CHANNELS * VECTOR // ROWS) + k // ROWS],)
    for k in tl.static_range(CHANNELS):
        pointers = indexing.vectors(dst, dst_starts + k * dst_step, VECTOR)
        blending.store(pointers, lanes.pack(reordered[k * VECTOR : (k + 1) * VECTOR]), mask, blend)

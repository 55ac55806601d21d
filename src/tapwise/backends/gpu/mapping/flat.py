"""Row-major order. Each array follows its own axes, so the shapes need not agree, and no lane is ever idle."""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import Target
from tapwise.backends.gpu import blending, indexing
from tapwise.backends.gpu.indexing import offsets, program_index
from tapwise.backends.gpu.launch import launch
from tapwise.backends.gpu.mapping.task import Task, evaluate
from tapwise.backends.schedule import Schedule
from tapwise.problems.spec import ALIGNMENT, Spec


class Config(NamedTuple):
    vector: int  # elements in one access
    block: int  # accesses that a program makes to each array
    num_warps: int = 4


def configs(task: Task, target: Target) -> list[Config]:
    vector = min(_widest_vector(view.spec, task.itemsize) for view in task.views.values())
    # 32 bytes a thread keep enough loads in flight; a small problem is spread over more programs instead.
    blocks = [128 * min(2 * ALIGNMENT // (vector * task.itemsize), 8), 128]
    is_small = task.dst.spec.size < vector * blocks[0] * 4 * target.workers
    return [Config(vector, block) for block in (blocks[::-1] if is_small else blocks)]


def _widest_vector(spec: Spec, itemsize: int) -> int:
    if not _repeats(spec):
        return indexing.vector_width(spec, open_ended=True)
    *outer, (size, _) = spec.runs()
    return min(ALIGNMENT // itemsize, size & -size if outer else ALIGNMENT)


def _repeats(spec: Spec) -> bool:
    return spec.size > 1 and spec.runs()[-1][1] == 0


def add(schedule: Schedule, task: Task, config: Config) -> None:
    size, views = task.dst.spec.size, task.views
    ragged = config.vector > 1 and all(len(view.spec.runs()) <= 1 for view in views.values())
    launch(
        schedule,
        map_flat,
        [triton.cdiv(size, config.vector * config.block)],
        **task.arguments(),
        **{"b_walk": None} | {f"{name}_walk": indexing.walk(view.spec, task.wide) for name, view in views.items()},
        size=size,
        A_REPEATS=_repeats(task.a.spec),
        B_REPEATS=task.b is not None and _repeats(task.b.spec),
        RAGGED=ragged,
        VECTOR=config.vector,
        BLOCK=config.block,
        num_warps=config.num_warps,
    )


@triton.jit
def map_flat(
    dst,
    a,
    b,
    dst_walk,
    a_walk,
    b_walk,
    size,
    parameters,
    blend,
    FUNCTION: tl.constexpr,
    A_REPEATS: tl.constexpr,  # one element serves a whole vector
    B_REPEATS: tl.constexpr,
    RAGGED: tl.constexpr,  # a few elements may follow the last whole vector
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    whole = size - size % VECTOR
    index = (program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)) * VECTOR
    mask = (index < whole)[:, None]
    a_values = _load(a, a_walk, index, mask, 1 if A_REPEATS else VECTOR)
    b_values = None if b is None else _load(b, b_walk, index, mask, 1 if B_REPEATS else VECTOR)
    result = evaluate(a_values, b_values, parameters, FUNCTION)
    blending.store(_pointers(dst, dst_walk, index, VECTOR), result, mask, blend)

    if RAGGED:  # noqa: SIM102  (decided at compile time)
        if (whole < size) & (tl.program_id(0) == 0):
            rest = whole + tl.arange(0, VECTOR).to(index.dtype)
            in_rest = (rest < size)[:, None]
            a_rest = _load(a, a_walk, rest, in_rest, 1)
            b_rest = None if b is None else _load(b, b_walk, rest, in_rest, 1)
            blending.store(
                _pointers(dst, dst_walk, rest, 1), evaluate(a_rest, b_rest, parameters, FUNCTION), in_rest, blend
            )


@triton.jit
def _load(array, walk, index, mask, VECTOR: tl.constexpr):
    return tl.load(_pointers(array, walk, index, VECTOR), mask)


@triton.jit
def _pointers(array, walk, index, VECTOR: tl.constexpr):
    return indexing.vectors(array, offsets(index, walk), VECTOR)

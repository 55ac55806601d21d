"""Storing a result: converted to its array's type, and blended with what is there."""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu.launch import Constant, Float64, scalar
from tapwise.problems.problem import OVERWRITE, Blend


class Weights(NamedTuple):
    result: float | Float64
    existing: float | Float64
    reads: Constant  # whether `existing` is not 0


def weights(blend: Blend, dtype: str) -> Weights | None:
    """`blend` as an argument for `store`, of results that are summed as `dtype`'s are."""
    if blend == OVERWRITE:
        return None
    return Weights(scalar(blend.result, dtype), scalar(blend.existing, dtype), Constant(blend.existing != 0))


@triton.jit
def widened(values):
    """`values` in the type in which they are summed."""
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def store_tile(pointers, values, mask, DOWN: tl.constexpr):
    """`tl.store`. With `DOWN`, neighbours in memory lie along the first axis, in runs that Triton cannot see.

    It would then guess which axis to spread a warp along, and its releases guess differently.
    """
    if DOWN:
        tl.store(pointers.T.reshape(values.numel), values.T.reshape(values.numel), mask.T.reshape(values.numel))
    else:
        tl.store(pointers, values, mask)


@triton.jit
def store(pointers, values, mask, blend):
    if blend is not None:
        values = values.to(tl.float64) if pointers.dtype.element_ty == tl.float64 else widened(values)
        values *= blend.result
        if blend.reads:
            values += tl.load(pointers, mask).to(values.dtype) * blend.existing
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)

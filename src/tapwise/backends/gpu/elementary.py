"""Elementary functions that Triton lacks or has only in a vendor's library, for float32 and float64."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends import normal_tail
from tapwise.backends.gpu.launch import Constant, Float64, scalar


@triton.jit
def polynomial(x, COEFFICIENTS: tl.constexpr):
    """The constant term comes first."""
    TERMS: tl.constexpr = len(COEFFICIENTS.value)
    total = tl.full(x.shape, COEFFICIENTS[TERMS - 1], x.dtype)
    for k in tl.static_range(TERMS - 2, -1, -1):
        total = total * x + COEFFICIENTS[k]
    return total


@triton.jit
def exp(x):
    """Flushes subnormal results to 0, which takes two instructions where `tl.exp` takes five."""
    return tl.exp2(x * 1.4426950408889634)  # log2(e)


@triton.jit
def reciprocal(x):
    """1 / x within a few roundings, for positive x. It takes two instructions where a division takes seven."""
    root = tl.rsqrt(x)
    return root * root


# Each series is cut where, within its range, the next term is under the type's rounding error.
_EXPM1_32, _EXPM1_64 = (tl.constexpr(tuple(1 / math.factorial(k + 1) for k in range(terms))) for terms in (6, 12))
_ATANH_32, _ATANH_64 = (tl.constexpr(tuple(1 / (2 * k + 1) for k in range(terms))) for terms in (7, 16))


@triton.jit
def expm1(x):
    """exp(x) - 1, for x up to 0."""
    return tl.where(x > -0.25, x * polynomial(x, _EXPM1_64 if x.dtype == tl.float64 else _EXPM1_32), exp(x) - 1)


@triton.jit
def log1p(x):
    """log(1 + x), for x from 0 to 1, as 2 atanh(x / (2 + x))."""
    z = x * reciprocal(2 + x)
    return 2 * z * polynomial(z * z, _ATANH_64 if x.dtype == tl.float64 else _ATANH_32)


_PIVOT = tl.constexpr(normal_tail.PIVOT)
_TAIL_32, _TAIL_64 = tl.constexpr(normal_tail.SERIES[32]), tl.constexpr(normal_tail.SERIES[64])


@triton.jit
def normal_pdf(x):
    return exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)


@triton.jit
def normal_cdf(x):
    """Keeps its relative accuracy far into the left tail, where 1 + erf has none."""
    inverse = reciprocal(tl.abs(x) + _PIVOT)
    u = 1 - 2 * _PIVOT * inverse
    ratio = polynomial(u, _TAIL_64 if x.dtype == tl.float64 else _TAIL_32)
    tail = normal_pdf(x) * inverse * ratio
    return tl.where(x < 0, tail, 1 - tail)


class Exponent(NamedTuple):
    value: int | float | Float64
    is_whole: Constant


def exponent(value: float, dtype: str) -> Exponent:
    """The second argument of `power`."""
    if value != math.floor(value):
        return Exponent(scalar(value, dtype), Constant(False))
    # Any larger one gives the same 0, 1 or infinity.
    return Exponent(int(max(-(2**62), min(value, 2**62))), Constant(True))


@triton.jit
def power(base, exponent):
    """As C's pow. Whole exponents multiply, which is exact where it can be and lets the base be negative."""
    if not exponent.is_whole:
        base = tl.where(base == -float("inf"), -base, base)
        return tl.exp2(tl.log2(base) * exponent.value)
    else:
        product, remaining = tl.full(base.shape, 1, base.dtype), tl.abs(exponent.value)
        while remaining > 0:
            if remaining % 2 == 1:
                product *= base
            base *= base
            remaining //= 2
        if exponent.value < 0:
            product = 1 / product
        return product

"""Elementary functions that Triton lacks or has only in a vendor's library, for float32 and float64."""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tapwise.backends.gpu.launch import Constant, Float64, scalar


@triton.jit
def polynomial(x, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr):
    """The first `TERMS` terms, of which the constant comes first."""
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
_EXPM1 = tl.constexpr(tuple(1 / math.factorial(k + 1) for k in range(12)))
_ATANH = tl.constexpr(tuple(1 / (2 * k + 1) for k in range(16)))


@triton.jit
def expm1(x):
    """exp(x) - 1, for x up to 0."""
    return tl.where(x > -0.25, x * polynomial(x, _EXPM1, 12 if x.dtype == tl.float64 else 6), exp(x) - 1)


@triton.jit
def log1p(x):
    """log(1 + x), for x from 0 to 1, as 2 atanh(x / (2 + x))."""
    z = x * reciprocal(2 + x)
    return 2 * z * polynomial(z * z, _ATANH, 16 if x.dtype == tl.float64 else 7)


_PIVOT = tl.constexpr(4.0)


def _fit_mills_ratio(terms: int, limit: float) -> Any:
    """(x + pivot) Φ(-x) / φ(x) is nearly a polynomial of u = (x - pivot) / (x + pivot). Past `limit`, φ underflows."""
    pivot = _PIVOT.value

    def scaled_ratio(u: float) -> float:
        x = pivot * (1 + u) / (1 - u)
        return float((x + pivot) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) * math.sqrt(math.pi / 2))

    domain = -1, (limit - pivot) / (limit + pivot)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled_ratio), terms - 1, domain)
    return tl.constexpr(tuple(fit.convert(kind=np.polynomial.Polynomial).coef.tolist()))


_MILLS_32, _MILLS_64 = _fit_mills_ratio(8, 14), _fit_mills_ratio(20, 37)  # within 7e-7 and 3e-13


@triton.jit
def normal_pdf(x):
    return exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)


@triton.jit
def normal_cdf(x):
    """Keeps its relative accuracy far into the left tail, where 1 + erf has none."""
    inverse = reciprocal(tl.abs(x) + _PIVOT)
    u = 1 - 2 * _PIVOT * inverse
    ratio = polynomial(u, _MILLS_64, 20) if x.dtype == tl.float64 else polynomial(u, _MILLS_32, 8)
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

"""Exponentials, logarithms and powers of float32 and float64 vectors.

Each is within a few units in the last place, `power` aside, and treats zeros, subnormals, infinities and NaN as C does.
"""

import math
from typing import Any, NamedTuple

from tapwise.backends.cpu import simd

LOG2_E = 1 / math.log(2)
LN2_HIGH = 0.693359375  # nine bits, so its product with an exponent is exact
LN2_LOW = -2.1219444005469058e-4  # ln 2 - LN2_HIGH


class Format(NamedTuple):
    integer: str  # of the same size
    fraction: int  # bits
    bias: int
    exp_terms: int  # of the Taylor series of expm1 that |x| <= ln(2) / 2 needs
    log_terms: int  # of that of atanh, for |x| <= 3 - 2√2


def _format(vector: Any) -> Format:
    return Format("int32", 23, 127, 7, 4) if vector.element.bitwidth == 32 else Format("int64", 52, 1023, 13, 10)


@simd.routine
def polynomial(x, coefficients):
    """By Horner's rule, from a constant tuple of two or more floats, the highest power's first."""
    value = simd.fma(x, coefficients[0], coefficients[1])
    for i in simd.unrolled(len(coefficients) - 2):
        value = simd.fma(value, x, coefficients[i + 2])
    return value


@simd.generic
def _exp_parts(x):
    """`(q, a, b)` such that `exp(x) = (1 + q) * a * b`. Two powers of two reach the subnormals and infinity."""
    integer, fraction, bias, terms, _ = _format(x)
    series = tuple(1 / math.factorial(n) for n in range(terms, 1, -1))
    limit = (bias + fraction + 2) / LOG2_E
    rounder = 1.5 * 2.0**fraction + 2 * bias  # adding it leaves a whole number, twice biased, in the last bits

    def parts(x):
        x = simd.minimum(limit, simd.maximum(-limit, x))
        shifted = simd.fma(x, LOG2_E, rounder)
        n = shifted - rounder
        r = simd.fma(n, -LN2_LOW, simd.fma(n, -LN2_HIGH, x))
        exponents = simd.bitcast(shifted, integer) & 0xFFFF
        half = exponents >> 1
        q = simd.fma(polynomial(r, series), r * r, r)
        return q, simd.bitcast(half << fraction, x), simd.bitcast((exponents - half) << fraction, x)

    return parts


@simd.routine
def exp(x):
    q, a, b = _exp_parts(x)
    return simd.fma(q, a, a) * b


@simd.routine
def expm1(x):
    """`exp(x) - 1`, accurate near zero too."""
    q, a, b = _exp_parts(x)
    scale = a * b
    return simd.select(x > 40, simd.fma(q, a, a) * b, simd.fma(q, scale, scale - 1))


@simd.generic
def log(x):
    integer, fraction, bias, _, terms = _format(x)
    series = tuple(2 / (2 * n + 1) for n in range(terms, 0, -1))
    least_normal, boost = 2.0 ** (1 - bias), 2.0**fraction
    root_half = ((bias - 1) << fraction) + int((math.sqrt(2) - 1) * 2**fraction)  # the bits of √½
    offset, fraction_mask = (bias << fraction) - root_half, (1 << fraction) - 1

    def log(x):
        tiny = x < least_normal
        bits = simd.bitcast(simd.select(tiny, x * boost, x), integer) + offset
        mantissa = simd.bitcast((bits & fraction_mask) + root_half, x)  # from √½ to √2
        # Few processors convert 64-bit integers, so the exponent becomes the last bits of a float.
        biased = simd.bitcast((bits >> fraction) | ((bias + fraction) << fraction), x) - (boost + bias)
        exponent = simd.select(tiny, biased - fraction, biased)
        s = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 atanh(s)
        square = s * s
        value = simd.fma(exponent, math.log(2), s * simd.fma(polynomial(square, series), square, 2))
        special = simd.select(x == 0, -math.inf, simd.select(x < 0, math.nan, x))
        return simd.select((x > 0) & (x < math.inf), value, special)

    return log


@simd.routine
def log1p(x):
    """`log(1 + x)`, accurate near zero too."""
    total = 1 + x
    lost = (x - (total - 1)) / total
    return log(total) + simd.select(lost == lost, lost, 0)


@simd.routine
def power(x, exponent):
    """C's `pow` for a finite scalar `exponent`. The error grows with |log(result)|, to 1e-5 in float32."""
    size = exp(log(simd.fabs(x)) * exponent)
    if simd.floor(exponent) != exponent:
        return simd.select((x < 0) & (x > -math.inf), math.nan, size)
    if exponent == 0:
        return simd.convert(1, x)
    if simd.floor(exponent / 2) != exponent / 2:
        return copysign(size, x)
    return size


@simd.generic
def copysign(size, sign):
    integer = _format(size).integer
    sign_bit = -(1 << size.element.bitwidth - 1)
    return lambda size, sign: simd.bitcast(
        simd.bitcast(simd.fabs(size), integer) | (simd.bitcast(sign, integer) & sign_bit), size
    )

"""The power of a window's sum, with a short cut for the exponent that nearly every network uses."""

from numpy.polynomial import Chebyshev, Polynomial

from tapwise.backends.cpu import elementary, simd

COMMON = -0.75

#: Less a quarter of the bits of a float32 s, this gives an r near `s ** -0.25`, with `s * r ** 4` in the range.
_ROOT_BITS, _ROOT_RANGE = 0x4F58_0000, (0.875, 1.1211)
_FIT = Chebyshev.interpolate(lambda t: t**COMMON, 4, _ROOT_RANGE).convert(kind=Polynomial)
_CORRECTION = tuple(_FIT.coef[::-1].tolist())


@simd.generic
def _common_power(s):
    """For positive, normal numbers. In float32 it is `r ** 3 * (s * r ** 4) ** -0.75`, to within 2e-6."""
    if s.element.bitwidth == 64:
        return lambda s: simd.sqrt(simd.sqrt(s)) / s

    def corrected(s):
        root = simd.bitcast(_ROOT_BITS - (simd.bitcast(s, "int32") >> 2), s)
        square = root * root
        return square * root * elementary.polynomial(s * square * square, _CORRECTION)

    return corrected


@simd.routine
def _is_unusual(s):
    """Anything but a positive number in the normal range of float32."""
    return simd.bitcast(simd.convert(s, "float32"), "int32") + 0x0080_0000 < 0x0100_0000


@simd.outlined
def _any_power(s, exponent):
    value = elementary.power(s, exponent)
    # A lane's bits must not depend on its neighbours.
    return simd.select(_is_unusual(s), value, _common_power(s)) if exponent == COMMON else value


@simd.routine
def power(s, exponent):
    if exponent == COMMON and not simd.any_lane(_is_unusual(s)):
        return _common_power(s)
    return _any_power(s, exponent)

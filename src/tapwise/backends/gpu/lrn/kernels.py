"""The formulas, on strips. With s = k + scale Σ x², y = x s^-β, and

dx = dy s^-β - 2 scale β x Σ ratio  over the mirrored window, where ratio = dy x s^-β / s.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import elementary
from tapwise.backends.gpu.launch import Constant, Float64, scalar
from tapwise.backends.gpu.lrn import strips
from tapwise.problems.lrn import Norm


class Formula(NamedTuple):
    k: float | Float64
    scale: float | Float64
    feedback: float | Float64  # 2 scale β
    exponent: elementary.Exponent
    by_roots: Constant  # the usual β of 3/4 needs two roots and no logarithm


def formula(norm: Norm, dtype: str) -> Formula:
    k, scale, feedback = (scalar(value, dtype) for value in (norm.k, norm.scale, 2 * norm.scale * norm.beta))
    return Formula(k, scale, feedback, elementary.exponent(-norm.beta, dtype), Constant(norm.beta == 0.75))


@triton.jit
def _powers(sum_of_squares, formula):
    """s^-β and s^-β / s."""
    s = sum_of_squares * formula.scale + formula.k
    if formula.by_roots:
        root = tl.rsqrt(s)
        power = root * tl.sqrt(root)
        return power, power * root * root
    else:
        power = elementary.power(s, formula.exponent)
        return power, power / s


@triton.jit
def _read_with_sums(x, x_access, geometry, place):
    """The strip of x, and Σ x² at each of its positions."""
    if len(geometry.sweeps) == 0:
        xs = strips.read(x, x_access, geometry, place, geometry.before, geometry.after)
        sums = strips.sliding_sums(strips.squares(xs), geometry.before + 1 + geometry.after)
        return xs[geometry.before : geometry.before + geometry.length], sums
    else:
        sums = strips.window_sums(x, x_access, geometry, place, SQUARED=True, MIRRORED=False)
        return strips.read(x, x_access, geometry, place, 0, 0), sums


@triton.jit
def lrn_forward(x, y, x_access, y_access, geometry, formula, blend):
    place = strips.locate(geometry)
    xs, sums = _read_with_sums(x, x_access, geometry, place)
    ys: tl.tuple = ()
    for i in tl.static_range(geometry.length):
        ys += (xs[i] * _powers(sums[i], formula)[0],)
    strips.write(y, y_access, geometry, place, ys, blend)


@triton.jit
def lrn_backward(dy, x, dx, dy_access, x_access, dx_access, geometry, formula, blend):
    """For a window that a strip holds. The ratios in the margins are worked out again, from margins twice as wide."""
    SPAN: tl.constexpr = geometry.before + geometry.after
    place = strips.locate(geometry)
    xs = strips.read(x, x_access, geometry, place, SPAN, SPAN)
    dys = strips.read(dy, dy_access, geometry, place, geometry.after, geometry.before)
    sums = strips.sliding_sums(strips.squares(xs), SPAN + 1)
    insides = strips.insides(geometry, place, -geometry.after, geometry.length + geometry.before)

    directs: tl.tuple = ()
    ratios: tl.tuple = ()
    for i in tl.static_range(geometry.length + SPAN):
        power, next_power = _powers(sums[i], formula)
        directs += (dys[i] * power,)
        # Outside the array, s may be 0 or not finite.
        ratios += (tl.where(insides[i], xs[geometry.before + i] * next_power * dys[i], 0),)

    feedbacks = strips.sliding_sums(ratios, SPAN + 1)
    dxs: tl.tuple = ()
    for i in tl.static_range(geometry.length):
        dxs += (directs[geometry.after + i] - xs[SPAN + i] * formula.feedback * feedbacks[i],)
    strips.write(dx, dx_access, geometry, place, dxs, blend)


@triton.jit
def lrn_ratios(dy, x, ratios, dy_access, x_access, ratios_access, geometry, formula):
    """The first half of the backward pass for a window with swept axes."""
    place = strips.locate(geometry)
    xs, sums = _read_with_sums(x, x_access, geometry, place)
    dys = strips.read(dy, dy_access, geometry, place, 0, 0)
    results: tl.tuple = ()
    for i in tl.static_range(geometry.length):
        results += (xs[i] * _powers(sums[i], formula)[1] * dys[i],)
    strips.write(ratios, ratios_access, geometry, place, results, None)


@triton.jit
def lrn_backward_from_ratios(
    dy, x, ratios, dx, dy_access, x_access, ratios_access, dx_access, geometry, formula, blend
):
    place = strips.locate(geometry)
    feedbacks = strips.window_sums(ratios, ratios_access, geometry, place, SQUARED=False, MIRRORED=True)
    xs, sums = _read_with_sums(x, x_access, geometry, place)
    dys = strips.read(dy, dy_access, geometry, place, 0, 0)
    dxs: tl.tuple = ()
    for i in tl.static_range(geometry.length):
        dxs += (dys[i] * _powers(sums[i], formula)[0] - xs[i] * formula.feedback * feedbacks[i],)
    strips.write(dx, dx_access, geometry, place, dxs, blend)

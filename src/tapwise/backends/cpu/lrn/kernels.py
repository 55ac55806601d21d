"""Both passes, a tile at a time. The backward pass computes the sums again, so training keeps only the input.

While it computes, each sweep fetches what a later one will need, mostly `ahead` in the next tile.
"""

from typing import NamedTuple

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.lrn.grid import distance_to_next, grow_box, locate
from tapwise.backends.cpu.lrn.power import power
from tapwise.backends.cpu.lrn.sweep import box_field, element, prefetch, read, sweep, whole_field, write
from tapwise.backends.cpu.simd.types import is_absent
from tapwise.backends.schedule import View

Number = float | np.float32


class Factors(NamedTuple):
    """In the type of the arithmetic."""

    k: Number
    scale: Number
    exponent: Number  # -beta
    slope: Number  # -2 * scale * beta
    result: Number
    existing: Number


class Buffer(NamedTuple):
    """Room for a tile, for each thread."""

    start: View
    pitch: int  # elements in a row
    share: int  # and for a thread


@simd.routine
def _write_result(pointer, value, factors, count, overlap, LANES):
    value *= factors.result
    if factors.existing != 0:
        old = read(pointer, count, LANES)
        value = simd.select(simd.iota(LANES) < overlap, old, simd.fma(old, factors.existing, value))
    write(pointer, value, count, LANES)


@simd.routine
def _normalise(squares, operands, plane, row, column, count, overlap, LANES):
    x, y, ahead, factors = operands
    prefetch(x, plane, row, column + ahead, LANES)
    prefetch(y, plane, row, column + ahead, LANES)
    divisor = power(simd.fma(squares, factors.scale, factors.k), factors.exponent)
    value = read(element(x, plane, row, column), count, LANES) * divisor
    _write_result(element(y, plane, row, column), value, factors, count, overlap, LANES)


@simd.routine
def _differentiate(squares, operands, plane, row, column, count, overlap, LANES):
    """The gradient through the numerator, `dy * s ** -beta`, and each window's term `dy * y / s`."""
    dy, x, dx, direct, terms, ahead, factors = operands
    prefetch(dy, plane, row, column + ahead, LANES)
    prefetch(dx, plane, row, column, LANES)
    s = simd.fma(squares, factors.scale, factors.k)
    ratio = read(element(x, plane, row, column), count, LANES) / s
    value = read(element(dy, plane, row, column), count, LANES) * power(s, factors.exponent)
    simd.store(element(direct, plane, row, column), 0, value)
    simd.store(element(terms, plane, row, column), 0, value * ratio)


@simd.routine
def _combine(total, operands, plane, row, column, count, overlap, LANES):
    x, direct, dx, ahead, factors = operands
    prefetch(x, plane, row, column + ahead, LANES)
    through_sums = read(element(x, plane, row, column), count, LANES) * factors.slope
    value = simd.fma(through_sums, total, simd.load(element(direct, plane, row, column), 0, LANES))
    _write_result(element(dx, plane, row, column), value, factors, count, overlap, LANES)


@simd.generic
def _own(buffer, worker):
    """A thread's part of a buffer, and its pitch."""
    if is_absent(buffer):
        return lambda buffer, worker: None
    return lambda buffer, worker: (buffer.start + worker * buffer.share, buffer.pitch)


@simd.routine
def forward(task, worker, x, y, partial, grid, tiles, tasks, factors, LANES):
    for tile in range(task * tiles // tasks, (task + 1) * tiles // tasks):
        volume, box = locate(tile, grid)
        ahead = distance_to_next(tile, grid)
        source = whole_field(x + volume, grid)
        operands = source, whole_field(y + volume, grid), ahead, factors
        sweep(source, _own(partial, worker), grid, box, _normalise, operands, simd.known(1), LANES)


@simd.routine
def backward(task, worker, dy, x, dx, partial, direct, terms, grid, mirrored, tiles, tasks, factors, LANES):
    sums = _own(partial, worker)
    for tile in range(task * tiles // tasks, (task + 1) * tiles // tasks):
        volume, box = locate(tile, grid)
        ahead = distance_to_next(tile, grid)
        windows = grow_box(box, mirrored)  # those that hold an element of the box
        source = whole_field(x + volume, grid)
        held = box_field(_own(direct, worker), windows)
        summed = box_field(_own(terms, worker), windows)
        result = whole_field(dx + volume, grid)
        first = whole_field(dy + volume, grid), source, result, held, summed, ahead, factors
        sweep(source, sums, grid, windows, _differentiate, first, simd.known(1), LANES)
        second = source, held, result, ahead, factors
        sweep(summed, sums, mirrored, box, _combine, second, simd.known(0), LANES)

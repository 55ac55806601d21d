"""Window sums over a box. Each adds up its own terms, so that no value can reach a window that does not hold it.

A field is `(pointer, plane stride, row stride)`, indexed by position in the volume even if it stores only one box.
"""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.lrn.grid import grow
from tapwise.backends.cpu.simd.types import is_absent
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.problems import dtypes

UNROLLED_TERMS = 7  # LLVM's own unrolling suits long loops, and windows are short


@simd.routine
def whole_field(pointer, grid):
    return pointer, grid.rows.size * grid.columns.size, grid.columns.size


@simd.routine
def box_field(buffer, box):
    start, pitch = buffer
    planes, rows, columns = box
    plane_stride = (rows[1] - rows[0]) * pitch
    return start - (planes[0] * plane_stride + rows[0] * pitch + columns[0]), plane_stride, pitch


@simd.routine
def element(field, plane, row, column):
    return field[0] + (plane * field[1] + row * field[2] + column)


@simd.generic
def prefetch(field, plane, row, column, LANES):
    line = CACHE_LINE // dtypes.ITEMSIZE[field[0].dtype]

    def fetch_lines(field, plane, row, column, LANES):
        for i in simd.unrolled((LANES + line - 1) // line):
            simd.prefetch_far(element(field, plane, row, column), i * line)

    return fetch_lines


@simd.outlined
def _read_part(pointer, count, LANES):
    return simd.load(pointer, 0, LANES, count)


@simd.outlined
def _write_part(pointer, vector, count):
    simd.store(pointer, 0, vector, count)


@simd.routine
def read(pointer, count, LANES):
    """Masks are slow on some processors, so only rows shorter than a vector use them."""
    return simd.load(pointer, 0, LANES) if count >= LANES else _read_part(pointer, count, LANES)


@simd.routine
def write(pointer, vector, count, LANES):
    if count >= LANES:
        simd.store(pointer, 0, vector)
    else:
        _write_part(pointer, vector, count)


@simd.routine
def _add(total, term, SQUARES):
    return simd.fma(term, term, total) if SQUARES else total + term


@simd.routine
def _add_terms(total, pointer, terms, step, count, SQUARES, LANES):
    if count < LANES:
        for i in range(terms):
            total = _add(total, _read_part(pointer + i * step, count, LANES), SQUARES)
        return total
    while True:
        total = _add(total, simd.load(pointer, 0, LANES), SQUARES)
        for i in simd.unrolled(UNROLLED_TERMS - 1):
            if i + 1 < terms:
                total = _add(total, simd.load(pointer, (i + 1) * step, LANES), SQUARES)
        terms -= UNROLLED_TERMS
        if terms <= 0:
            return total
        pointer += UNROLLED_TERMS * step


@simd.routine
def _clear(pointer, start, stop, LANES):
    """May run on for less than a vector."""
    while start < stop:
        simd.store(pointer, start, simd.zeros(pointer, LANES))
        start += LANES


@simd.routine
def _sum_rows(source, sums, grid, box, SQUARES, LANES):
    """Sums the window's rows and planes, for every column that it reaches: zeros for those outside the array."""
    planes, rows, columns = box
    start, stop = grow(columns[0], columns[1], grid.columns)
    last = simd.maximum(start, stop - LANES)
    for plane in range(planes[0], planes[1]):
        front, back = grow(plane, plane + 1, grid.planes)
        for row in range(rows[0], rows[1]):
            top, bottom = grow(row, row + 1, grid.rows)
            target = element(sums, plane, row, 0)
            _clear(target, columns[0] - grid.columns.before, start, LANES)
            reached = start
            if back - front == 1 and bottom - top == 1:  # the same as below, with no loops around a single term
                while reached + LANES <= stop:
                    term = simd.load(element(source, plane, row, reached), 0, LANES)
                    simd.store(target, reached, term * term if SQUARES else term)
                    reached += LANES
            while reached < stop:
                column = simd.minimum(reached, last)
                total = simd.zeros(target, LANES)
                for layer in range(front, back):
                    first = element(source, layer, top, column)
                    total = _add_terms(total, first, bottom - top, source[2], stop - start, SQUARES, LANES)
                simd.store(target, column, total)
                reached += LANES
            _clear(target, stop, columns[1] + grid.columns.after, LANES)


@simd.generic
def _prepare(source, partial, grid, box, SQUARES, LANES):
    """The field whose terms remain to be added along one axis."""
    if is_absent(partial):
        return lambda source, partial, grid, box, SQUARES, LANES: source

    def prepare(source, partial, grid, box, SQUARES, LANES):
        sums = box_field(partial, box)
        _sum_rows(source, sums, grid, box, SQUARES, LANES)
        return sums

    return prepare


@simd.routine
def sweep(source, partial, grid, box, finish, operands, SQUARES, LANES):
    """Calls `finish` for each vector in `box` with the window sums of the field `source`, or of its squares.

    `partial` is a buffer and its pitch, or None if the window spans rows alone. A row's last vector overlaps the
    one before, and `finish` is told by how many lanes.
    """
    planes, rows, columns = box
    field = _prepare(source, partial, grid, box, SQUARES, LANES)
    count = columns[1] - columns[0]
    last = simd.maximum(columns[0], columns[1] - LANES)
    for plane in range(planes[0], planes[1]):
        for row in range(rows[0], rows[1]):
            if partial is None:
                top, bottom = grow(row, row + 1, grid.rows)
                first, terms, step = element(field, plane, top, 0), bottom - top, field[2]
            else:
                first, step = element(field, plane, row, -grid.columns.before), grid.step
                terms = grid.terms
            reached = columns[0]
            while reached < columns[1]:
                column = simd.minimum(reached, last)
                total = simd.zeros(first, LANES)
                if partial is None:
                    total = _add_terms(total, first + column, terms, step, count, SQUARES, LANES)
                else:
                    total = _add_terms(total, first + column, terms, step, LANES, simd.known(0), LANES)
                finish(total, operands, plane, row, column, count, reached - column, LANES)
                reached += LANES

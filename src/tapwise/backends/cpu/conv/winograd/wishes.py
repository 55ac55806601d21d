"""A list of cache lines that will soon be needed, which a product prefetches while it computes.

The transforms do too little arithmetic to hide the wait for memory, and the products would leave memory idle.
The list's first word is the number of addresses that follow.
"""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.storage import CACHE_LINE

_WORDS, _LANES = 4096, 8
WISH_BYTES = (_WORDS + _LANES) * 8


@simd.outlined
def wish(wishes, start, rows, row_step, runs, run_step, length, step):
    """Adds the lines of a box, as far as there is room. Either of its last two axes may be the denser one."""
    itemsize, count = simd.address(start + 1) - simd.address(start), wishes[0]
    if run_step < step:
        runs, run_step, length, step = length, step, runs, run_step
    if step * itemsize > CACHE_LINE:
        return
    spread, reach = simd.convert(simd.iota(_LANES), wishes) * CACHE_LINE, (length - 1) * step * itemsize
    if run_step > row_step:
        rows, row_step, runs, run_step = runs, run_step, rows, row_step
    if (run_step * itemsize <= reach + CACHE_LINE) & (run_step > 0):
        runs, reach = 1, reach + (runs - 1) * run_step * itemsize
    for row in range(rows):
        for run in range(runs):
            first = simd.address(start + (row * row_step + run * run_step))
            lines = (first % CACHE_LINE + reach) // CACHE_LINE + 1
            for line in range(0, lines, _LANES):
                simd.store(wishes, count + 1, spread + (first + line * CACHE_LINE))
                count = simd.minimum(count + simd.minimum(lines - line, _LANES), _WORDS - 1)
    wishes[0] = count


@simd.routine
def grant(wishes, granted, count):
    """Prefetches up to `count` lines after the first `granted`, and returns how many that makes."""
    stop = simd.minimum(granted + count, wishes[0])
    while granted < stop:
        granted += 1
        simd.prefetch(simd.pointer_to(wishes[granted], wishes), 0)
    return granted

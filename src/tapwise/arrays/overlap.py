"""Whether two arrays share memory, on any device."""

import numpy as np

from tapwise.arrays.numpy_kind import array_at
from tapwise.problems.spec import Spec

_MAX_WORK = 10_000  # the exact question is NP-complete; real layouts need a handful of steps


def overlap(first: Spec, first_address: int, second: Spec, second_address: int) -> bool:
    """Whether an element of one array may share a byte with an element of the other."""
    if first.device != second.device or not (first.size and second.size):
        return False
    (first_low, first_high), (second_low, second_high) = first.extent, second.extent
    if (
        first_address + first_high * first.itemsize <= second_address + second_low * second.itemsize
        or second_address + second_high * second.itemsize <= first_address + first_low * first.itemsize
    ):
        return False
    try:
        # These arrays are compared but never read, so the memory may be a GPU's.
        arrays = array_at(first_address, first), array_at(second_address, second)
        return np.shares_memory(*arrays, _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True

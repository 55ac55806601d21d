"""Whether two arrays share memory, on any device."""

import numpy as np

from tapwise.arrays.numpy_kind import array_at
from tapwise.problems.spec import Spec

_MAX_WORK = 10_000  # the exact question is NP-complete; real layouts need a handful of steps


def byte_range(spec: Spec) -> tuple[int, int]:
    """`Spec.extent` in bytes."""
    low, high = spec.extent
    return low * spec.itemsize, high * spec.itemsize


def overlap(first: tuple[Spec, int], second: tuple[Spec, int]) -> bool:
    """Whether an element of one array may share a byte with an element of the other. Each is a (Spec, address)."""
    if not (first[0].size and second[0].size):
        return False
    try:
        # These arrays are compared but never read, so the memory may be a GPU's.
        arrays = [array_at(address, spec) for spec, address in (first, second)]
        return np.shares_memory(arrays[0], arrays[1], _MAX_WORK)
    except np.exceptions.TooHardError:
        return True

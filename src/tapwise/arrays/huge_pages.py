"""Asks Linux for huge pages under large results, as NumPy does and PyTorch does not."""

import ctypes
import mmap

#: NumPy's threshold too: the least size that surely holds a whole 2 MiB page.
_LEAST_BYTES = 4 << 20


def are_useful(nbytes: int) -> bool:
    return nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def advise(address: int, nbytes: int) -> None:
    """First writes to fresh memory become four to five times faster. The system is free to ignore this."""
    skipped = -address % mmap.PAGESIZE
    ctypes.pythonapi.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE)

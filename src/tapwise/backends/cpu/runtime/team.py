"""Chooses the threads that run a job: PyTorch's OpenMP team if that is safe, else a private pool.

After each of PyTorch's operations its idle threads spin for milliseconds, so other threads would get no cores.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

from tapwise.backends.cpu.runtime.pool import Pool

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat

_pool = Pool()
_openmp: Callable[..., None] | None = None
_torch_threads: Callable[[], int] | None = None  # None until PyTorch is loaded


def run(function: int, job: int, threads: int) -> None:
    """Calls the C function `function(job)` on several threads, perhaps fewer or more than asked, and waits for them."""
    if _torch_threads is None and hasattr(sys.modules.get("torch"), "get_num_threads"):  # it may be half imported
        _meet_torch()
    # Always the whole team: OpenMP would end the threads left out, and PyTorch would have to start them again.
    if _openmp and _torch_threads and threads <= (team := _torch_threads()):
        _openmp(function, job, team, 0)
    else:
        _pool.run(function, job, threads)


def _meet_torch() -> None:
    global _openmp, _torch_threads
    torch = sys.modules["torch"]
    # Looked up through PyTorch's own library, as a process may hold several copies of OpenMP.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel and not _may_be_forked():
        parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        _openmp = parallel
    _torch_threads = torch.get_num_threads


def _may_be_forked() -> bool:
    """GNU OpenMP, PyTorch's on Linux, waits forever for a parent's threads. The fork may predate this module."""
    if sys.platform != "linux":
        return False
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _forget_threads() -> None:
    global _pool, _openmp
    _pool, _openmp = Pool(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)

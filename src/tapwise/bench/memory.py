"""How much memory a call takes."""

import ctypes
import os
import re
from pathlib import Path

from tapwise.engine.timing import Call

_PROCESS = Path("/proc/self")


def peak_bytes(call: Call, device: str) -> int | None:
    """The most memory that the call holds at once, its results included and its inputs not. None if that is unknown."""
    return _peak_on_host(call) if device == "cpu" else _peak_on_gpu(call, device)


def _peak_on_gpu(call: Call, device: str) -> int:
    import torch

    # Bytes asked for, not bytes given: the latter depend on which blocks earlier rows have left in the allocator.
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    torch.cuda.synchronize(device)
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)


def _peak_on_host(call: Call) -> int | None:
    """The growth of the resident set, which sees every library's allocator. It needs Linux and glibc."""
    reset = _PROCESS / "clear_refs"
    if not os.access(reset, os.W_OK) or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return None
    libc.malloc_trim(0)  # or the call could reuse freed pages unseen
    reset.write_text("5")  # sets the high-water mark to the present size
    before = _high_water_mark()
    _results = call()  # still held while the mark is read
    return max(_high_water_mark() - before, 0)


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())[0])

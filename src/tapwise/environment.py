"""What the process's surroundings decide: the TAPWISE_ variables, the cache folder, the thread count."""

import functools
import os
import sys
from pathlib import Path

import platformdirs

from tapwise.errors import ArgumentError


def variable(name: str) -> str | None:
    """The value of TAPWISE_<NAME>, or None if it is unset or blank."""
    return os.environ.get(f"TAPWISE_{name.upper()}", "").strip() or None


def cache_dir() -> Path:
    """The folder for compiled kernels and tuning results. It may not exist yet."""
    return Path(variable("cache_dir") or platformdirs.user_cache_dir("tapwise")).expanduser()


def thread_count() -> int:
    """Threads for a CPU call: TAPWISE_NUM_THREADS, else PyTorch's setting if it is loaded, else the cores available."""
    if requested := _requested_threads():
        return requested
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):  # it may be half imported
        return int(torch_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _requested_threads() -> int | None:
    text = variable("num_threads")
    if text is None:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"TAPWISE_NUM_THREADS is {text!r}; expected a positive integer")
    return int(text)

"""This machine's devices, as PyTorch and the system describe them."""

import contextlib
import functools
import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tapwise.arrays.samples import is_installed
from tapwise.errors import ArgumentError
from tapwise.problems.spec import device_name


def _cuda() -> Any:
    import torch

    return torch.cuda


def gpu_count() -> int:
    return _cuda().device_count() if is_installed("torch") and _cuda().is_available() else 0


def default() -> str:
    return "cuda:0" if gpu_count() else "cpu"


def checked(device: str) -> str:
    device = device_name(device)
    if device != "cpu" and int(device.partition(":")[2]) >= (count := gpu_count()):
        raise ArgumentError(f"device is {device}; expected cpu or a GPU that PyTorch sees, and it sees {count}")
    return device


@functools.cache
def model(device: str) -> str:
    if device != "cpu":
        return str(_cuda().get_device_name(device))
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = re.findall(r"model name\s*:\s*(.+)", text) or [platform.processor() or platform.machine()]
    # Virtual machines give one name to several generations.
    return ", ".join([names[0], *map(" ".join, re.findall(r"(family|model|part)\s*:\s*(\w+)", text.split("\n\n")[0]))])


def capacity(device: str) -> float:
    """Bytes of memory."""
    if device != "cpu":
        return float(_cuda().get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def cache_bytes(device: str) -> int:
    """The size of a GPU's L2 cache."""
    return int(_cuda().get_device_properties(device).L2_cache_size)


def current(device: str) -> contextlib.AbstractContextManager[Any]:
    """A scope in which `device` is the current one."""
    return contextlib.nullcontext() if device == "cpu" else _cuda().device(device)


def is_capturing(device: str) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph."""
    with current(device):
        return device != "cpu" and bool(_cuda().is_current_stream_capturing())


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed. None is imported."""
    return {name: version for name in packages if (version := _version(name))}


@functools.cache
def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)

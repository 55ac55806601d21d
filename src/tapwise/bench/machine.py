"""The device that rows run on, and its two ceilings: the speed of a copy and of a matrix product."""

import functools
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tapwise import __version__, environment
from tapwise.arrays import devices
from tapwise.arrays.samples import is_installed
from tapwise.engine.timing import Call, Runner, clock_for

_LIBRARIES = ("numpy", "numba", "torch", "triton", "torchvision", "onnxruntime")
_COPY_BYTES = 256 << 20  # several times the largest cache


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    threads: int
    versions: dict[str, str]
    copy_bytes_per_second: float  # read and written
    flops_per_second: dict[str, float]  # for each type of product

    def floor_seconds(self, traffic: int, flops: int, dtype: str) -> float:
        return max(traffic / self.copy_bytes_per_second, flops / self.flops_per_second[dtype] if flops else 0)


def probe(device: str, product_types: Collection[str]) -> Machine:
    ceilings = _probe_cpu(product_types) if device == "cpu" else _probe_gpu(device, product_types)
    return Machine(device, devices.model(device), environment.thread_count(), versions(), *ceilings)


def versions() -> dict[str, str]:
    return {"tapwise": __version__} | devices.versions(_LIBRARIES)


def _best_seconds(call: Call, device: str) -> float:
    call()
    runner, clock = Runner([call]), clock_for(device)
    for _ in range(7):
        runner.take_turn(clock)
    return min(runner.samples)


def _probe_gpu(device: str, product_types: Collection[str]) -> tuple[float, dict[str, float]]:
    import torch

    @functools.cache
    def rate(dtype: str) -> float:
        size = 8192 if dtype.endswith("16") else 4096
        a, b = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=device)
        measured = 2 * size**3 / _best_seconds(lambda: a @ b, device)
        # Three TF32 products, each at half of float16's rate, are as accurate as one in float32.
        return max(measured, rate("float16") / 6) if dtype == "float32" else measured

    source, destination = torch.rand(2, _COPY_BYTES // 4, device=device)
    bandwidth = 2 * _COPY_BYTES / _best_seconds(lambda: destination.copy_(source), device)
    return bandwidth, {dtype: rate(dtype) for dtype in product_types}


def _probe_cpu(product_types: Collection[str]) -> tuple[float, dict[str, float]]:
    threads = environment.thread_count()
    sources, destinations = np.ones((2, threads, _COPY_BYTES // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda: list(pool.map(np.copyto, destinations, sources)), "cpu")
    rate = _cpu_float32_rate() if product_types else 0.0
    # The half types are multiplied as float32, and a vector holds half as many float64.
    rates = {dtype: rate / 2 if dtype == "float64" else rate for dtype in product_types}
    return 2 * sources.nbytes / seconds, rates


def _cpu_float32_rate() -> float:
    if not is_installed("torch"):
        a = np.random.default_rng(0).random((2048, 2048), np.float32)
        return 2 * a.size * len(a) / _best_seconds(lambda: a @ a, "cpu")
    import torch

    # oneDNN's convolution runs at over 90% of peak on AMD processors too, where MKL's `mm` reaches under half.
    x = torch.randn(environment.thread_count(), 128, 66, 66).contiguous(memory_format=torch.channels_last)
    w = torch.randn(128, 128, 3, 3).contiguous(memory_format=torch.channels_last)
    return 2 * len(x) * 64 * 64 * w.numel() / _best_seconds(lambda: torch.conv2d(x, w), "cpu")

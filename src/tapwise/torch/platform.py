"""Whether tapwise's kernels can run on a device."""

import functools
import importlib
import os
import shutil

import torch

_LEAST_CAPABILITY = (8, 0)  # Triton's


@functools.cache
def obstacle(device: str | torch.device) -> str | None:
    """Why `install()` leaves the calls on `device` to the original, or None if it takes them."""
    device = torch.device(device)
    if device.type == "cpu":
        return _import_failure("numba")
    if device.type != "cuda":
        return f"tapwise has no kernels for {device.type} tensors"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"PyTorch does not see {device}"
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < _LEAST_CAPABILITY:
        return "Triton needs compute capability {}.{}, and this GPU has {}.{}".format(*_LEAST_CAPABILITY, *capability)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher, and neither CC, gcc nor clang is to be found"
    return _import_failure("triton")


def _import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return f"{module} cannot be imported: {error}"
    return None

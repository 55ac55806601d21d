"""What algorithms need to know of this machine's GPUs."""

import functools
from typing import Any

import torch

from tapwise.backends.algorithm import Target
from tapwise.errors import ArgumentError


@functools.cache
def describe(device: str) -> Target:
    index = torch.device(device).index
    if index >= torch.cuda.device_count():
        raise ArgumentError(
            f"device is {device}; expected one of the {torch.cuda.device_count()} GPUs that PyTorch sees"
        )
    properties: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch, shared_bytes = properties.gcnArchName.partition(":")[0], properties.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return Target(properties.multi_processor_count, arch, shared_bytes)

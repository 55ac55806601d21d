"""The shape of a processor's vector unit, from which kernels take their widths and tiles."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from tapwise.backends.algorithm import Target
from tapwise.problems import dtypes


class Isa(NamedTuple):
    vector_bytes: int
    registers: int

    def lanes(self, dtype: str) -> int:
        """Elements of `dtype` in one register."""
        return self.vector_bytes // dtypes.ITEMSIZE[dtype]


ISAS = {"avx512": Isa(64, 32), "avx2": Isa(32, 16), "neon": Isa(16, 32), "sse": Isa(16, 16)}


class Processor(NamedTuple):
    """What LLVM generates code for."""

    triple: str
    name: str
    features: str  # "+avx2,-avx512f,..."

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def isa(self) -> Isa:
        if self.is_arm:
            return ISAS["neon"]
        return ISAS["avx512" if self.has("avx512f") else "avx2" if self.has("avx") else "sse"]


@functools.cache
def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def isa_of(target: Target) -> Isa:
    """The host's, unless `target.arch` names another. LLVM splits wide vectors, so each runs on every processor."""
    return host().isa if target.arch == "cpu" else ISAS[target.arch]

"""The places where a solution can run, and the guarded memory that it runs on."""

import numpy as np
import torch

from tapwise.arrays.kind import Frame, Switches
from tapwise.arrays.numpy_kind import NUMPY, byte_strides
from tapwise.backends import catalogue
from tapwise.backends.algorithm import VENDOR, Target
from tapwise.backends.gpu.launch import Launch
from tapwise.problems.spec import Spec
from tests.conformance.interpreter import interpret

POISON = 0xFF  # a NaN in every float type
GUARD = 512  # bytes on each side


class Guarded:
    """An array whose gaps and surroundings hold NaN, so that a stray read shows and a stray write is found."""

    def __init__(self, spec):
        low, high = spec.extent
        self.spec = spec
        self.start = GUARD - low * spec.itemsize
        self.start += -self.start % 16 + (0 if spec.aligned else min(spec.itemsize, 8))
        self.memory = np.full(self.start + high * spec.itemsize + GUARD, POISON, np.uint8)

    @property
    def values(self):
        return self._view(self.memory, self.spec.dtype)

    def tensor(self, memory):
        """The array within `memory`, which is a tensor of the same bytes."""
        elements = memory[self.start : len(memory) - GUARD].view(getattr(torch, self.spec.dtype))
        return elements.as_strided(self.spec.shape, self.spec.strides)

    def surroundings_are_intact(self):
        memory, element = self.memory.copy(), f"V{self.spec.itemsize}"
        self._view(memory, element)[...] = np.void(bytes([POISON] * self.spec.itemsize))
        return bool(np.all(memory == POISON))

    def _view(self, memory, dtype):
        return np.ndarray(self.spec.shape, dtype, memory, self.start, byte_strides(self.spec))


def guarded_workspace(nbytes):
    """It starts at an odd address, as a caller's may."""
    return Guarded(Spec((nbytes,), "uint8", device="cuda", aligned=False))


class Cpu:
    device = "cpu"
    is_fast = True  # enough to try more configurations, and to run twice to check determinism

    def target(self, case):
        return Target(workers=3, switches=Switches(has_vendor=True))  # more than one, and dividing nothing evenly

    def skips(self, case):
        return None

    def run(self, solution, buffers):
        is_vendor = VENDOR in solution.attributes
        arrays = [buffer.tensor(torch.from_numpy(buffer.memory)) if is_vendor else buffer.values for buffer in buffers]
        frame = Frame([buffer.memory.ctypes.data + buffer.start for buffer in buffers], 0, arrays, NUMPY)
        for step in solution.steps:
            self.run_step(step, frame)

    def run_step(self, step, frame):
        step(frame)


class Interpreter(Cpu):
    """Runs the steps made for a small Hopper GPU on the host."""

    device = "cuda"
    is_fast = False

    def target(self, case):
        return Target(4, "sm_90", 227 * 1024, case.tf32, Switches(case.tf32, has_vendor=True))

    def skips(self, case):
        if "bfloat16" in case.line:
            return "the interpreter's bfloat16 arithmetic is wrong"
        return "too large for the interpreter" if case.large else None

    def run_step(self, step, frame):
        if isinstance(step, Launch):
            interpret(step, frame)
        else:
            step(frame)


class Gpu:
    device = "cuda"
    is_fast = True

    def target(self, case):
        return catalogue.target_for("cuda:0", tf32=case.tf32)._replace(switches=Switches(case.tf32, has_vendor=True))

    def skips(self, case):
        return None

    def run(self, solution, buffers):
        copies = [torch.from_numpy(buffer.memory).cuda() for buffer in buffers]
        addresses = [copy.data_ptr() + buffer.start for copy, buffer in zip(copies, buffers, strict=True)]
        is_vendor = VENDOR in solution.attributes
        arrays = [buffer.tensor(copy) if is_vendor else copy for copy, buffer in zip(copies, buffers, strict=True)]
        frame = Frame(addresses, torch.cuda.current_stream().cuda_stream, arrays, None)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # within the contract either way
            for step in solution.steps:
                step(frame)
        for copy, buffer in zip(copies, buffers, strict=True):
            buffer.memory[:] = copy.cpu().numpy()


VENUES = {"cpu": Cpu(), "gpu": Gpu()} if torch.cuda.is_available() else {"cpu": Cpu(), "interpreter": Interpreter()}

"""Runs a CPU kernel directly on NumPy arrays."""

from types import SimpleNamespace

import numpy as np

from tapwise.arrays.kind import Frame
from tapwise.arrays.numpy_kind import NUMPY
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.launch import launch
from tapwise.backends.schedule import View
from tapwise.problems.spec import Spec


def prepare(kernel, tasks=1, workers=1, **arguments):
    """The step and its frame. Arrays among `arguments` become views."""
    arrays, steps = [], []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = View(len(arrays), 0, Spec(value.shape, value.dtype))
            arrays.append(value)
    launch(SimpleNamespace(target=Target(workers), add=steps.append), kernel, tasks, 2**40, **arguments)
    return steps[0], Frame([array.ctypes.data for array in arrays], 0, arrays, NUMPY)


def run(kernel, tasks=1, workers=1, **arguments):
    step, frame = prepare(kernel, tasks, workers, **arguments)
    step(frame)

"""Finds algorithms in the back ends' lists, importing each only when it is first needed."""

import functools
import importlib

from tapwise import environment
from tapwise.backends import cpu, gpu, reference, vendor
from tapwise.backends.algorithm import Algorithm, Target
from tapwise.problems.problem import Problem

NAMES = frozenset(
    name for backend in (cpu, gpu, vendor, reference) for names in backend.ALGORITHMS.values() for name in names
)


def algorithms_for(problem: Problem) -> dict[str, Algorithm]:
    """The algorithms for the problem's type and device, by name, in order of preference."""
    return {
        name: _load(f"{backend.__name__}.{path}")
        for backend in (vendor, cpu if problem.device == "cpu" else gpu, reference)
        for name, path in backend.ALGORITHMS.get(problem.name, {}).items()
    }


def target_for(device: str, threads: int | None = None, tf32: bool = False) -> Target:
    """Describes a device of this machine."""
    if device == "cpu":
        return Target(threads or environment.thread_count())
    from tapwise.backends.gpu.devices import describe

    return describe(device)._replace(tf32=tf32)


@functools.cache
def _load(path: str) -> Algorithm:
    module, _, class_name = path.rpartition(".")
    algorithm: Algorithm = getattr(importlib.import_module(module), class_name)()
    return algorithm

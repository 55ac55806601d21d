"""What a search found, as data, and which requests it answers."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tapwise.arrays import devices
from tapwise.engine.options import EFFORTS
from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.parsing import parse
from tapwise.problems.problem import Problem
from tapwise.problems.spec import Spec
from tapwise.version import __version__

NEARBY = 2  # the factor by which each size, and the thread count, may differ from those that were timed
_SHORT_AXIS = 16  # kernels treat axes below this apart, so those must match


class Timing(NamedTuple):
    """One candidate's outcome."""

    algorithm: str
    rank: int  # of its configuration in the algorithm's list
    seconds: float | None
    fault: str | None = None  # why it has no time


@dataclass(frozen=True)
class Entry:
    problem: str  # its text, which names no particular GPU
    constraints: str
    machine: str  # the device's model, and the versions that bear on the times
    workers: int  # threads or multiprocessors
    effort: str
    timings: tuple[Timing, ...]  # in order of preference

    @functools.cached_property
    def parsed(self) -> Problem:
        return parse(self.problem)

    @property
    def family(self) -> str:
        return family_of(self.parsed, self.constraints)

    @property
    def identity(self) -> str:
        """A later search replaces an entry of the same identity."""
        return repr((self.problem, self.constraints, self.machine, self.workers, self.effort))

    def distance(self, problem: Problem, workers: int) -> float:
        """The largest factor between its sizes and those of a problem of its family."""
        ours, theirs = ((*_sizes(p), count) for p, count in ((self.parsed, self.workers), (problem, workers)))
        return max(max(pair) / max(min(pair), 1) for pair in zip(ours, theirs, strict=True))

    def as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS} | {"timings": [t._asdict() for t in self.timings]}

    @classmethod
    def from_json(cls, data: Any) -> "Entry":
        """Checks all of it, as it may come from anywhere."""
        fields = _checked("the entry", data, _FIELDS)
        timings = tuple(Timing(**_checked("a timing", timing, _TIMING_FIELDS)) for timing in fields["timings"])
        entry = replace(cls(**fields), timings=timings)
        arguments.one_of("effort", entry.effort, EFFORTS[1:])
        arguments.integer("workers", entry.workers, least=1)
        if not entry.timings or entry.timings[0].seconds is None:
            raise ArgumentError("timings has no winner; expected the first to have seconds")
        for timing in entry.timings:
            if not 0 <= timing.rank < 1 << 16 or not 0 <= (timing.seconds or 0) < 1e9:
                raise ArgumentError(f"a timing is {timing}; expected a plausible rank and seconds")
        arguments.check_64_bits(workers=(entry.workers,), sizes=(0, *_sizes(entry.parsed)))
        return entry


_FIELDS = {"problem": str, "constraints": str, "machine": str, "workers": int, "effort": str, "timings": list}
_TIMING_FIELDS = {"algorithm": str, "rank": int, "seconds": float | int | None, "fault": str | None}


def _checked(name: str, data: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(data, dict) or data.keys() != fields.keys():
        raise ArgumentError(f"{name} has other fields; expected {', '.join(fields)}")
    for field, kind in fields.items():
        if not isinstance(data[field], kind):
            raise ArgumentError(f"{field} is of type {type(data[field]).__name__}; expected {kind}")
    return data


def text_of(problem: Problem) -> str:
    return re.sub(r" cuda:[0-9]+", " cuda", str(problem))


@functools.cache
def machine_of(device: str) -> str:
    versions = devices.versions(("numba", "torch") if device == "cpu" else ("triton", "torch"))
    named = (f"{name} {version}" for name, version in ({"tapwise": __version__} | versions).items())
    return f"{devices.model(device)}; {', '.join(named)}"


def family_of(problem: Problem, constraints: str) -> str:
    """All of a request but its batch and image size."""

    def traits(name: str, spec: Spec) -> tuple[Any, ...]:
        order = spec.image_order if name in problem.images else spec.order
        layout = spec.dtype, spec.aligned, order, spec.same_layout(spec.dense(order=order))
        if name in problem.images:
            return (*layout, spec.shape[1])
        return (*layout, spec.shape if problem.images else tuple(min(size, _SHORT_AXIS) for size in spec.shape[1:]))

    operands = {name: traits(name, spec) for name, spec in problem.operands.items()}
    settings = {name: value for name, value in problem.settings().items() if name != "x_shape"}
    return repr((problem.name, problem.device == "cpu", operands, settings, tuple(problem.blend), constraints))


def _sizes(problem: Problem) -> tuple[int, ...]:
    return tuple(size for spec in problem.operands.values() for size in spec.shape)

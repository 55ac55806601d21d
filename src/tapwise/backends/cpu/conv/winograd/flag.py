"""A word of scratch memory that a kernel raises, and steps that depend on it."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

from tapwise.arrays.kind import Frame, Step
from tapwise.backends.schedule import Schedule, View


def _word(flag: View, frame: Frame) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(flag.address(frame))


def lowered_flag(schedule: Schedule) -> View:
    flag = schedule.scratch((1,), "int64")

    def lower(frame: Frame) -> None:
        _word(flag, frame).value = 0

    schedule.add(lower)
    return flag


@dataclass(frozen=True)
class Conditional:
    """Steps that run, and so compile, only if the flag is as expected."""

    flag: View
    raised: bool
    steps: tuple[Step, ...]

    def applies(self, frame: Frame) -> bool:
        return _word(self.flag, frame).value == self.raised

    def __call__(self, frame: Frame) -> None:
        if self.applies(frame):
            for step in self.steps:
                step(frame)


@contextlib.contextmanager
def only_if(schedule: Schedule, flag: View, *, raised: bool) -> Iterator[None]:
    """Makes one `Conditional` of the steps that are added within."""
    first = len(schedule.steps)
    yield
    schedule.steps[first:] = [Conditional(flag, raised, tuple(schedule.steps[first:]))]

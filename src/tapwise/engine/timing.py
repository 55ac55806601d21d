"""Times contestants in turns, so that a drifting clock rate or a busy neighbour touches all alike."""

import contextlib
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

type Call = Callable[[], Any]

_MOST_TURNS = 51
_LONGEST_SPIN = 0.5  # seconds; OpenBLAS's workers spin for about 0.1 s, and OpenMP's for less


class Clock(ABC):
    #: A turn is a batch of calls that lasts about this long.
    batch_seconds: float

    @abstractmethod
    def wait(self) -> None:
        """Returns when the device has finished its work. Raises if that work has left the device unusable."""

    @abstractmethod
    def settle(self) -> None:
        """Returns when nothing of the previous turn is left running."""

    @abstractmethod
    def time(self, calls: Iterable[Call]) -> float:
        """The seconds that the calls take back to back."""


class HostClock(Clock):
    batch_seconds = 0.02

    def wait(self) -> None:
        """Calls on the CPU are synchronous."""

    def settle(self) -> None:
        deadline, nap = time.perf_counter() + _LONGEST_SPIN, 0.005
        while time.perf_counter() < deadline:
            before = time.process_time()
            time.sleep(nap)
            if time.process_time() - before < nap / 10:
                return

    def time(self, calls: Iterable[Call]) -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - start


class GpuClock(Clock):
    """Events around a whole batch: the host's time counts when it cannot keep the GPU busy, and only then."""

    batch_seconds = 0.004

    def __init__(self, device: str) -> None:
        import torch

        torch.cuda.set_device(device)
        self._synchronize = torch.cuda.synchronize
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def wait(self) -> None:
        self._synchronize()

    settle = wait

    def time(self, calls: Iterable[Call]) -> float:
        self._start.record()
        for call in calls:
            call()
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


def clock_for(device: str) -> Clock:
    return HostClock() if device == "cpu" else GpuClock(device)


class Runner:
    """One contestant's calls, one for each set of inputs, and the times that they have taken."""

    def __init__(
        self, calls: Sequence[Call], scope: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> None:
        self.calls, self.scope = calls, scope
        self.samples: list[float] = []  # seconds a call, for each turn
        self._rotation = itertools.cycle(calls)
        self._estimate = math.inf

    def once(self) -> Any:
        """The result for the first set of inputs."""
        with self.scope():
            return self.calls[0]()

    def take_turn(self, clock: Clock, settle: bool = True) -> None:
        if settle:
            clock.settle()
        with self.scope():
            if self._estimate == math.inf:
                self._estimate = clock.time([next(self._rotation)])
                if self._estimate > clock.batch_seconds:  # a turn in itself, and too dear to throw away
                    return self.samples.append(self._estimate)
            if self._estimate < 2 * clock.batch_seconds:
                next(self._rotation)()  # untimed: wakes the threads, or gives the GPU work while the host gets ahead
            count = math.ceil(clock.batch_seconds / max(self._estimate, 1e-6))
            self._estimate = clock.time(itertools.islice(self._rotation, count)) / count
        self.samples.append(self._estimate)


def turns(runners: Sequence[Runner], seconds: float) -> Iterator[Runner]:
    """Whose turn it is. Each runner has an equal share of `seconds`, and a few turns however slow it is."""
    spent = dict.fromkeys(runners, 0.0)
    for turn in range(_MOST_TURNS):
        for runner, used in spent.items():
            least = 5 if used < seconds else 3 if used < 3 * seconds else 2
            if turn == len(runner.samples) and (turn < least or used < seconds / len(runners)):
                start = time.perf_counter()
                yield runner
                spent[runner] += time.perf_counter() - start

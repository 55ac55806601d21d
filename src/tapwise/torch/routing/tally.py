"""`report()`: where the calls went."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tapwise.ops.operator import MEMO_SIZE, OBSERVERS, Recorded

_SHOWN = 20  # lines under each heading


class Entry(NamedTuple):
    """The calls of one problem that went one way."""

    route: str  # "own", "vendor" or "untouched"
    problem: str
    reason: str  # the algorithm's name, or why the original ran
    calls: int


@dataclass(frozen=True)
class Report:
    """Each pass of a layer counts as a call. `entries` has the most frequent first."""

    entries: tuple[Entry, ...]

    @property
    def own(self) -> int:
        """Calls that ran on tapwise's kernels."""
        return self._total("own")

    @property
    def vendor(self) -> int:
        """Calls for which tapwise chose cuDNN, MIOpen or oneDNN."""
        return self._total("vendor")

    @property
    def untouched(self) -> int:
        """Calls that tapwise could not take, and left to the original."""
        return self._total("untouched")

    def _total(self, route: str) -> int:
        return sum(entry.calls for entry in self.entries if entry.route == route)

    def __str__(self) -> str:
        lines = []
        for route in "own", "vendor", "untouched":
            entries = [entry for entry in self.entries if entry.route == route]
            lines.append(f"{route}: {self._total(route)} calls")
            lines += [f"{entry.calls:8}  {entry.problem}  [{entry.reason}]" for entry in entries[:_SHOWN]]
            if len(entries) > _SHOWN:
                lines.append(f"{'':8}  and {len(entries) - _SHOWN} more problems, in `entries`")
        return "\n".join(lines)


#: By identity, which is quick to hash. Their text is made only when they are folded into `_lines`.
_recent: Counter[Recorded] = Counter()
_lines: Counter[tuple[str, str, str]] = Counter()
_lock = threading.RLock()


def report() -> Report:
    """The calls that this process has made while tapwise was installed. Print it to see their problems."""
    with _lock:
        _fold()
        return Report(tuple(Entry(*line, calls) for line, calls in _lines.most_common()))


@contextlib.contextmanager
def counting() -> Iterator[None]:
    OBSERVERS.append(_count)
    yield
    OBSERVERS.remove(_count)


def count_untouched(problem: str, reason: str) -> None:
    with _lock:
        _add("untouched", problem, reason, 1)


def _count(call: Recorded) -> None:
    with _lock:
        _recent[call] += 1
        if len(_recent) >= MEMO_SIZE:
            _fold()


def _fold() -> None:
    for call, calls in _recent.items():
        _add("vendor" if call.algorithm == "vendor" else "own", str(call.problem), str(call.algorithm), calls)
    _recent.clear()


def _add(route: str, problem: str, reason: str, calls: int) -> None:
    """A run with a new image size at every step must not fill the memory."""
    is_full = len(_lines) >= MEMO_SIZE and (route, problem, reason) not in _lines
    _lines[(route, "further problems", "various") if is_full else (route, problem, reason)] += calls

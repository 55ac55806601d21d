"""What a run finds, and the figures that sum it up."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tapwise.bench.machine import Machine


@dataclass
class Entry:
    """One contestant's outcome on one pass of one row."""

    name: str
    seconds: float | None = None  # the median over its turns
    spread: float | None = None  # the median distance of a turn from that, as a fraction of it
    turns: int = 0
    peak_bytes: int | None = None
    workspace_limit: int | None = None
    stand_in: str | None = None  # the type that it ran in, if not the row's
    error: float | None = None  # relative to the oracle, of its worst result
    wrong: str | None = None  # the name of that result, if it breaks the contract
    failure: str | None = None  # why it has no time

    @property
    def is_sound(self) -> bool:
        return self.failure is None and self.wrong is None


@dataclass
class Measurement:
    """One pass of one row."""

    suite: str
    label: str
    operator: str
    problem: str
    dtype: str | None  # None if the line names its own
    pass_name: str
    tolerance: float
    floor_seconds: float | None = None
    ours: list[Entry] = field(default_factory=list)  # one for each set of options
    peers: list[Entry] = field(default_factory=list)
    group: str = ""  # such as the memory order

    def peer(self, name: str) -> Entry | None:
        return next((peer for peer in self.peers if peer.name == name), None)


class Line(NamedTuple):
    """One of our entries, and how it compares. A wrong or failed one has no figures."""

    measurement: Measurement
    ours: Entry

    def ratio(self, peer_name: str) -> float | None:
        """The peer's time over ours."""
        peer = self.measurement.peer(peer_name)
        return self._over_our_time(peer.seconds if peer else None)

    @property
    def floor_share(self) -> float | None:
        return self._over_our_time(self.measurement.floor_seconds)

    @property
    def peer_peak_bytes(self) -> int | None:
        return next((peer.peak_bytes for peer in self.measurement.peers if peer.peak_bytes is not None), None)

    @property
    def memory_fraction(self) -> float | None:
        ours, peer = self.ours.peak_bytes, self.peer_peak_bytes
        return ours / peer if ours and peer and self.ours.is_sound else None

    def _over_our_time(self, seconds: float | None) -> float | None:
        return seconds / self.ours.seconds if seconds and self.ours.seconds and self.ours.is_sound else None


class Summary(NamedTuple):
    mean: float  # geometric
    worst: float
    worst_row: str
    rows: int  # that have the figure


@dataclass
class Section:
    """The lines that one mean is taken over."""

    suite: str
    operator: str
    group: str
    dtype: str | None
    pass_name: str
    contestant: str
    lines: list[Line]

    @property
    def title(self) -> str:
        variant = self.contestant.removeprefix("tapwise").strip()
        title = ", ".join(filter(None, (self.operator, self.group, self.dtype, self.pass_name, variant)))
        return f"{self.suite}: {title}" if self.suite else title

    @property
    def peer_names(self) -> list[str]:
        return list(dict.fromkeys(peer.name for line in self.lines for peer in line.measurement.peers))

    def ratio(self, peer_name: str) -> Summary | None:
        return self._summarise([line.ratio(peer_name) for line in self.lines])

    @property
    def floor_share(self) -> Summary | None:
        return self._summarise([line.floor_share for line in self.lines])

    @property
    def memory_fraction(self) -> Summary | None:
        return self._summarise([line.memory_fraction for line in self.lines], less_is_better=True)

    def _summarise(self, figures: Sequence[float | None], less_is_better: bool = False) -> Summary | None:
        known = [(figure, line.measurement.label) for figure, line in zip(figures, self.lines, strict=True) if figure]
        if not known:
            return None
        worst = max(known) if less_is_better else min(known)
        return Summary(statistics.geometric_mean(figure for figure, _ in known), *worst, len(known))


def sections(measurements: Iterable[Measurement]) -> list[Section]:
    grouped: dict[tuple[str, str, str, str | None, str, str], list[Line]] = {}
    for m in measurements:
        for ours in m.ours:
            grouped.setdefault((m.suite, m.operator, m.group, m.dtype, m.pass_name, ours.name), []).append(
                Line(m, ours)
            )
    return [Section(*key, lines) for key, lines in grouped.items()]


@dataclass
class Report:
    machines: list[Machine] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def faults(self) -> int:
        """How many of our entries are wrong or have failed."""
        return sum(not ours.is_sound for measurement in self.measurements for ours in measurement.ours)

    def as_json(self) -> dict[str, Any]:
        def plain(summary: Summary | None) -> dict[str, Any] | None:
            return summary._asdict() if summary else None

        summaries = [
            {key: getattr(section, key) for key in ("suite", "operator", "group", "dtype", "pass_name", "contestant")}
            | {"ratios": {name: plain(section.ratio(name)) for name in section.peer_names}}
            | {"floor_share": plain(section.floor_share), "memory_fraction": plain(section.memory_fraction)}
            for section in sections(self.measurements)
        ]
        return {"format": 1, "faults": self.faults} | asdict(self) | {"summaries": summaries}

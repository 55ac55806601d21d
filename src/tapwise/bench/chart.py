"""A benchmark's ratios as a chart."""

import os
from pathlib import Path
from typing import Any

from tapwise.arrays.samples import is_installed
from tapwise.bench.results import Report, Section, sections
from tapwise.errors import ArgumentError

_FORMATS = (".png", ".svg", ".pdf")
_BAR_INCHES, _MARGIN_INCHES = 0.2, 1.0


def check_destination(path: Path) -> None:
    """Refuses before the benchmark what would fail after it."""
    if path.suffix.lower() not in _FORMATS or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"--plot is {str(path)!r}; expected a {', '.join(_FORMATS)} file in a writable folder")
    if not is_installed("matplotlib"):
        raise ArgumentError("--plot needs matplotlib; expected the extra tapwise[bench] to be installed")


def draw(report: Report, path: Path) -> None:
    """A panel for each table, with a bar for each row and peer."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = [section for section in sections(report.measurements) if any(map(section.ratio, section.peer_names))]
    if not panels:
        raise ArgumentError("--plot has no ratio to draw; expected at least one peer to have run")
    heights = [_MARGIN_INCHES + _BAR_INCHES * len(s.lines) * (len(s.peer_names) + 0.5) for s in panels]
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # labels are the user's text
        figure = Figure((9, sum(heights)), layout="constrained")
        figure.suptitle(", ".join(machine.name for machine in report.machines), fontsize="medium")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for (axes,), section in zip(grid, panels, strict=True):
            _draw_panel(axes, section)
        try:
            figure.savefig(path)
        except OSError as error:
            raise ArgumentError(f"--plot is {str(path)!r}; expected a file to write: {error.strerror}") from None


def _draw_panel(axes: Any, section: Section) -> None:
    thickness = 1 / (len(section.peer_names) + 0.5)
    for index, peer in enumerate(section.peer_names):
        if summary := section.ratio(peer):
            ratios = {row: ratio for row, line in enumerate(section.lines) if (ratio := line.ratio(peer))}
            places = [row + (index - (len(section.peer_names) - 1) / 2) * thickness for row in ratios]
            # Bars grow from a tie, so that a loss points the other way.
            lengths, label = [ratio - 1 for ratio in ratios.values()], f"{peer}: mean {summary.mean:.2f}×"
            bars = axes.barh(places, lengths, thickness, left=1, label=label)
            axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios.values()], padding=2, fontsize="x-small")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(section.lines)), [line.measurement.label[:60] for line in section.lines])
    axes.invert_yaxis()
    axes.set_title(section.title, loc="left", fontsize="medium")
    axes.set_xlabel("the peer's time over tapwise's")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)

"""A benchmark's results as text."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tapwise.bench.machine import Machine
from tapwise.bench.results import Entry, Line, Measurement, Section, Summary
from tapwise.cli import terminal

_RATIO, _SHARE, _FRACTION = "{:.2f}×", "{:.0%}", "{:.2f}"
_LONGEST_NOTE = 400  # characters of a failure; the JSON has it all


def print_machine(console: Console, machine: Machine) -> None:
    threads = f", {machine.threads} threads" if machine.device == "cpu" else ""
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    rates = "".join(f", {dtype} {rate / 1e9:,.0f} GFLOP/s" for dtype, rate in machine.flops_per_second.items())
    console.print(f"{machine.name}{threads}; {versions}")
    console.print(f"Ceilings: copy {machine.copy_bytes_per_second / 1e9:,.1f} GB/s{rates}")


def print_section(console: Console, section: Section) -> None:
    table = _section_table(section, in_full=True)
    if console.measure(table, options=console.options.update_width(2 * console.width)).maximum > console.width:
        table = _section_table(section, in_full=False)
    console.print()
    console.print(section.title, style="bold")
    console.print(table)
    for note in _notes(section):
        console.print(note, soft_wrap=True)


def _section_table(section: Section, in_full: bool) -> Table:
    """Unless `in_full`, the peers' times and the peaks are left to their ratios."""
    lines = section.lines

    def summed_up(form: str, summary: Summary | None) -> list[str]:
        return [form.format(summary.mean), form.format(summary.worst)] if summary else []

    columns = [("tapwise", [_time(line.ours, " WRONG") for line in lines])]
    for name in section.peer_names:
        peers = [line.measurement.peer(name) for line in lines]
        ratios = [_show(_RATIO, line.ratio(name)) for line in lines]
        if in_full:
            columns.append((_peer_header(section, name), [_time(peer, "*") if peer else "" for peer in peers]))
        else:
            ratios = [ratio + "*" * bool(peer and peer.wrong) for ratio, peer in zip(ratios, peers, strict=True)]
        header = "ratio" if in_full else _peer_header(section, name)
        columns.append((header, ratios + summed_up(_RATIO, section.ratio(name))))
    shares = [_show(_SHARE, line.floor_share) for line in lines]
    columns.append(("of floor", shares + summed_up(_SHARE, section.floor_share)))
    if in_full:
        columns.append(("peak MiB", [_peaks(line) for line in lines]))
    fractions = [_show(_FRACTION, line.memory_fraction) for line in lines]
    columns.append(("of peer's", fractions + summed_up(_FRACTION, section.memory_fraction)))

    table = _table("row", *(header for header, _ in columns))
    labels = [(line.measurement.label, _style(line.ours)) for line in lines]
    for index, (label, style) in enumerate(labels + [("mean", "bold"), ("worst", "bold")] * (len(lines) > 1)):
        table.add_row(label, *(cells[index] if index < len(cells) else "" for _, cells in columns), style=style)
    return table


def print_overview(console: Console, sections: Sequence[Section]) -> None:
    """A line for each table."""

    def cell(form: str, summary: Summary | None) -> str:
        return f"{_show(form, summary.mean)} ({_show(form, summary.worst)})" if summary else ""

    peers = list(dict.fromkeys(name for section in sections for name in section.peer_names))
    table = _table("mean (worst)", "right", *peers, "of floor", "of peer's peak")
    for section in sections:
        right = sum(line.ours.is_sound for line in section.lines)
        ratios = [cell(_RATIO, section.ratio(name)) for name in peers]
        figures = *ratios, cell(_SHARE, section.floor_share), cell(_FRACTION, section.memory_fraction)
        style = None if right == len(section.lines) else "red"
        table.add_row(section.title, f"{right}/{len(section.lines)}", *figures, style=style)
    console.print()
    console.print(table)


def one_line(measurement: Measurement) -> str:
    """A row's outcome, for a log."""
    ours = (f"{entry.name} {_time(entry, ' WRONG')}" for entry in measurement.ours)
    return ", ".join([*ours, *(f"{peer.name} {_time(peer, '*')}" for peer in measurement.peers)])


def _table(label: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(label, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", overflow="fold")
    return table


def _style(ours: Entry) -> str | None:
    return None if ours.is_sound else "red"


def _show(form: str, figure: float | None) -> str:
    return "" if figure is None else form.format(figure)


def _time(entry: Entry, mark_of_wrong: str) -> str:
    if entry.seconds is None:
        return "failed"
    return terminal.duration(entry.seconds) + (mark_of_wrong if entry.wrong else "")


def _entries(section: Section, name: str) -> list[tuple[Line, Entry]]:
    return [(line, peer) for line in section.lines if (peer := line.measurement.peer(name))]


def _peer_header(section: Section, name: str) -> str:
    stand_ins = {peer.stand_in for _, peer in _entries(section, name)}
    return f"{name} in {stand_ins.pop()}" if len(stand_ins) == 1 and None not in stand_ins else name


def _peaks(line: Line) -> str:
    ours, peer = (None if n is None else f"{n / 2**20:.1f}" for n in (line.ours.peak_bytes, line.peer_peak_bytes))
    return f"{ours} / {peer}" if ours and peer else ours or ""


def _notes(section: Section) -> Iterator[str]:
    yield from _failures([(line, line.ours) for line in section.lines], "tapwise")
    for line in section.lines:
        if line.ours.wrong:
            yield f"tapwise is WRONG on {_inaccuracy(line, line.ours)}"
    for name in section.peer_names:
        entries = _entries(section, name)
        yield from _failures(entries, name)
        if wrong := [(line, peer) for line, peer in entries if peer.wrong]:
            worst = max(wrong, key=lambda pair: pair[1].error or 0)
            yield f"* {name} is outside our contract on {len(wrong)} of {len(entries)}; most on {_inaccuracy(*worst)}"
        if _peer_header(section, name) == name:
            yield from (f"{name} ran {x.measurement.label} in {peer.stand_in}" for x, peer in entries if peer.stand_in)
        if len(section.lines) > 1 and (ratio := section.ratio(name)):
            partial = f"; the mean is of {ratio.rows} rows" if ratio.rows < len(section.lines) else ""
            yield f"Worst against {name}: {ratio.worst_row}{partial}"


def _inaccuracy(line: Line, entry: Entry) -> str:
    measurement = line.measurement
    return f"{measurement.label}: {entry.wrong} has an error of {entry.error:.1e}, over {measurement.tolerance:.0e}"


def _failures(entries: list[tuple[Line, Entry]], name: str) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for line, entry in entries:
        if entry.failure is not None:
            rows.setdefault(entry.failure, []).append(line.measurement.label)
    for failure, labels in rows.items():
        # A compiler's message opens with source code and ends with the cause.
        half = _LONGEST_NOTE // 2
        shown = failure if len(failure) <= _LONGEST_NOTE else f"{failure[:half]} … {failure[-half:]}"
        yield f"{name} failed on {'; '.join(labels)}: {shown}"

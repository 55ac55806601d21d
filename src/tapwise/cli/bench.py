"""`tapwise bench`."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tapwise import environment
from tapwise.bench import chart, models, run
from tapwise.bench.contest import Settings
from tapwise.bench.results import Report, sections
from tapwise.bench.rows import read_rows, suite_names
from tapwise.bench.workload import PASSES
from tapwise.bench.workloads import PEER_NAMES
from tapwise.cli import bench_tables, terminal
from tapwise.engine import options
from tapwise.errors import ArgumentError
from tapwise.problems.dtypes import FLOATS

_GPU_DTYPES = ["float16", "bfloat16", "float32"]


def bench(
    sources: Annotated[
        list[str],
        typer.Argument(help=f"Problem lines, files of them, or the suites {', '.join(suite_names())}, {models.SUITE}."),
    ],
    device: terminal.Device = None,
    dtypes: Annotated[
        list[str] | None,
        typer.Option("--dtype", help="For lines that name none. By default float32, and on a GPU both half types too."),
    ] = None,
    passes: Annotated[
        list[str] | None, typer.Option("--passes", "--pass", help="forward, step (forward and every gradient) or both.")
    ] = None,
    peers: Annotated[
        list[str] | None,
        typer.Option("--peers", "--peer", help=f"Any of {', '.join(PEER_NAMES)}; or none. By default those installed."),
    ] = None,
    workspace_limit: Annotated[
        str | None, typer.Option(metavar="BYTES", help="Also time tapwise under this limit, such as 64MiB.")
    ] = None,
    memory_fraction: Annotated[
        float | None, typer.Option(help="Also time tapwise with its peak held to this fraction of the first peer's.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="For timing each pass of a row. By default 1 on a CPU and 0.2 on a GPU.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=0, help="Processes that compile ahead. By default one a core, for a GPU's rows.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and send the tables to standard error.")] = False,
    output: Annotated[Path | None, typer.Option(help="Keep the JSON in this file, up to date after each row.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the ratios into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Check and time tapwise beside the libraries that it replaces.

    The exit status is 1 if a result of tapwise is wrong or fails, and 2 if the request is wrong. Examples:

    tapwise bench deform --memory-fraction 0.6

    tapwise bench 'lrn x=8x96x55x55:last size=5' --passes forward --peers pytorch,copy
    """
    report = Report()
    with terminal.clean_errors():
        # A wrong TAPWISE_ variable is refused here, and not by every row.
        environment.thread_count()
        options.current()
        settings = Settings(
            peers and terminal.choices("--peers", peers, [*PEER_NAMES, "none"]),
            _positive("--seconds", seconds),
            None if workspace_limit is None else terminal.byte_count("--workspace-limit", workspace_limit),
            _positive("--memory-fraction", memory_fraction),
        )
        device = terminal.device(device)
        dtypes = terminal.choices("--dtype", dtypes or (["float32"] if device == "cpu" else _GPU_DTYPES), FLOATS)
        passes = terminal.choices("--passes", passes or PASSES, PASSES)
        of_rows = [source for source in sources if source.strip().lower() != models.SUITE]
        rows = [row for source in of_rows for row in read_rows(source, device, dtypes)]
        tasks: list[run.AnyTask] = [*run.plan(rows, passes)] if of_rows else []
        if of_rows != sources:
            tasks += models.tasks(device, passes)
        if plot is not None:
            chart.check_destination(plot)
        _save(report, output)
    try:
        jobs = run.default_jobs(tasks) if jobs is None else jobs
        _measure(tasks, settings, jobs, report, terminal.console(stderr=as_json), output)
    finally:
        if as_json:
            typer.echo(_json(report))
    if plot is not None:
        with terminal.clean_errors():
            chart.draw(report, plot)
    if report.faults:
        terminal.console(stderr=True).print(f"tapwise was wrong or failed {report.faults} time(s)", style="red")
        raise typer.Exit(1)


def _measure(
    tasks: Sequence[run.AnyTask], settings: Settings, jobs: int, report: Report, tables: Console, output: Path | None
) -> None:
    """Adds to `report`, and prints each suite when it ends or is interrupted."""
    log = terminal.console(stderr=True)
    with run.Run(tasks, settings) as running:
        with terminal.progress(log) as progress:
            if jobs:
                compiling = progress.add_task("compiling", total=len(tasks))
                for _ in running.compile_ahead(jobs):
                    progress.advance(compiling)
            progress.add_task("measuring the machine", total=None)
            try:
                report.machines = running.probe()
            except Exception as cause:
                log.print(f"The ceilings could not be measured, so no row has a floor: {cause!r}")
        for probed in report.machines:
            bench_tables.print_machine(tables, probed)

        for _, suite in itertools.groupby(tasks, key=lambda task: task.suite):
            first = len(report.measurements)
            try:
                with terminal.progress(log) as progress:
                    bar = progress.add_task("", total=len(tasks))
                    for task in suite:
                        progress.update(bar, description=str(task), completed=len(report.measurements), refresh=True)
                        report.measurements.append(measured := running.measure(task))
                        _save(report, output)
                        if not log.is_terminal:
                            outcome = bench_tables.one_line(measured)
                            log.print(f"[{len(report.measurements)}/{len(tasks)}] {task}: {outcome}", soft_wrap=True)
            finally:
                for section in sections(report.measurements[first:]):
                    bench_tables.print_section(tables, section)
    if 1 < len(printed := sections(report.measurements)) < sum(len(section.lines) for section in printed):
        bench_tables.print_overview(tables, printed)


def _positive(option: str, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise ArgumentError(f"{option} is {value}; expected a positive number")
    return value


def _json(report: Report) -> str:
    return json.dumps(report.as_json(), indent=1)


def _save(report: Report, output: Path | None) -> None:
    try:
        if output is not None:
            output.write_text(_json(report))
    except OSError as error:
        raise ArgumentError(f"--output is {str(output)!r}; expected a file to write: {error.strerror}") from None

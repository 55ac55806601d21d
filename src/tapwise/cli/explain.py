"""`tapwise explain`."""

from typing import Annotated

import typer
from rich.console import Console

from tapwise.cli import requests, terminal
from tapwise.engine import chooser, selection
from tapwise.engine.entries import Entry
from tapwise.engine.lines import Line


def explain(
    problem: Annotated[list[str], typer.Argument(help="A problem line, as in an error message or the log.")],
    device: terminal.Device = None,
    dtype: requests.Dtype = "float32",
    workspace_limit: requests.Limit = None,
    require: requests.Require = None,
    exclude: requests.Exclude = None,
) -> None:
    """Show each algorithm's answer to a problem, and which is chosen and why. Nothing is compiled or run.

    Example:

    tapwise explain 'conv x=8x96x56x56:last w=96x1x7x7 padding=3 groups=96' --exclude vendor
    """
    console, line = terminal.console(), Line.of("the problem line", " ".join(problem))
    with terminal.clean_errors():
        (request,) = requests.read([line], device, dtype, workspace_limit, require, exclude, search="off")
        with request.posed() as (options, target):
            console.print(f"{request.problem}\nunder {options}", soft_wrap=True)
            table = terminal.table("algorithm", "attributes", "workspace", "declined")
            for name, attributes, workspace, declined in chooser.candidates(request.problem, options, target):
                size = f"{workspace:,} bytes" if workspace or not declined else ""
                table.add_row(name, ", ".join(sorted(attributes)), size, declined or "")
            console.print(table)
            solution, grounds, entry = selection.select(request.problem, options, target)
    console.print(f"Chosen: {solution.name}, by {grounds}", style="bold", soft_wrap=True)
    console.print(f"Configuration {solution.rank}, with {solution.workspace_bytes:,} bytes of workspace")
    if entry is not None:
        _print_timings(console, entry)


def _print_timings(console: Console, entry: Entry) -> None:
    table = terminal.table("algorithm", "configuration", "time")
    for name, rank, seconds, fault in entry.timings:
        outcome = str(fault) if seconds is None else terminal.duration(seconds)
        table.add_row(terminal.printable(name), str(rank), terminal.printable(outcome))
    console.print(table)

"""`tapwise tune`."""

from pathlib import Path
from typing import Annotated

import typer

from tapwise.arrays import devices
from tapwise.cli import requests, terminal
from tapwise.cli.requests import Request
from tapwise.engine import chooser, selection, trial
from tapwise.engine.lines import Line, read_lines
from tapwise.engine.options import EFFORTS
from tapwise.engine.selection import Selection
from tapwise.errors import ArgumentError, NoAlgorithmError


def tune(
    problems: Annotated[list[str] | None, typer.Argument(help="Problem lines, each in quotes.")] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="A file with a problem on each line, such as a log.")
    ] = None,
    search: Annotated[str, typer.Option(help="fast or exhaustive.")] = "exhaustive",
    again: Annotated[bool, typer.Option("--again", help="Search even if the cache has an answer.")] = False,
    device: terminal.Device = None,
    dtype: requests.Dtype = "float32",
    workspace_limit: requests.Limit = None,
    require: requests.Require = None,
    exclude: requests.Exclude = None,
) -> None:
    """Time the algorithms for some problems, and keep the winners for every later program.

    The exit status is 1 if a search failed, and 2 if the request is wrong. To record a model and tune it:

    TAPWISE_LOG=model.txt python train.py

    tapwise tune --file model.txt
    """
    with terminal.clean_errors():
        lines = [Line.of(f"problem {number}", text) for number, text in enumerate(problems or [], 1)]
        lines += [line for file in files or [] for line in read_lines(file, str(file))]
        if not lines:
            raise ArgumentError("there is nothing to tune; expected problem lines or --file")
        effort = terminal.choices("--search", [search], EFFORTS[1:])[0]
        given = requests.read(lines, device, dtype, workspace_limit, require, exclude, search=effort)
        distinct = list({(request.problem, request.options): request for request in given}.values())
        for request in distinct:
            _check(request)

        console, failures = terminal.console(), 0
        with terminal.progress(console) as progress:
            bar = progress.add_task("", total=len(distinct))
            for done, request in enumerate(distinct):
                progress.update(bar, description=str(request.problem), completed=done, refresh=True)
                with request.posed() as constraints:
                    chosen = (selection.searched if again else selection.select)(request.problem, *constraints)
                failures += chosen.grounds == selection.FAILED
                console.print(f"[{done + 1}/{len(distinct)}] {request.problem}: {_outcome(chosen)}", soft_wrap=True)
    if failures:
        raise typer.Exit(1)


def _check(request: Request) -> None:
    """Refuses before the first search what would stop a later one."""
    problem = request.problem
    with request.line.blamed(), request.posed() as constraints:
        if (needed := trial.least_memory(problem)) > (capacity := devices.capacity(problem.device)):
            raise ArgumentError(
                f"a search needs {needed >> 30:,} GiB; expected it to fit in the {capacity / 2**30:.1f} GiB "
                f"of {problem.device}"
            )
        try:
            chooser.choose(problem, *constraints)
        except NoAlgorithmError as error:
            raise ArgumentError(str(error)) from None


def _outcome(chosen: Selection) -> str:
    seconds = chosen.entry and chosen.entry.timings[0].seconds
    return f"{chosen.solution.name}{f', {terminal.duration(seconds)}' if seconds else ''}, by {chosen.grounds}"

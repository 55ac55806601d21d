"""`tapwise cache`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli import terminal
from tapwise.engine import cache, lines
from tapwise.errors import ArgumentError

app = typer.Typer(no_args_is_help=True, help="List, move or delete tuning results.")


@app.command("list")
def list_entries() -> None:
    """Show the tuning results, for each kind of machine."""
    console, entries = terminal.console(), cache.entries()
    for machine in sorted({entry.machine for entry in entries}):
        table = terminal.table("problem", "workers", "search", "winner", "time")
        for entry in sorted((entry for entry in entries if entry.machine == machine), key=lambda e: e.identity):
            winner = entry.timings[0]
            line, time = f"{entry.problem} {entry.constraints}", terminal.duration(winner.seconds or 0)
            table.add_row(*map(terminal.printable, (line, str(entry.workers), entry.effort, winner.algorithm, time)))
        console.print(terminal.printable(machine), style="bold")
        console.print(table)
    console.print(f"{_count(len(entries))} in {cache.folder()}", soft_wrap=True)


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="The file to write. By default, standard output.")] = None,
) -> None:
    """Write all tuning results to one JSON file, for other machines of the same kind.

    Example: tapwise cache export tuning.json
    """
    entries = cache.entries()
    if file is None:
        return typer.echo(cache.export(entries), nl=False)
    with _writing(file):
        file.write_text(cache.export(entries))
    terminal.console().print(f"Exported {_count(len(entries))} to {file}", soft_wrap=True)


@app.command("import")
def import_entries(file: Annotated[Path, typer.Argument(help="A file from `tapwise cache export`.")]) -> None:
    """Add exported results to the cache. They replace those for the same requests on the same kind of machine.

    Example: tapwise cache import tuning.json
    """
    with _writing(cache.folder()):
        text = lines.read_text(file, str(file), "a file from `tapwise cache export`")
        entries = list(cache.read_export(text, str(file)))  # all are checked before any is written
        for entry in entries:
            cache.save(entry)
    terminal.console().print(f"Imported {_count(len(entries))} into {cache.folder()}", soft_wrap=True)


@app.command()
def clear() -> None:
    """Delete all tuning results. Compiled kernels stay."""
    count = len(cache.entries())
    with _writing(cache.folder()):
        cache.clear()
    terminal.console().print(f"Deleted {_count(count)} from {cache.folder()}", soft_wrap=True)


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    with terminal.clean_errors():
        try:
            yield
        except OSError as error:
            raise ArgumentError(f"{path} cannot be written: {error.strerror or error}") from None

"""What the subcommands share: output, progress, errors and the spelling of options."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tapwise.arrays import devices
from tapwise.errors import ArgumentError, Error
from tapwise.problems import arguments

_LOG_WIDTH = 200  # columns where there is no terminal to fit
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N, for lines that name none. By default a GPU if there is one.")
]


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is: labels and file names are the user's."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _LOG_WIDTH
    return made


@contextlib.contextmanager
def clean_errors() -> Iterator[None]:
    """Turns the library's errors into a message and exit status 2, as for a wrong option."""
    try:
        yield
    except Error as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        console(stderr=True).print(f"error: {message}", style="red", soft_wrap=True)
        raise typer.Exit(2) from None


def progress(on: Console) -> Progress:
    what = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), what
    # Few redraws, as the rows need the cores.
    return Progress(*columns, console=on, transient=True, expand=True, refresh_per_second=1, disable=not on.is_terminal)


def device(given: str | None) -> str:
    return devices.checked(given.strip().lower()) if given else devices.default()


def table(*headers: str) -> Table:
    """Its cells are plain text, if the console's are."""
    return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 0.01 else (seconds * 1e3, "ms")
    return f"{value:.{int(value < 100)}f} {unit}"


def printable(text: str) -> str:
    """Text from a file, with its control characters spelled out so that the terminal does not obey them."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def choices(option: str, given: Collection[str], allowed: Collection[str]) -> list[str]:
    """The names in an option that may be repeated or hold a list with commas."""
    names = [name.strip().lower() for text in given for name in text.split(",")]
    return [arguments.one_of(option, name, list(allowed)) for name in dict.fromkeys(names)]


def byte_count(option: str, text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+(?= *[kmg]))?) *(?:([kmg])i?)?b?", text.strip().lower())
    if match is None:
        raise ArgumentError(f"{option} is {text!r}; expected a number of bytes, such as 1000000, 512K or 64MiB")
    return int(float(match[1]) * _UNITS[match[2] or ""])

"""The problems to time, from suites, files and single lines."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tapwise.errors import ArgumentError
from tapwise.problems.parsing import PROBLEM_TYPES, parse
from tapwise.problems.problem import Problem

_SUITES = Path(__file__).with_name("suites")
_DATA = re.compile(r"\sdata\s*=\s*(\S*)", re.IGNORECASE)


class Row(NamedTuple):
    suite: str  # or the file's name; empty for a single line
    place: str  # where a message should say that it stands
    label: str
    problem: Problem
    data: str | None  # names the values to fill the arrays with, which are no part of a problem


def suite_names() -> list[str]:
    return sorted({path.name.partition(".")[0] for path in _SUITES.glob("*.txt")})


def read_rows(source: str, device: str = "cpu", dtypes: Sequence[str] = ("float32",)) -> list[Row]:
    """The rows of a suite, a file or one problem line. A line that names no type gives a row for each of `dtypes`."""
    word = source.strip().lower()
    if word in suite_names():
        for_cpu = _SUITES / f"{word}.cpu.txt"
        path = for_cpu if device == "cpu" and for_cpu.exists() else _SUITES / f"{word}.txt"
        return _read_file(path, word, device, dtypes)
    if not os.path.exists(source) and ("=" in source or word in PROBLEM_TYPES):
        return list(_read_line(source, "", "the problem line", device, dtypes))
    return _read_file(Path(source), source, device, dtypes)


def _read_file(path: Path, suite: str, device: str, dtypes: Sequence[str]) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(
            f"{suite}: {error.strerror}; expected a file of problems, a problem line "
            f"or one of the suites {', '.join(suite_names())}"
        ) from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{suite} has the byte {error.object[error.start]:#x}; expected UTF-8 text") from None
    rows = [
        row
        for number, line in enumerate(text.split("\n"), 1)
        if line.partition("#")[0].strip()
        for row in _read_line(line, suite, f"{suite}, line {number}", device, dtypes)
    ]
    if not rows:
        raise ArgumentError(f"{suite} holds no problem; expected one on each line")
    return rows


def _read_line(line: str, suite: str, place: str, device: str, dtypes: Sequence[str]) -> Iterator[Row]:
    text, _, label = (" ".join(part.split()) for part in line.partition("#"))
    data = _DATA.search(text)
    try:
        problems = [parse(_DATA.sub("", text, count=1), dtype=dtype, device=device) for dtype in dtypes]
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from None
    for problem in dict.fromkeys(problems):
        yield Row(suite, place, label or text.lower(), problem, data[1].lower() if data else None)

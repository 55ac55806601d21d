"""The problems to time, from suites, files and single lines."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tapwise.arrays.samples import fits_tensors
from tapwise.bench.workload import STEP, Workload
from tapwise.bench.workloads import WORKLOADS
from tapwise.engine.lines import Line, read_lines
from tapwise.errors import ArgumentError
from tapwise.problems import arguments, contract
from tapwise.problems.dtypes import BY_LOWER_CASE
from tapwise.problems.parsing import PROBLEM_TYPES, parse
from tapwise.problems.problem import OVERWRITE, Problem

_SUITES = Path(__file__).with_name("suites")
_DATA = re.compile(r" data=(\S*)")


class Row(NamedTuple):
    suite: str  # or the file's name; empty for a single line
    place: str  # where it stands, for messages
    label: str
    problem: Problem  # always a forward pass
    passes: tuple[str, ...]
    dtype: str | None  # None if the line names its own
    data: str | None  # names the values in the arrays, which are no part of a problem
    options: dict[str, Any]  # that the line gives

    @property
    def workload(self) -> Workload[Any]:
        return WORKLOADS[self.problem.name]

    @property
    def tolerance(self) -> float:
        return contract.tolerance(self.problem, self.options.get("tf32", self.workload.allows_tf32()))

    @property
    def product_type(self) -> str:
        return contract.product_type(self.problem)

    @property
    def text(self) -> str:
        """A line that gives this row again."""
        return f"{self.problem} data={self.data}" if self.data else str(self.problem)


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
        return _read_line(Line.of("the problem line", source), "", device, dtypes)
    return _read_file(Path(source), source, device, dtypes)


def _read_file(path: Path, suite: str, device: str, dtypes: Sequence[str]) -> list[Row]:
    expected = f"a file of problems, a problem line or one of the suites {', '.join(suite_names())}"
    return [row for line in read_lines(path, suite, expected) for row in _read_line(line, suite, device, dtypes)]


def _read_line(line: Line, suite: str, device: str, dtypes: Sequence[str]) -> list[Row]:
    data = match[1] if (match := _DATA.search(line.text)) else None
    own_dtype = next((word for word in line.text.split() if word in BY_LOWER_CASE), None)
    label = f"{line.comment}, {own_dtype}" if line.comment and own_dtype else line.comment or line.text
    rows = []
    with line.blamed():
        text, options = line.split()
        for dtype in dtypes[:1] if own_dtype else dtypes:
            problem, passes = _forward_and_passes(parse(_DATA.sub("", text, count=1), dtype=dtype, device=device), data)
            rows.append(Row(suite, line.place, label, problem, passes, None if own_dtype else dtype, data, options))
    return rows


def _forward_and_passes(problem: Problem, data: str | None) -> tuple[Problem, tuple[str, ...]]:
    """A backward problem is timed as the step that it is part of, unless it has a workload of its own."""
    name = problem.name if problem.name in WORKLOADS else problem.name.partition("_backward")[0]
    workload = WORKLOADS[arguments.one_of("the operator to time", name, list(WORKLOADS))]
    if data is not None and data not in workload.data:
        raise ArgumentError(f"data is {data!r}; expected {' or '.join(workload.data) or f'none for {name}'}")
    if problem.is_empty:
        raise ArgumentError("an array has no elements; expected some work to time")
    if problem.blend != OVERWRITE or any(s.extent[0] for key, s in problem.operands.items() if key in problem.outputs):
        raise ArgumentError("the result is blended or has a negative stride; expected one that the call can allocate")
    if problem.device != "cpu" and not fits_tensors(problem):
        raise ArgumentError("an array has a negative stride or an opaque type; expected a PyTorch tensor's on a GPU")
    if name == problem.name:
        return problem, workload.passes_of(problem)
    return workload.forward_of(problem), (STEP,)

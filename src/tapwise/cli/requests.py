"""Problem lines as a program's calls would pose them: with options, and the array library's switches."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from tapwise.arrays import devices, samples
from tapwise.arrays.kind import Switches
from tapwise.backends.algorithm import ATTRIBUTES, DETERMINISTIC, Target
from tapwise.cli import terminal
from tapwise.engine import options
from tapwise.engine.lines import Line
from tapwise.engine.options import Options
from tapwise.ops.request import constraints
from tapwise.problems.dtypes import FLOATS
from tapwise.problems.parsing import parse
from tapwise.problems.problem import Problem

Dtype = Annotated[str, typer.Option(help="The type for lines that name none.")]
Limit = Annotated[str | None, typer.Option(metavar="BYTES", help="The most scratch memory, such as 64MiB.")]
Require = Annotated[list[str] | None, typer.Option(help=f"Attributes to require, of {', '.join(ATTRIBUTES)}.")]
Exclude = Annotated[list[str] | None, typer.Option(help="Attributes to exclude.")]


class Request(NamedTuple):
    line: Line
    problem: Problem
    options: Options

    @contextlib.contextmanager
    def posed(self) -> Iterator[tuple[Options, Target]]:
        """Within, PyTorch's flags agree with the options, as those of a program that logged this line did."""
        problem, chosen = self.problem, self.options
        if problem.switches is None or not samples.library_for(problem).is_torch:
            yield constraints(problem, chosen, Switches())
            return
        from torch.backends import cudnn

        from tapwise.arrays.torch_kind import TORCH

        tf32 = cudnn.allow_tf32 if chosen.tf32 is None else chosen.tf32
        with cudnn.flags(enabled=True, benchmark=True, deterministic=DETERMINISTIC in chosen.require, allow_tf32=tf32):
            yield constraints(problem, chosen, TORCH.switches(problem.switches, problem.device))


def read(
    lines: list[Line],
    device: str | None,
    dtype: str,
    limit: str | None,
    require: Require,
    exclude: Exclude,
    **more: Any,
) -> list[Request]:
    """A line's own options override those of the command, which override the environment's."""
    if limit is not None:
        more["workspace_limit"] = terminal.byte_count("--workspace-limit", limit)
    for name, given in (("require", require), ("exclude", exclude)):
        if given:
            more[name] = terminal.choices(f"--{name}", given, ATTRIBUTES)
    device, dtype = terminal.device(device), terminal.choices("--dtype", [dtype], FLOATS)[0]
    requests = []
    for line in lines:
        with line.blamed():
            text, changes = line.split()
            problem = parse(text, dtype=dtype, device=device)
            devices.checked(problem.device)
            with options.options(**more | changes):
                requests.append(Request(line, problem, options.current()))
    return requests

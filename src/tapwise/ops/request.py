"""A call without its data, and its solution."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tapwise.arrays.kind import Array, Switches
from tapwise.backends import catalogue
from tapwise.backends.algorithm import DETERMINISTIC, Target
from tapwise.engine import chooser, selection
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError, NoAlgorithmError
from tapwise.problems import arguments, dtypes
from tapwise.problems.problem import Problem
from tapwise.problems.spec import Spec, channels_last

if TYPE_CHECKING:
    from tapwise.ops.operator import Operator

_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


class Request(NamedTuple):
    operator: Operator
    problem: Problem
    specs: dict[str, Spec]  # of the operands in order, under the operator's names and with the caller's order of axes

    @classmethod
    def create(cls, operator: Operator, given: Mapping[str, Spec], settings: Mapping[str, Any], blend: Any) -> Request:
        for name in operator.arrays:
            if name not in given and name not in operator.optional:
                raise ArgumentError(f"{name} is None; expected an array")
        keywords = dict(settings)
        is_moved = _is_channels_last(keywords.pop("layout", None), given)
        moved = (operator.images or operator.problem_type.images) if is_moved else ()
        if is_moved and isinstance(shape := keywords.get("x_shape"), tuple) and len(shape) > 2:
            keywords["x_shape"] = (shape[0], shape[-1], *shape[1:-1])
        for name, spec in given.items():
            keywords[name] = spec.permute(0, -1, *range(1, spec.ndim - 1)) if name in moved and spec.ndim > 2 else spec
        try:
            problem = (operator.create or operator.problem_type.create)(**keywords, blend=blend)
        except ArgumentError as error:
            if not moved:
                raise
            raise ArgumentError(f"{error} (shapes are shown with the channel axis second)") from None

        specs = {name: given[name] for name in operator.arrays if name in given}
        for name in operator.results:
            if (spec := getattr(problem, name)) is not None:
                if blend is not None and name not in given:
                    raise ArgumentError(f"out has None for {name}; expected an array to blend into")
                specs[name] = spec.permute(*channels_last(spec.ndim)) if name in moved else spec
        return cls(operator, problem, specs)


def _is_channels_last(layout: Any, specs: Mapping[str, Spec]) -> bool:
    ndim = next(iter(specs.values())).ndim
    if layout is None or ndim not in _LAYOUTS:  # the problem will complain of the rank
        return False
    return arguments.one_of(f"layout, for arrays of {ndim} axes,", layout, _LAYOUTS[ndim]).endswith("C")


def opaque_type(specs: Mapping[str, Spec], arrays: Mapping[str, Array]) -> Any:
    """The one type of the arrays whose Specs give only its size, or None if there are none."""
    types = {
        name: array.dtype for name, array in arrays.items() if name in specs and specs[name].dtype in dtypes.OPAQUE
    }
    first = next(iter(types), "")
    for name, dtype in types.items():
        if dtype != types[first]:
            raise ArgumentError(f"{name} has dtype {dtype}; expected {types[first]}, the dtype of {first}")
    return types.get(first)


def constraints(problem: Problem, options: Options, switches: Switches) -> tuple[Options, Target]:
    """The options and the target for the chooser, with the array library's switches folded in."""
    tf32 = switches.tf32 if options.tf32 is None else options.tf32
    if switches.deterministic:
        options = options._replace(require=options.require | {DETERMINISTIC})
    target = catalogue.target_for(problem.device, tf32=tf32)
    return options, target._replace(switches=switches, workspace_limit=options.workspace_limit)


def solve(problem: Problem, options: Options, switches: Switches) -> chooser.Solution:
    try:
        return selection.select(problem, *constraints(problem, options, switches)).solution
    except NoAlgorithmError:
        if not switches.warn_only:
            raise
    solution = solve(problem, options, switches._replace(deterministic=False, warn_only=False))
    warnings.warn(f"tapwise has no deterministic algorithm for '{problem}'", stacklevel=2)
    return solution

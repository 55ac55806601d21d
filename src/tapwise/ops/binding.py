"""Matches a function's arrays with a problem's operands, and runs a solution on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tapwise.arrays.kind import Array, Kind
from tapwise.arrays.overlap import overlap
from tapwise.backends import catalogue
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.problem import Problem
from tapwise.problems.relayout import Relayout
from tapwise.problems.spec import Spec, channels_last

if TYPE_CHECKING:
    from tapwise.ops.operator import Operator

_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


class Request(NamedTuple):
    """A call without its data."""

    operator: Operator
    problem: Problem
    specs: dict[str, Spec]  # of each operand, with the axes in the caller's order

    @classmethod
    def create(cls, operator: Operator, specs: Mapping[str, Spec], settings: Mapping[str, Any], blend: Any) -> Request:
        for name in operator.arrays:
            if name not in specs and name not in operator.optional:
                raise ArgumentError(f"{name} is None; expected an array")
        keywords = {**operator.fixed, **settings}
        moved = operator.problem_type.images if _is_channels_last(keywords.pop("layout", None), specs) else ()
        for name, spec in specs.items():
            keywords[name] = spec.permute(0, -1, *range(1, spec.ndim - 1)) if name in moved and spec.ndim > 2 else spec
        try:
            problem = operator.problem_type.create(**keywords, blend=blend)
        except ArgumentError as error:
            if not moved:
                raise
            raise ArgumentError(f"{error} (shapes are shown with the channel axis second)") from None
        operands = problem.operands
        if blend is not None and (lacking := [name for name in operands if name not in specs]):
            raise ArgumentError(f"out has None for {lacking[0]}; expected an array to blend into")
        shown = {name: s.permute(*channels_last(s.ndim)) if name in moved else s for name, s in operands.items()}
        return cls(operator, problem, shown)


def _is_channels_last(layout: Any, specs: Mapping[str, Spec]) -> bool:
    ndim = next(iter(specs.values())).ndim
    if layout is None or ndim not in _LAYOUTS:  # the problem will complain of the rank
        return False
    return arguments.one_of(f"layout, for arrays of {ndim} axes,", layout, _LAYOUTS[ndim]).endswith("C")


class Binding:
    """A request and its solution, with all that can be worked out ahead of the call."""

    def __init__(self, request: Request, solution: chooser.Solution) -> None:
        operator, problem, specs = self.request = request
        self.solution = solution
        self._device = problem.device
        self._inputs = [operator.arrays.index(name) for name in problem.inputs if name in specs]
        self._outputs = [operator.results.index(name) for name in problem.outputs if name in specs]
        self._allocators: dict[Kind, list[Callable[[], Array] | None]] = {}

    def run(self, kind: Kind, arrays: Sequence[Array], outs: Sequence[Array] = (), workspace: Array = None) -> Any:
        """The arrays must fit the request. `outs` is empty, or has an array or None for each result."""
        allocators = self._allocators.get(kind) or self._make_allocators(kind)
        if outs:
            arrays = self._protect_inputs(kind, arrays, outs)
            results = [make() if out is None and make else out for make, out in zip(allocators, outs, strict=True)]
        else:
            results = [make and make() for make in allocators]
        operands = [arrays[index] for index in self._inputs] + [results[index] for index in self._outputs]
        if workspace is None:
            kind.run(self.solution.steps, operands, self._device, self.solution.workspace_bytes)
        else:
            kind.run(self.solution.steps, [*operands, workspace], self._device, 0)
        return results[0] if len(results) == 1 else tuple(results)

    def _make_allocators(self, kind: Kind) -> list[Callable[[], Array] | None]:
        operator, _, specs = self.request
        self._allocators[kind] = [kind.allocator(specs[name]) if name in specs else None for name in operator.results]
        return self._allocators[kind]

    def _protect_inputs(self, kind: Kind, arrays: Sequence[Array], outs: Sequence[Array]) -> list[Array]:
        """`arrays`, with a copy in place of each one that writing to `outs` would spoil."""
        operator, problem, specs = self.request
        written = {name: out for name, out in zip(operator.results, outs, strict=True) if out is not None}
        places = {name: (specs[name], kind.address(out)) for name, out in written.items()}
        for first, second in itertools.combinations(places, 2):
            if overlap(*places[first], *places[second]):
                raise ArgumentError(f"out's arrays for {first} and {second} share memory; expected separate ones")
        for name, out in written.items():
            kind.claim(f"out ({name})", out)

        def is_spoilt(spec: Spec, address: int) -> bool:
            return any(
                overlap(spec, address, *place) and not (problem.elementwise and place == (spec, address))
                for place in places.values()
            )

        return [
            _duplicate(kind, array, specs[name])
            if name in specs and is_spoilt(specs[name], kind.address(array))
            else array
            for name, array in zip(operator.arrays, arrays, strict=True)
        ]


def _duplicate(kind: Kind, array: Array, spec: Spec) -> Array:
    """A copy with the same strides, so that the solution still fits it."""
    low, high = spec.extent
    span = Spec((high - low,), spec.dtype, device=spec.device)
    storage = kind.allocator(span)()
    source = kind.view(array, span, low)
    copy = Relayout(kind.spec(kind.signature("src", source)), span)
    solution = chooser.choose(copy, Options(), catalogue.target_for(spec.device))
    kind.run(solution.steps, [source, storage], spec.device, solution.workspace_bytes)
    return kind.view(storage, spec, -low)

"""Runs a solution on a function's arrays."""

import itertools
from collections.abc import Mapping

from tapwise.arrays.kind import Array, Kind, Switches
from tapwise.arrays.overlap import byte_range, overlap
from tapwise.backends.algorithm import VENDOR
from tapwise.engine.chooser import Solution
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError
from tapwise.ops.request import Request, opaque_type, solve
from tapwise.problems.relayout import Relayout
from tapwise.problems.spec import Spec


class Binding:
    """All that can be worked out ahead of the calls whose arrays are like those of `example`.

    `example` has the inputs, the results that the caller supplies and perhaps a "workspace", in that order.
    """

    def __init__(
        self, request: Request, solution: Solution, kind: Kind, example: Mapping[str, Array], workspace: Spec | None
    ) -> None:
        operator, problem, specs = request
        self._kind, self._elementwise = kind, problem.elementwise
        dtype, slots = opaque_type(specs, example), {name: slot for slot, name in enumerate(specs)}
        new = {
            slots[name]: kind.result_allocator(spec, VENDOR in solution.attributes, dtype)
            for name, spec in specs.items()
            if name not in example
        }
        self._run = kind.runner(solution.steps, problem.device, new, 0 if workspace else solution.workspace_bytes)
        self._results = [slots.get(name) for name in operator.results]
        self._only_result = self._results[0] if len(self._results) == 1 else None

        self._names = list(example)
        self._specs = [specs[name] for name in example if name in specs] + ([workspace] if workspace else [])
        written = [index for index, name in enumerate(example) if name not in operator.arrays]
        self._written = [(index, operator.label(self._names[index])) for index in written]
        # For each written array and each one before it, the distances between them at which their bytes interleave.
        self._hazards = [
            (earlier, later, range(low - later_high + 1, high - later_low))
            for (earlier, (low, high)), (later, (later_low, later_high)) in itertools.combinations(
                enumerate(map(byte_range, self._specs if written else ())), 2
            )
            if later in written
        ]
        self._input_count = len(example) - len(written)

    def run(self, arrays: tuple[Array, ...]) -> Array:
        """The result, or a tuple if the operator has several. `arrays` may have None for those that are absent."""
        operands = [*arrays] if len(arrays) == len(self._names) else [array for array in arrays if array is not None]
        if self._written:
            self._prepare_writes(operands)
        self._run(operands)
        if self._only_result is not None:
            return operands[self._only_result]
        return tuple([None if slot is None else operands[slot] for slot in self._results])

    def _prepare_writes(self, operands: list[Array]) -> None:
        """Checks the arrays that will be written, and puts a copy in place of each input that they would spoil."""
        kind, specs = self._kind, self._specs
        addresses = [*map(kind.address, operands)]
        for earlier, later, distances in self._hazards:
            if addresses[later] - addresses[earlier] in distances:
                places = (specs[earlier], addresses[earlier]), (specs[later], addresses[later])
                replaceable = earlier < self._input_count and self._names[later] != "workspace"
                if (replaceable and self._elementwise and places[0] == places[1]) or not overlap(*places):
                    continue
                if not replaceable:
                    raise ArgumentError(
                        f"{self._names[later]} shares memory with {self._names[earlier]}; expected a separate array"
                    )
                operands[earlier] = _duplicate(kind, operands[earlier], specs[earlier])
        for index, label in self._written:
            kind.claim(label, operands[index])


def _duplicate(kind: Kind, array: Array, spec: Spec) -> Array:
    """A copy with the same strides, so that the solution still fits it."""
    low, high = spec.extent
    span = spec.dense((high - low,))
    operands = [kind.view(array, span, low)]
    solution = solve(Relayout(kind.describe("src", operands[0]), span), Options(), Switches())
    kind.runner(solution.steps, spec.device, {1: kind.allocator(span, array.dtype)}, solution.workspace_bytes)(operands)
    return kind.view(operands[1], spec, -low)

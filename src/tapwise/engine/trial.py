"""Runs solutions on arrays of its own, so that a search never touches the caller's."""

import math
from collections.abc import Sequence

from tapwise.arrays import kind_of, samples
from tapwise.arrays.kind import Array
from tapwise.backends.algorithm import VENDOR
from tapwise.engine.chooser import Solution
from tapwise.engine.timing import Call, clock_for
from tapwise.problems import contract
from tapwise.problems.problem import OVERWRITE, Problem


def least_memory(problem: Problem) -> int:
    """The operands, a second set of results to compare with, and room for the comparison."""
    spans = {name: (spec.extent[1] - spec.extent[0]) * spec.itemsize for name, spec in problem.operands.items()}
    return sum(span * (3 if name in problem.outputs else 1) for name, span in spans.items())


class Trial:
    def __init__(self, problem: Problem, tf32: bool, on_tensors: bool) -> None:
        self.clock = clock_for(problem.device)
        self._problem, self._library = problem, samples.Torch() if on_tensors else samples.Numpy()
        self._tolerance = 2 * contract.tolerance(problem, tf32)  # both results may be off
        specs = list(problem.operands.items())
        inputs = [spec for name, spec in specs if name in problem.inputs]
        self._inputs = [self._library.random(spec, samples.Fill(), seed) for seed, spec in enumerate(inputs)]
        self._outputs = {slot: spec for slot, (name, spec) in enumerate(specs) if name in problem.outputs}
        self._kind = kind_of("a sample", self._inputs[0])

    def run(self, solution: Solution) -> tuple[float, list[Array]]:
        """The seconds of one run, compiling aside, and its results. What it leaves unwritten is not a number."""
        for step in solution.steps:
            getattr(step, "compile", lambda: None)()
        run = self._kind.runner(solution.steps, self._problem.device, {}, solution.workspace_bytes)
        results = self._blank_results()
        return self.clock.time([lambda: run([*self._inputs, *results])]), results

    def call(self, solution: Solution) -> Call:
        """What a user's call would do. It allocates its results if it can, as the vendor's kernels must."""
        kind, outputs = self._kind, self._outputs
        new, arrays = {}, self._inputs
        if self._problem.blend != OVERWRITE or any(spec != spec.dense(order=spec.order) for spec in outputs.values()):
            arrays = arrays + self._blank_results()
        else:
            new = {slot: kind.result_allocator(spec, VENDOR in solution.attributes) for slot, spec in outputs.items()}
        run = kind.runner(solution.steps, self._problem.device, new, solution.workspace_bytes)
        return lambda: run([*arrays])

    def disagreement(self, results: Sequence[Array], trusted: Sequence[Array]) -> float | None:
        """The relative error, if it is more than the contract explains."""
        # Both ways, as `error` passes over what is not finite in its second array.
        pairs = zip([*results, *trusted], [*trusted, *results], strict=True)
        error = max(self._library.error(*pair, is_rounded=bool(self._tolerance)) for pair in pairs)
        return error if error > self._tolerance else None

    def _blank_results(self) -> list[Array]:
        value = 1.0 if self._problem.blend.existing else math.nan
        return [self._library.filled(spec, value) for spec in self._outputs.values()]

"""`tw.algorithms` and `tw.plan`: the choice of algorithm, apart from the call."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tapwise import environment
from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array, Kind, Switches
from tapwise.arrays.overlap import overlap
from tapwise.engine import chooser
from tapwise.engine import options as engine_options
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError
from tapwise.ops.binding import Binding, Request
from tapwise.ops.operator import OPERATORS, constraints, solve
from tapwise.problems.problem import OVERWRITE, Problem
from tapwise.problems.spec import Spec


def algorithms(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[chooser.Candidate]:
    """Each algorithm's answer to the call `function(*args, **kwargs)` under the current options, preferred first.

    A `Spec` may stand in for any array. Nothing is compiled or run.
    """
    request, state = _describe(function, args, kwargs)
    return chooser.candidates(request.problem, *constraints(request.problem, *state))


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Plan":
    """Chooses the algorithm for the call `function(*args, **kwargs)` under the current options.

    A `Spec` may stand in for any array.

    Example:
        >>> p = tw.plan(tw.deform_conv, x, offset, w, padding=1)
        >>> y = p(x, offset, w, workspace=np.empty(p.workspace_bytes, np.uint8))
    """
    request, state = _describe(function, args, kwargs)
    return Plan(Binding(request, solve(request.problem, *state)))


class Plan:
    """A problem bound to an algorithm. It owns no memory, may be shared by threads, and is not differentiable."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._fitting: set[tuple[str, Kind, Any]] = set()  # signatures that have passed `_check`

    @property
    def problem(self) -> Problem:
        """What is computed. Its `str()` is a line that `tapwise bench` takes."""
        return self._binding.solution.problem

    @property
    def algorithm(self) -> str:
        return self._binding.solution.name

    @property
    def attributes(self) -> frozenset[str]:
        return self._binding.solution.attributes

    @property
    def workspace_bytes(self) -> int:
        return self._binding.solution.workspace_bytes

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm!r} for '{self.problem}', workspace {self.workspace_bytes} bytes>"

    def __call__(self, *args: Array, out: Any = None, workspace: Array = None, **kwargs: Array) -> Any:
        """Runs on the function's array arguments, which must have the planned shapes, strides, types and device.

        `workspace` is a contiguous array of at least `workspace_bytes` bytes. Without one, it is allocated.
        """
        operator, problem, specs = self._binding.request
        given = dict(zip(operator.arrays, args, strict=False))
        if len(args) > len(given) or not kwargs.keys() <= set(operator.arrays) - given.keys():
            raise ArgumentError(f"a plan takes only its arrays, once each; expected ({', '.join(operator.arrays)})")
        given |= kwargs
        arrays = [given.get(name) for name in operator.arrays]
        kind = kind_of(operator.arrays[0], arrays[0])
        outs = operator.unpack_out(out, None if problem.blend == OVERWRITE else tuple(problem.blend))

        for name, array in zip(operator.arrays, arrays, strict=True):
            self._check(kind, name, array)
        for name, array in zip(operator.results, outs or [None] * len(operator.results), strict=True):
            if array is not None or problem.blend != OVERWRITE:
                self._check(kind, name, array)
            elif name in specs and not specs[name].same_layout(specs[name].dense(order=specs[name].order)):
                raise ArgumentError(f"out has no array for {name}; expected one, as the plan is for a strided result")
        if workspace is not None:
            self._check_workspace(kind, workspace, given | dict(zip(operator.results, outs, strict=False)))
        return self._binding.run(kind, arrays, outs, workspace)

    def _check(self, kind: Kind, name: str, array: Array) -> None:
        signature = None if array is None else kind.signature(name, array)
        if (name, kind, signature) in self._fitting:
            return
        planned = self._binding.request.specs.get(name)
        actual = None if array is None else kind.named_spec(name, signature)
        if actual != planned and not (actual and planned and _fits(actual, planned)):
            raise ArgumentError(f"{name} is {actual}; expected {planned}, as planned")
        self._fitting.add((name, kind, signature))

    def _check_workspace(self, kind: Kind, workspace: Array, operands: Mapping[str, Array]) -> None:
        spec = kind.named_spec("workspace", kind.signature("workspace", workspace))
        if (
            spec.device != self.problem.device
            or spec.nbytes < self.workspace_bytes
            or not spec.same_layout(spec.dense())
        ):
            raise ArgumentError(
                f"workspace is {spec}; expected at least {self.workspace_bytes} contiguous bytes "
                f"on {self.problem.device}"
            )
        for name, array in operands.items():
            planned = self._binding.request.specs.get(name)
            if planned and array is not None and overlap(spec, kind.address(workspace), planned, kind.address(array)):
                raise ArgumentError(f"workspace shares memory with {name}; expected a separate array")
        kind.claim("workspace", workspace)


def _fits(actual: Spec, planned: Spec) -> bool:
    """Whether steps made for `planned` are right for `actual`."""
    same_place = actual.same_layout(planned) or (actual.shape == planned.shape and actual.size == 0)
    return (
        same_place and replace(actual, strides=planned.strides, aligned=actual.aligned and planned.aligned) == planned
    )


def _describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Request, tuple[Options, Switches, int]]:
    """The request that the call would make, and what else its solution depends on."""
    operator = OPERATORS.get(function) if callable(function) else None
    if operator is None:
        names = ", ".join(f"tw.{known.__name__}" for known in OPERATORS)
        raise ArgumentError(f"function is {function!r}; expected one of {names}")
    try:
        call = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{function.__name__}: {error}") from None
    call.apply_defaults()
    given = call.arguments

    outs = operator.unpack_out(given.get("out"), None)
    arrays = {name: given[name] for name in operator.arrays} | dict(zip(operator.results, outs, strict=False))
    specs, switches = {}, Switches()
    for name, array in arrays.items():
        if isinstance(array, Spec):
            specs[name] = array
        elif array is not None:
            kind = kind_of(name, array)
            specs[name] = kind.named_spec(name, kind.signature(name, array))
            switches = kind.switches(operator.problem_type.switches)
    if given.get("blend") is not None:
        operator.unpack_out(given.get("out"), given["blend"])
    settings = {name: given[name] for name in operator.settings if name in given}
    request = Request.create(operator, specs, settings, given.get("blend"))
    return request, (engine_options.current(), switches, environment.thread_count())

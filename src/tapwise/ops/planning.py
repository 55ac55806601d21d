"""`tw.algorithms` and `tw.plan`: the choice of algorithm, apart from the call."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tapwise.arrays import is_compiling, kind_of
from tapwise.arrays.kind import Array, Kind, Switches
from tapwise.backends.algorithm import VENDOR
from tapwise.engine import chooser
from tapwise.engine.options import current
from tapwise.errors import ArgumentError
from tapwise.ops.binding import Binding
from tapwise.ops.operator import OPERATORS, present, remember
from tapwise.ops.request import Request, constraints, solve
from tapwise.problems import arguments
from tapwise.problems.problem import OVERWRITE, Problem
from tapwise.problems.spec import Spec


def algorithms(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[chooser.Candidate]:
    """Each algorithm's answer to the call `function(*args, **kwargs)` under the current options, preferred first.

    A `Spec` may stand in for any array. Nothing is compiled or run.
    """
    request, switches = _describe(function, args, kwargs)
    return chooser.candidates(request.problem, *constraints(request.problem, current(), switches))


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Plan":
    """Chooses the algorithm for the call `function(*args, **kwargs)` under the current options.

    A `Spec` may stand in for any array.

    Example:
        >>> p = tw.plan(tw.deform_conv, x, offset, w, padding=1)
        >>> y = p(x, offset, w, workspace=np.empty(p.workspace_bytes, np.uint8))
    """
    request, switches = _describe(function, args, kwargs)
    return Plan(request, solve(request.problem, current(), switches), switches)


class Plan:
    """A problem bound to an algorithm. It owns no memory, may be shared by threads, and is not differentiable."""

    def __init__(self, request: Request, solution: chooser.Solution, switches: Switches) -> None:
        self._request, self._solution, self._switches = request, solution, switches
        # Only the vendor reads its library's flags when it runs.
        self._family = request.problem.switches if VENDOR in solution.attributes else None
        self._bindings: dict[Hashable, Binding] = {}

    @property
    def problem(self) -> Problem:
        """What is computed. Its `str()` is a line that `tapwise bench` takes."""
        return self._solution.problem

    @property
    def algorithm(self) -> str:
        return self._solution.name

    @property
    def attributes(self) -> frozenset[str]:
        return self._solution.attributes

    @property
    def workspace_bytes(self) -> int:
        return self._solution.workspace_bytes

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm!r} for '{self.problem}', workspace {self.workspace_bytes} bytes>"

    def __call__(self, *args: Array, out: Any = None, workspace: Array = None, **kwargs: Array) -> Any:
        """Runs on the function's array arguments, which must have the planned shapes, strides, types and device.

        `workspace` is a contiguous array of at least `workspace_bytes` bytes. Without one, it is allocated.
        """
        if is_compiling():
            from tapwise.ops import graph_break

            return graph_break.run(self.__call__, *args, out=out, workspace=workspace, **kwargs)
        operator = self._request.operator
        if kwargs or len(args) != len(operator.arrays):
            args, out = self._arrange(args, kwargs, out)
        kind = kind_of(operator.arrays[0], args[0])
        written = (*operator.unpack_out(out, None), workspace)
        arrays = args + written
        try:
            binding = self._bindings[kind.key(arrays, self._family)]
        except Exception:  # new arrays or wrong ones: `_bind` finds out which
            binding = None
        binding = binding or self._bind(kind, arrays)
        if kind.is_traced(written):
            raise operator.untraceable()
        return binding.run(arrays)

    def _arrange(self, args: Sequence[Array], kwargs: dict[str, Array], out: Any) -> tuple[tuple[Array, ...], Any]:
        """An array or None for each of the operator's, and the destination."""
        operator = self._request.operator
        names = operator.arrays + (() if operator.destination == "out" or out is not None else (operator.destination,))
        given = dict(zip(names, args, strict=False))
        if len(args) > len(given) or not kwargs.keys() <= set(names) - given.keys():
            raise ArgumentError(f"a plan takes only its arrays, once each; expected ({', '.join(names)})")
        given |= kwargs
        return tuple(map(given.get, operator.arrays)), given.get(operator.destination, out)

    def _bind(self, kind: Kind, arrays: Sequence[Array]) -> Binding:
        operator, problem, specs = self._request
        given = present((*operator.arrays, *operator.results, "workspace"), arrays)
        actual = {name: kind.describe(operator.label(name), array) for name, array in given.items()}
        for name in operator.arrays + operator.results:
            spec, planned = actual.get(name), specs.get(name)
            if spec is None and planned and name in operator.results and problem.blend == OVERWRITE:
                spec = planned.dense(order=planned.order)  # what would be allocated
            if not (spec.fits(planned) if spec and planned else spec is planned):
                raise ArgumentError(f"{operator.label(name)} is {actual.get(name)}; expected {planned}, as planned")

        if self._family and (switches := kind.switches(self._family, problem.device)) != self._switches:
            raise ArgumentError(
                f"the plan's algorithm is 'vendor', and {operator.arrays[0]} is {kind.noun} under {switches}; "
                f"expected a PyTorch tensor under {self._switches}, as planned"
            )
        workspace = actual.get("workspace")
        if workspace and (
            workspace.device != problem.device
            or workspace.nbytes < self.workspace_bytes
            or not workspace.same_layout(workspace.dense())
        ):
            raise ArgumentError(
                f"workspace is {workspace}; expected at least {self.workspace_bytes} contiguous bytes "
                f"on {problem.device}"
            )
        binding = Binding(self._request, self._solution, kind, given, workspace)
        return remember(self._bindings, kind.key(arrays, self._family), binding)


def _describe(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Request, Switches]:
    """The request that the call would make, and the switches of its arrays' library."""
    operator = OPERATORS.get(function) if inspect.isfunction(function) else None
    if operator is None:
        names = ", ".join(f"tw.{known.__name__}" for known in OPERATORS)
        raise ArgumentError(f"function is {function!r}; expected one of {names}")
    try:
        call = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{function.__name__}: {error}") from None
    call.apply_defaults()
    given = call.arguments

    settings = {name: arguments.plain(given.get(name)) for name in operator.settings}
    outs = operator.unpack_out(given[operator.destination], given["blend"])
    specs = present(operator.arrays + operator.results, [*map(given.get, operator.arrays), *outs])
    switches = Switches()
    if arrays := {name: array for name, array in specs.items() if not isinstance(array, Spec)}:
        first = next(iter(arrays))
        kind = kind_of(operator.label(first), arrays[first])
        specs |= {name: kind.describe(operator.label(name), array) for name, array in arrays.items()}
        switches = kind.switches(operator.problem_type.switches, specs[first].device)
        if operator.autocasts:
            settings["autocast"] = kind.autocast(arrays[first])
    return Request.create(operator, specs, settings, arguments.plain(given["blend"])), switches

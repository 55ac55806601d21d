"""The path that every public function takes from its arguments to its results."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tapwise import environment
from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array, Kind, Switches
from tapwise.backends import catalogue
from tapwise.backends.algorithm import DETERMINISTIC, Target
from tapwise.engine import chooser
from tapwise.engine import options as engine_options
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError, NoAlgorithmError
from tapwise.ops.binding import Binding, Request
from tapwise.problems.problem import Problem

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Recorded(NamedTuple):
    """What a gradient rule is told of the forward call."""

    arrays: Sequence[Array]  # None where the operator does not save one
    settings: tuple[Any, ...]
    wanted: Sequence[bool]  # for each array, whether its gradient is needed
    options: Options


@dataclass(frozen=True, eq=False)
class Operator:
    """Ties a function's arguments to a problem type. All names are keywords of the type's `create`.

    `layout` is the one setting that `create` never sees: it permutes the problem's `images`.
    """

    problem_type: type[Problem]
    arrays: tuple[str, ...]
    settings: tuple[str, ...]
    results: tuple[str, ...]
    optional: tuple[str, ...] = ()  # the arrays that may be None
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keywords that are the same in every call
    #: From the record of a call and the gradient of its result to a gradient, or None, for each of `arrays`.
    gradient: Callable[[Recorded, Array], Sequence[Array]] | None = None
    saves: tuple[str, ...] = ()  # the arrays that `gradient` needs

    def implements(self, function: FunctionT) -> FunctionT:
        """Decorates the public function, so that `tw.plan` and `tw.algorithms` can take it."""
        OPERATORS[function] = self
        return function

    def __call__(
        self,
        arrays: Sequence[Array],
        settings: tuple[Any, ...],
        out: Any = None,
        blend: Any = None,
        options: Options | None = None,
    ) -> Any:
        """The result, or a tuple if the operator has several. Autograd records the call if it should."""
        kind = kind_of(self.arrays[0], arrays[0])
        options = options or engine_options.current()
        if out is None and blend is None:
            if kind.is_traced(arrays):
                return _autograd().record(self, arrays, settings, options)
            return self.run(kind, arrays, settings, options)
        outs = self.unpack_out(out, blend)
        if kind.is_traced((*arrays, *outs)):
            raise ArgumentError("out is given while an array requires a gradient; expected one or the other")
        return self.run(kind, arrays, settings, options, outs, blend)

    def run(
        self,
        kind: Kind,
        arrays: Sequence[Array],
        settings: tuple[Any, ...],
        options: Options,
        outs: Sequence[Array] = (),
        blend: Any = None,
    ) -> Any:
        """Computes without recording. A repeated call costs a look-up, the allocations and the launches."""
        signature = kind.signature
        signatures = tuple(
            [
                None if array is None else signature(name, array)
                for name, array in zip(self.arrays + self.results, (*arrays, *outs), strict=False)
            ]
        )
        state = (options, kind.switches(self.problem_type.switches), environment.thread_count())
        try:
            binding = _bind(self, kind, signatures, state, blend, *settings)
        except TypeError:  # a list cannot be a key
            binding = _bind(self, kind, signatures, state, *map(_frozen, ("blend", *self.settings), (blend, *settings)))
        return binding.run(kind, arrays, outs)

    def unpack_out(self, out: Any, blend: Any) -> tuple[Array, ...]:
        """`out` as an array or None for each result."""
        if out is None:
            if blend is not None:
                raise ArgumentError(f"blend is {blend!r} but out is None; expected an array to blend into")
            return ()
        if len(self.results) == 1:
            return (out,)
        if not isinstance(out, tuple | list) or len(out) != len(self.results):
            raise ArgumentError(f"out is not a tuple of {len(self.results)}; expected ({', '.join(self.results)})")
        return tuple(out)


OPERATORS: dict[Callable[..., Any], Operator] = {}


def constraints(problem: Problem, options: Options, switches: Switches, threads: int) -> tuple[Options, Target]:
    """The options and the target for the chooser, with the array library's switches folded in."""
    tf32 = switches.tf32 if options.tf32 is None else options.tf32
    if switches.deterministic:
        options = options._replace(require=options.require | {DETERMINISTIC})
    return options, catalogue.target_for(problem.device, threads, tf32)


def solve(problem: Problem, options: Options, switches: Switches, threads: int) -> chooser.Solution:
    try:
        return chooser.choose(problem, *constraints(problem, options, switches, threads))
    except NoAlgorithmError:
        if not switches.warn_only:
            raise
    solution = solve(problem, options, Switches(switches.tf32), threads)
    warnings.warn(f"tapwise has no deterministic algorithm for '{problem}'", stacklevel=2)
    return solution


@functools.lru_cache(maxsize=4096, typed=True)
def _bind(
    operator: Operator,
    kind: Kind,
    signatures: tuple[Hashable, ...],
    state: tuple[Options, Switches, int],
    blend: Any,
    *settings: Any,
) -> Binding:
    names = operator.arrays + operator.results
    specs = {name: kind.named_spec(name, key) for name, key in zip(names, signatures, strict=False) if key is not None}
    request = Request.create(operator, specs, dict(zip(operator.settings, settings, strict=True)), blend)
    return Binding(request, solve(request.problem, *state))


def _frozen(name: str, value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(_frozen(name, item) for item in value)
    if not isinstance(value, Hashable):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; expected plain numbers")
    return value


@functools.cache
def _autograd() -> Any:
    from tapwise.ops import autograd

    return autograd

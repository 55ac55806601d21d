"""The path that every public function takes from its arguments to its results."""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tapwise.arrays import is_compiling, kind_of
from tapwise.arrays.kind import Array, Kind, Switches
from tapwise.engine.options import Options, current
from tapwise.errors import ArgumentError
from tapwise.ops.binding import Binding
from tapwise.ops.request import Request, solve
from tapwise.problems import arguments
from tapwise.problems.problem import Problem

MEMO_SIZE = 4096  # distinct calls of one operator or plan; a few kilobytes each
# Settings enter a key marshalled: that is quick, takes lists, and tells 1 from 1.0 and True at any depth.
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on reference counts


Run = Callable[[tuple[Array, ...]], Any]


@dataclass(slots=True, eq=False)
class Recorded:
    """A call that has been validated and planned, without its data."""

    operator: Operator
    problem: Any
    settings: tuple[Any, ...]
    options: Options
    switches: Switches
    run: Run
    is_shortcut: bool = False  # `run` is one call of the array library, which could differentiate it by itself
    algorithm: str | None = None  # None in a trace, where the choice is left to the run
    traced: Run | None = None  # `run` where a gradient is required; worked out when one first is

    def trace(self, arrays: tuple[Array, ...]) -> Any:
        """Runs as a part of autograd's graph."""
        if self.traced is None:
            from tapwise.ops.autograd import record

            self.traced = self.operator.detour(self) or (lambda arrays: record(self, *arrays))
        return self.traced(arrays)


#: From the record of a call, the arrays that it saved, whether each one's gradient is wanted, and the gradient
#: of its result, to a gradient or None for each array.
GradientRule = Callable[[Recorded, Sequence[Array], Sequence[bool], Array], Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Operator:
    """Ties a function's arguments to a problem type. Arrays and results are listed in the order of its operands.

    All names are keywords of `create`, but for the setting `layout`, which permutes the problem's `images`.
    """

    name: str  # in a traced graph it is `torch.ops.tapwise.<name>`
    problem_type: type[Problem]
    arrays: tuple[str, ...]
    settings: tuple[str, ...]
    results: tuple[str, ...]
    optional: tuple[str, ...] = ()  # the arrays that may be None
    create: Callable[..., Problem] | None = None  # if not the type's own
    destination: str = "out"  # the function's parameter for the results
    images: tuple[str, ...] = ()  # if their names are not the problem's
    casts: bool = False  # the arrays take the type of the array library's autocast, unless there is an `out`
    autocasts: bool = False  # the last setting is `autocast`, which the array library supplies, not the caller
    gradient: GradientRule | None = None
    #: From the problem, the arrays and the result, those that `gradient` needs.
    saves: Callable[[Any, Sequence[Array], Array], Sequence[Array]] = lambda problem, arrays, result: arrays
    #: Another way to run a call that needs a gradient, or None for one node that uses `gradient`.
    detour: Callable[[Recorded], Run | None] = lambda call: None
    _calls: dict[Hashable, Recorded] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        BY_NAME[self.name] = self

    def implements[FunctionT: Callable[..., Any]](self, function: FunctionT) -> FunctionT:
        """Decorates the public function, so that `tw.plan` and `tw.algorithms` can take it."""
        OPERATORS[function] = self
        return function

    def call(
        self,
        arrays: tuple[Array, ...],
        settings: tuple[Any, ...],
        out: Any = None,
        blend: Any = None,
        options: Options | None = None,
    ) -> Any:
        """The result, or a tuple if there are several. A repeated call costs a look-up, allocations and launches."""
        if is_compiling():
            from tapwise.ops.autograd import dynamo

            return dynamo.call(self, arrays, settings, out, blend)
        kind = kind_of(self.arrays[0], arrays[0])
        options = options or current()
        if self.autocasts:
            settings += (kind.autocast(arrays[0]),)
        if out is not None or blend is not None:
            arrays += self.unpack_out(out, blend)
        elif self.casts:
            arrays = kind.autocasted(arrays)
        if kind.is_watched() and out is None:
            from tapwise.ops.autograd import registered

            return registered.call(self, arrays, settings)

        call = self.find(kind, arrays, settings, blend, options)
        if not kind.is_traced(arrays):
            return call.run(arrays)
        if out is not None:
            raise self.untraceable()
        return (call.traced or call.trace)(arrays)

    def find(self, kind: Kind, arrays: Sequence[Array], settings: Any, blend: Any, options: Options) -> Recorded:
        """The record of a call whose arguments autocast has had its say on."""
        try:
            call = self._calls[self._key(kind, arrays, settings, blend, options)]
        except Exception:  # a new call or a wrong one: `_prepare` finds out which
            call = None
        call = call or self._prepare(kind, arrays, settings, blend, options)
        for observe in OBSERVERS:
            observe(call)
        return call

    def _key(self, kind: Kind, arrays: Sequence[Array], settings: Any, blend: Any, options: Options) -> Hashable:
        return kind.key(arrays, self.problem_type.switches), marshal.dumps((settings, blend), _MARSHAL_VERSION), options

    def _prepare(self, kind: Kind, arrays: Sequence[Array], settings: Any, blend: Any, options: Options) -> Recorded:
        """Validates and plans. The result is filed under plain settings, so only those that passed can find it."""
        settings, blend = arguments.plain(settings), arguments.plain(blend)
        with contextlib.suppress(Exception):
            return self._calls[self._key(kind, arrays, settings, blend, options)]

        given = present(self.arrays + self.results, arrays)
        specs = {name: kind.describe(self.label(name), array) for name, array in given.items()}
        request = Request.create(self, specs, dict(zip(self.settings, settings, strict=True)), blend)
        problem = request.problem
        switches = kind.switches(problem.switches, problem.device)
        solution = solve(problem, options, switches)
        # A shortcut knows nothing of `out` and `layout`, and leaves autocast on.
        is_plain = self.casts and given.keys() <= set(self.arrays) and request.specs == problem.operands
        shortcut = solution.algorithm.shortcut(problem, solution.config) if is_plain else None
        run = shortcut or Binding(request, solution, kind, given, None).run
        call = Recorded(self, problem, settings, options, switches, run, shortcut is not None, solution.name)
        key = self._key(kind, arrays, settings, blend, options)
        return call if solution.is_provisional else remember(self._calls, key, call)

    def label(self, name: str) -> str:
        """How the caller knows an operand."""
        if name not in self.results:
            return name
        return self.destination if len(self.results) == 1 else f"{self.destination} ({name})"

    def unpack_out(self, out: Any, blend: Any) -> tuple[Array, ...]:
        """`out` as an array or None for each result."""
        if out is None and blend is not None:
            raise ArgumentError(f"blend is {blend!r} but out is None; expected an array to blend into")
        if out is None or len(self.results) == 1:
            return (out,) * len(self.results)
        if not isinstance(out, tuple | list) or len(out) != len(self.results):
            raise ArgumentError(f"out is not a tuple of {len(self.results)}; expected ({', '.join(self.results)})")
        return tuple(out)

    def untraceable(self) -> ArgumentError:
        return ArgumentError(
            f"{self.destination} is written in place while an array requires a gradient; "
            "expected detached tensors, or a call under torch.no_grad()"
        )


OPERATORS: dict[Callable[..., Any], Operator] = {}
BY_NAME: dict[str, Operator] = {}
OBSERVERS: list[Callable[[Recorded], None]] = []  # each is told of every call that is about to run


def present(names: Sequence[str], arrays: Sequence[Array]) -> dict[str, Array]:
    return {name: array for name, array in zip(names, arrays, strict=False) if array is not None}


def remember[ValueT](memo: dict[Hashable, ValueT], key: Hashable, value: ValueT) -> ValueT:
    """Starting afresh bounds the memo without a lock, and without any cost to a look-up."""
    if len(memo) >= MEMO_SIZE:
        memo.clear()
    memo[key] = value
    return value

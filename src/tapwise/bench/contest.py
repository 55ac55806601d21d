"""One pass of one row: builds each contestant, checks its results and times it."""

import contextlib
import functools
import gc
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import tapwise as tw
from tapwise import errors
from tapwise.arrays import devices
from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill, Numpy, is_installed, library_for
from tapwise.backends.algorithm import VENDOR
from tapwise.bench import memory
from tapwise.bench.results import Entry
from tapwise.bench.rows import Row
from tapwise.bench.workload import FORWARD, STEP, Function, Peer, Unsupported, least_traffic, result_bytes
from tapwise.engine import options
from tapwise.engine.timing import Call, Clock, Runner, clock_for, turns
from tapwise.problems.spec import Spec

Arrays = dict[str, Array]

_MOST_INPUT_SETS = 32  # a row that needs more to leave the cache is bound by the host


class Settings(NamedTuple):
    peers: Sequence[str] | None = None  # None for all, but on a CPU not those that compile: C++ takes too long
    seconds: float | None = None  # for timing one pass of one row
    workspace_limit: int | None = None
    memory_fraction: float | None = None  # of the first peer's peak

    def contestants(self, row: Row) -> list[str]:
        """The names of our entries."""
        names = ["tapwise", "tapwise on its own kernels"] if _may_use_vendor(row) else ["tapwise"]
        if self.workspace_limit is not None:
            names.append(f"tapwise in {self.workspace_limit:,} bytes of workspace")
        if self.memory_fraction is not None:
            names.append(f"tapwise in {self.memory_fraction:g} of the peer's memory")
        return names


def _may_use_vendor(row: Row) -> bool:
    chosen = options.current()
    is_free = VENDOR not in chosen.require | chosen.exclude and chosen.algorithm is None
    return row.workload.has_vendor and is_free and library_for(row.problem).is_torch


class Contest:
    def __init__(self, row: Row, pass_name: str, settings: Settings) -> None:
        self.row, self.pass_name, self.settings = row, pass_name, settings
        self.problem, self.workload, self.device = row.problem, row.workload, row.problem.device
        self.library, self.clock = library_for(row.problem), clock_for(self.device)
        self.ours = [Entry(name) for name in settings.contestants(row)]
        self.peers: list[Entry] = []
        self._runners: dict[Runner, Entry] = {}
        self._expected: Sequence[Array] | None = None
        self._checked: list[Sequence[Array]] = []
        self._inputs = [self._make_inputs(index) for index in range(self._sets_needed(self._input_bytes))]

    def run(self) -> None:
        """Fills in `ours` and `peers`."""
        self._expected = self._oracle()
        with self._tuned_vendor():
            self._enter_all([peer for peer in self.workload.peers if self._is_invited(peer)])
            self._expected, self._checked = None, []
            self._time()

    def _tuned_vendor(self) -> contextlib.AbstractContextManager[Any]:
        """cuDNN at its best, for the peer and for `vendor` alike."""
        if self.device == "cpu":
            return contextlib.nullcontext()
        from torch.backends import cudnn

        return cudnn.flags(enabled=True, benchmark=True, allow_tf32=self.workload.allows_tf32())

    def rehearse(self) -> None:
        """Only makes the calls that compile, which leaves their kernels in the caches on disk."""
        yardstick = self.workload.peers[0] if self.settings.memory_fraction else None
        self._enter_all([p for p in self.workload.peers if self._is_invited(p) and (p.compiles or p is yardstick)])

    # Inputs and calls

    @property
    def _input_bytes(self) -> int:
        return sum(spec.nbytes for name, spec in self.problem.operands.items() if name in self.problem.inputs)

    def _sets_needed(self, nbytes: int) -> int:
        """Enough sets of inputs that each has left a GPU's cache before its next use."""
        if self.device == "cpu":
            return 1
        return min(math.ceil(2 * devices.cache_bytes(self.device) / nbytes), _MOST_INPUT_SETS) or 1

    def _make_inputs(self, index: int) -> Arrays:
        """The inputs in the problem's order, and for a step then the result's gradient. No two passes share values."""
        problem, arrays = self.problem, {}
        for position, (name, spec) in enumerate(problem.operands.items()):
            seed = 100 * index + 2 * position + (self.pass_name == STEP)
            if name in problem.inputs:
                arrays[name] = self.library.random(spec, self.workload.fill(problem, name, self.row.data), seed)
            elif self.pass_name == STEP:
                arrays[f"d{name}"] = self.library.random(spec, Fill(), seed)
        return arrays

    def _call(self, function: Function, arrays: Arrays) -> Call:
        """Returns a tuple: the result, and in a step each gradient."""
        if self.pass_name == FORWARD:
            return lambda: (function(**arrays),)
        inputs = dict(arrays)
        dy = inputs.pop(f"d{self.problem.outputs[0]}")
        if not self.library.is_torch:
            gradients = functools.partial(self.workload.gradients, self.problem, dy)
            return lambda: (function(**inputs), *gradients(**inputs))
        from torch.autograd import grad

        inputs = {name: array.detach().requires_grad_() for name, array in inputs.items()}
        leaves = tuple(inputs.values())
        return lambda: (y := function(**inputs), *grad(y, leaves, dy))

    def _cast(self, arrays: Arrays, dtype: str) -> Arrays:
        return {name: self.library.cast(array, dtype) for name, array in arrays.items()}

    # Checking

    def _oracle(self) -> Sequence[Array]:
        """The results in float64: from the first peer, or from our far slower reference where that cannot run."""
        arrays = self._cast(self._inputs[0], "float64") if self.row.tolerance else self._inputs[0]
        peer, function, scope = self.workload.peers[0], None, contextlib.ExitStack()
        if peer.bind and self._can_run(peer):
            with contextlib.suppress(Unsupported):
                function = self.workload.oracle(self.problem)
        with scope:
            if function is None:
                scope.enter_context(tw.options(algorithm="reference", workspace_limit=None, require=None, exclude=None))
                function = self.workload.ours(self.problem, self.library.is_torch)
            return self._detached(self._call(function, arrays)())

    def _detached(self, results: Sequence[Array]) -> list[Array]:
        return [result.detach() if hasattr(result, "detach") else result for result in results]

    def _check(self, entry: Entry, results: Sequence[Array], on_numpy: bool) -> None:
        if self._expected is None:
            return
        results = self._detached(results)
        self._checked.append(results)  # so that no later result can be right by landing in this one's memory
        names = [self.problem.outputs[0], *(f"d{name}" for name in self._inputs[0] if name in self.problem.inputs)]
        library = Numpy() if on_numpy else self.library
        found = [
            library.error(actual, self.library.as_numpy(exact) if on_numpy else exact, bool(self.row.tolerance))
            for actual, exact in zip(results, self._expected, strict=True)
        ]
        entry.error = max(found)
        entry.wrong = names[found.index(entry.error)] if entry.error > self.row.tolerance else None

    # Contestants

    def _can_run(self, peer: Peer) -> bool:
        if not all(map(is_installed, peer.needs)):
            return False
        if peer.on_numpy:
            return self.device == "cpu" and self.pass_name == FORWARD
        return self.library.is_torch or peer.bind is None

    def _is_invited(self, peer: Peer) -> bool:
        named = self.settings.peers
        wanted = peer.name in named if named is not None else not (peer.compiles and self.device == "cpu")
        return wanted and peer.applies(self.problem) and self._can_run(peer)

    def _enter_all(self, peers: Sequence[Peer]) -> None:
        ours = iter(self.ours)
        with self._blaming(entry := next(ours)):
            self._enter(entry, self._our_runner(), weigh=True)
        if _may_use_vendor(self.row):
            with self._blaming(entry := next(ours)):
                self._enter(entry, self._our_runner(exclude=options.current().exclude | {VENDOR}), weigh=True)
        for peer in peers:
            self.peers.append(entry := Entry(peer.name))
            with self._blaming(entry):
                self._enter_peer(entry, peer)
        if (limit := self.settings.workspace_limit) is not None:
            with self._blaming(entry := next(ours)):
                entry.workspace_limit = limit
                self._enter(entry, self._our_runner(workspace_limit=limit), weigh=True)
        if (fraction := self.settings.memory_fraction) is not None:
            with self._blaming(entry := next(ours)):
                entry.workspace_limit = self._limit_for(fraction)
                self._enter(entry, self._our_runner(workspace_limit=entry.workspace_limit), weigh=True)

    def _enter(self, entry: Entry, runner: Runner, *, weigh: bool, on_numpy: bool = False) -> None:
        self._check(entry, runner.once(), on_numpy)
        if weigh:
            entry.peak_bytes = memory.peak_bytes(runner.once, self.device)
        self._runners[runner] = entry

    def _enter_peer(self, entry: Entry, peer: Peer) -> None:
        if peer.bind is None:
            self._runners[self._copy_runner()] = entry
            return
        function, inputs = peer.bind(self.problem), self._inputs
        (dtype, *others) = {spec.dtype for spec in self.problem.operands.values()}
        if not others and dtype in peer.stand_ins:
            entry.stand_in = peer.stand_ins[dtype]
            inputs = [self._cast(arrays, entry.stand_in) for arrays in inputs]
        if peer.on_numpy:
            inputs = [{name: self.library.as_numpy(array) for name, array in arrays.items()} for arrays in inputs]
        if peer.row_major:
            inputs = [{name: np.ascontiguousarray(array) for name, array in arrays.items()} for arrays in inputs]
        runner = Runner([self._call(function, arrays) for arrays in inputs])
        self._enter(entry, runner, weigh=peer is self.workload.peers[0], on_numpy=peer.on_numpy)

    def _our_runner(self, **changes: Any) -> Runner:
        function = self.workload.ours(self.problem, self.library.is_torch)
        calls = [self._call(function, arrays) for arrays in self._inputs]
        return Runner(calls, functools.partial(tw.options, **changes))

    def _copy_runner(self) -> Runner:
        spec = Spec((math.ceil(least_traffic(self.problem, self.pass_name) / 8),), "float32", device=self.device)
        sources = [
            self.library.random(spec, Fill(uniform=True), seed) for seed in range(self._sets_needed(spec.nbytes))
        ]
        runner = Runner([source.clone if self.library.is_torch else source.copy for source in sources])
        runner.once()
        return runner

    def _limit_for(self, fraction: float) -> int:
        """The workspace limit that brings our peak to this fraction of the peer's, or else the least that works."""
        peak = next((peer.peak_bytes for peer in self.peers if peer.peak_bytes is not None), None)
        if peak is None:
            raise Unsupported(f"the peak memory of {self.workload.peers[0].name} is not known")
        limit = max(int(fraction * peak) - result_bytes(self.problem, self.pass_name), 0)
        while True:  # each pass of a step may ask for more
            try:
                self._our_runner(workspace_limit=limit).once()
                return limit
            except tw.NoAlgorithmError as refusal:
                if refusal.least_workspace is None or refusal.least_workspace <= limit:
                    raise
                limit = refusal.least_workspace

    @contextlib.contextmanager
    def _blaming(self, entry: Entry) -> Iterator[None]:
        """Records a contestant's exception as its outcome, unless the device is of no more use."""
        try:
            yield
            self.clock.wait()
        except Exception as cause:
            entry.failure = describe(cause)
            try:
                self.clock.wait()
            except RuntimeError:
                raise RuntimeError(f"{entry.name} broke the device: {entry.failure}") from None

    def _time(self) -> None:
        seconds = self.settings.seconds or (1.0 if self.device == "cpu" else 0.2)
        runners = {runner: entry for runner, entry in self._runners.items() if entry.failure is None}
        time_all(runners, self.clock, seconds, self._blaming)


def time_all(
    runners: Mapping[Runner, Entry],
    clock: Clock,
    seconds: float,
    guard: Callable[[Entry], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    """Fills in the entries' times. Each turn runs within `guard`."""
    gc.disable()
    try:
        for runner in turns(list(runners), seconds):
            with guard(runners[runner]):
                runner.take_turn(clock)
    finally:
        gc.enable()
    for runner, entry in runners.items():
        if entry.failure is None:
            entry.seconds, entry.turns = statistics.median(runner.samples), len(runner.samples)
            entry.spread = statistics.median(abs(sample / entry.seconds - 1) for sample in runner.samples)


def describe(cause: BaseException) -> str:
    return str(cause) if isinstance(cause, Unsupported) else errors.describe(cause)

"""Copies between layouts, converting and blending on the way."""

import math
from abc import abstractmethod
from collections.abc import Iterable

from tapwise.backends.algorithm import REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.gpu import indexing
from tapwise.backends.gpu.mapping import channels, flat, tiles
from tapwise.backends.gpu.mapping.task import Task
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.relayout import Axis, Relayout
from tapwise.problems.spec import Spec

WORD_BYTES = 8  # Triton's widest element
LONG_RUN_BYTES = 128  # a cache line; shorter runs are better moved in tiles, which read their neighbours too

type Config = flat.Config | tiles.Config | channels.Config


class _Relayout(Solver[Relayout, Config]):
    @abstractmethod
    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        """The configurations, given the problem in the form that kernels see."""

    def configs(self, problem: Relayout, target: Target) -> Iterable[Config]:
        return self.orders(problem, _task(problem, View(0, 0, problem.src), View(1, 0, problem.dst)), target)

    def attributes(self, problem: Relayout, config: Config) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Relayout, config: Config, schedule: Schedule) -> None:
        task = _task(problem, schedule["src"], schedule["dst"])
        match config:
            case flat.Config():
                flat.add(schedule, task, config)
            case tiles.Config():
                tiles.add(schedule, task, config)
            case channels.Config():
                channels.add(schedule, task, config)


class Copy(_Relayout):
    """One run of memory."""

    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        if len(_axes_around_runs(problem)) > 1:
            raise Declined("the arrays are not one contiguous run each, in the same order")
        return flat.configs(task, target)


class Pitched(_Relayout):
    """Evenly spaced rows, in two-dimensional blocks that need no division for each element."""

    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        if len(_axes_around_runs(problem)) != 2:
            raise Declined("the arrays are not evenly spaced rows")
        return tiles.configs(task, target, (0,), tuple(range(1, task.dst.spec.ndim)), squarest=False)

    def favours(self, problem: Relayout, config: Config, target: Target) -> bool:
        """Short rows would leave lanes idle, which `Runs` never does."""
        return _axes(problem)[-1].size >= tiles.LONG_SIDE


class Runs(_Relayout):
    """Runs that are contiguous in both arrays, under any outer axes."""

    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        _axes_around_runs(problem)
        return flat.configs(task, target)

    def favours(self, problem: Relayout, config: Config, target: Target) -> bool:
        *outer, run = _axes_around_runs(problem)
        keeps_order = not outer or abs(outer[-1].src) == min(abs(axis.src) for axis in outer)
        return keeps_order or run.size * problem.src.itemsize >= LONG_RUN_BYTES


class Transpose(_Relayout):
    """The arrays' fastest axes differ, or their second fastest do."""

    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        src, dst = task.a.spec, task.dst.spec
        if len(_axes(problem)) < 2:
            raise Declined("the copy has only one axis")
        return [*channels.configs(task), *tiles.configs(task, target, *tiles.transposing_groups(src, dst))]

    def favours(self, problem: Relayout, config: Config, target: Target) -> bool:
        reads = [abs(axis.src) for axis in _axes(problem) if axis.src]
        return reads != sorted(reads, reverse=True)


class Gather(_Relayout):
    """Any copy: each element's place is worked out on each side."""

    def orders(self, problem: Relayout, task: Task, target: Target) -> Iterable[Config]:
        return flat.configs(task, target)


def _axes(problem: Relayout) -> tuple[Axis, ...]:
    if problem.canonical is None:
        raise Declined("the two shapes share no axes")
    return problem.canonical.axes


def _axes_around_runs(problem: Relayout) -> tuple[Axis, ...]:
    axes = _axes(problem)
    if (axes[-1].src, axes[-1].dst) != (1, 1):
        raise Declined("no axis is contiguous in both arrays")
    return axes


def _task(problem: Relayout, src: View, dst: View) -> Task:
    if canonical := problem.canonical:
        sizes, src_strides, dst_strides = zip(*canonical.axes, strict=True)
        src = src.shift(canonical.src_start).restride(sizes, src_strides)
        dst = dst.shift(canonical.dst_start).restride(sizes, dst_strides)
    if problem.moves_bits:
        src, dst = _as_words(src), _as_words(dst)
        if canonical and _run_fits_a_word(src.spec, dst.spec):
            src, dst = _run_as_word(src), _run_as_word(dst)
    return Task(dst, src, blend=problem.blend)


def _as_words(view: View) -> View:
    """The same bytes as integers, with one more axis if an element is not one. All types then share four kernels."""
    spec = view.spec
    word = math.gcd(spec.itemsize, WORD_BYTES)
    words, dtype = spec.itemsize // word, f"int{8 * word}"
    if words == 1:
        return view.restride(spec.shape, spec.strides, dtype)
    return view.restride((*spec.shape, words), (*(stride * words for stride in spec.strides), 1), dtype)


def _run_fits_a_word(src: Spec, dst: Spec) -> bool:
    run, last = dst.shape[-1], [dst.ndim - 1]
    is_short = dst.ndim > 2 and run * dst.itemsize <= WORD_BYTES
    return is_short and all(indexing.vector_width(spec, last) == run for spec in (src, dst))


def _run_as_word(view: View) -> View:
    """Transposing short runs is then a plain transposition."""
    *shape, run = view.spec.shape
    strides = [stride // run for stride in view.spec.strides[:-1]]
    return view.restride(shape, strides, f"int{8 * run * view.spec.itemsize}")

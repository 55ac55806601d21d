"""Where a choice comes from: the tuning cache, else a search if one was asked for, else the heuristic."""

import contextlib
import functools
import logging
import os
import sys
import threading
from dataclasses import replace
from typing import NamedTuple

from tapwise import environment
from tapwise.arrays import devices, samples
from tapwise.backends.algorithm import BATCH_INVARIANT, Target
from tapwise.engine import cache, chooser, entries, lines
from tapwise.engine.chooser import Solution
from tapwise.engine.entries import Entry
from tapwise.engine.options import EFFORTS, Options
from tapwise.engine.search import search
from tapwise.errors import ArgumentError, describe
from tapwise.problems.problem import Problem

FAILED = "the heuristic, as the search failed"

_log = logging.getLogger("tapwise")


class Selection(NamedTuple):
    solution: Solution
    grounds: str
    entry: Entry | None = None  # the timings behind it


class _Turnstile:
    """Searches that ran side by side would spoil each other's times."""

    lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Turnstile, "lock", threading.Lock()))


def select(problem: Problem, options: Options, target: Target) -> Selection:
    """`options` and `target` have the array library's switches folded in."""
    if options.search != "off" and devices.is_capturing(problem.device):
        selection = _select(problem, options._replace(search="off"), target)
        return selection._replace(solution=replace(selection.solution, is_provisional=True))
    return _select(problem, options, target)


@functools.lru_cache(maxsize=4096)
def _select(problem: Problem, options: Options, target: Target) -> Selection:
    selection = _cached(problem, options, target)
    if selection is None and options.search != "off":
        with _Turnstile.lock:  # and another thread may have found it meanwhile
            selection = _cached(problem, options, target) or searched(problem, options, target)
    selection = selection or _unmeasured(problem, options, target)
    _record(problem, options, target, selection)
    return selection


def _is_tunable(problem: Problem, options: Options) -> bool:
    """Times depend on the batch, so they must not sway a batch-invariant choice."""
    return not problem.is_empty and BATCH_INVARIANT not in options.require


def _unmeasured(problem: Problem, options: Options, target: Target) -> Selection:
    solution = chooser.choose(problem, options, target)
    return Selection(solution, "named by the option" if solution.name == options.algorithm else "the heuristic")


def _constraints(problem: Problem, options: Options, target: Target) -> str:
    return lines.write_constraints(chooser.binding_options(problem, options, target))


def _cached(problem: Problem, options: Options, target: Target) -> Selection | None:
    if not _is_tunable(problem, options):
        return None
    answers = [
        (distance, -effort, entry)
        for entry in cache.entries(entries.family_of(problem, _constraints(problem, options, target)))
        if entry.machine == entries.machine_of(problem.device)
        and (effort := EFFORTS.index(entry.effort)) >= EFFORTS.index(options.search)
        and (distance := entry.distance(problem, target.workers)) <= entries.NEARBY
    ]
    for distance, _, entry in sorted(answers, key=lambda answer: answer[:2]):
        if solution := _preferred(entry, problem, options, target):
            nearby = f" of '{entry.parsed}'" * (distance > 1)
            return Selection(solution, f"the tuning cache ({entry.effort} search{nearby})", entry)
    return None


def _preferred(entry: Entry, problem: Problem, options: Options, target: Target) -> Solution | None:
    """The entry's best candidate that exists for this problem and meets the options."""
    timed = (timing for timing in entry.timings if timing.seconds is not None)
    return next(filter(None, (chooser.pick(problem, t.algorithm, t.rank, options, target) for t in timed)), None)


def searched(problem: Problem, options: Options, target: Target) -> Selection:
    """Searches whatever the cache holds, and adds the outcome to it."""
    unmeasured = _unmeasured(problem, options, target)
    if not _is_tunable(problem, options) or not (problem.device == "cpu" or samples.fits_tensors(problem)):
        return unmeasured
    try:
        timings = search(problem, options, target)
    except (MemoryError, RuntimeError) as cause:  # PyTorch's allocators raise the latter
        _log.warning("no search for '%s', as its scratch arrays could not be made: %s", problem, describe(cause))
        return unmeasured._replace(grounds=FAILED)
    for timing in timings:
        outcome = timing.fault or f"{timing.seconds:.3g} s"
        _log.debug("%s: %s, configuration %d: %s", problem, timing.algorithm, timing.rank, outcome)
    if not timings:
        return unmeasured._replace(grounds="the only candidate")
    key = entries.text_of(problem), _constraints(problem, options, target), entries.machine_of(problem.device)
    entry = Entry(*key, target.workers, options.search, timings)
    if (solution := _preferred(entry, problem, options, target)) is None:
        _log.warning("every candidate for '%s' failed: %s", problem, timings[0].fault)
        return Selection(unmeasured.solution, FAILED, entry)
    cache.remember(entry)
    _select.cache_clear()  # the entry may answer requests that the heuristic has answered so far
    return Selection(solution, f"a search ({options.search})", entry)


def _record(problem: Problem, options: Options, target: Target, selection: Selection) -> None:
    _log.info("%s: %s, by %s", problem, selection.solution.name, selection.grounds)
    if (destination := environment.variable("log")) in (None, "0") or problem.is_empty:
        return
    line = f"{problem} {_constraints(problem, options, target)}".rstrip() + "\n"
    try:
        is_terminal = destination in ("1", "-", "stderr")
        with contextlib.nullcontext(sys.stderr) if is_terminal else open(str(destination), "a") as log:
            log.write(line)  # in one piece, so that processes can share the file
    except OSError as error:
        raise ArgumentError(f"TAPWISE_LOG is {destination!r}; expected a file to write: {error.strerror}") from None

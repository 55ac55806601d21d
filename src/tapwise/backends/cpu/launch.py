"""Turns a kernel and its arguments into a step of a schedule.

A call's whole state is its job, an array of int64 words: a header, the arguments, a counter of tasks for each worker,
then the frame's addresses. All but those are filled in beforehand, so a call copies the array and enters native code.
"""

import array
import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from tapwise.arrays.kind import Frame
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.runtime import compiler, numba_private, sources, team
from tapwise.backends.cpu.runtime.atomics import fetch_add, peek
from tapwise.backends.cpu.simd.emit import I64
from tapwise.backends.cpu.simd.routines import identify
from tapwise.backends.cpu.simd.types import Known, Pointer, Tag
from tapwise.backends.schedule import SCRATCH_ALIGNMENT, WORKSPACE, Schedule, View

#: Bytes that a thread must have to move, or the same time in arithmetic, to be worth starting: about 4 µs.
WORK_PER_THREAD = 64 << 10

NEXT_WORKER, TASKS, WORKERS, LAST_ADDRESS, FIRST_COUNTER, FIRST_ADDRESS, ARGUMENTS = range(7)
COUNTER_WORDS = 8  # a cache line each
_SOURCE = sources.fingerprint(__name__)


class Constant(NamedTuple):
    """A compile-time value: an int or a bool, a routine, or anything else whose `repr` identifies it."""

    value: Any


def worker_count(target: Target, tasks: int, work: float) -> int:
    """The threads that `launch` uses, for sizing their scratch memory."""
    return max(1, min(target.workers, tasks, int(work // WORK_PER_THREAD)))


def launch(schedule: Schedule, kernel: Any, tasks: int, work: float, /, **arguments: Any) -> None:
    """Adds a step that calls `kernel(task, worker, **arguments)` for each task, in any order, on several threads.

    No two threads have the same `worker`, which is below `worker_count`. `work` is the bytes that all tasks move.
    A `View` arrives as a pointer, an int as int64, a float as float64, an `np.float32` as itself, and a tuple, named
    or not, as a tuple of these. None and each `Constant` are compiled in, as are the views' types.
    """
    names = kernel.parameters[2:]
    if set(names) != arguments.keys():
        raise TypeError(f"the kernel takes {names}, but was given {tuple(arguments)}")
    values = tuple(arguments[name] for name in names)
    schedule.add(Launch(kernel, tasks, worker_count(schedule.target, tasks, work), values))


class Launch:
    """Compiles on its first call, and is unchanged by later ones, so threads may share it."""

    def __init__(self, kernel: Any, tasks: int, workers: int, arguments: tuple[Any, ...]) -> None:
        self.kernel, self.tasks, self.workers, self.arguments = kernel, tasks, workers, arguments
        self._job: array.array[int] | None = None

    def __call__(self, frame: Frame) -> None:
        job = (self._job or self._prepare())[:]
        job.fromlist(frame.addresses)
        job[LAST_ADDRESS] = job[-1]
        if self.workers == 1:
            self._run_here(job.buffer_info()[0])
        else:
            team.run(self._function, job.buffer_info()[0], self.workers)

    def compile(self) -> None:
        """Does ahead of time what the first call would."""
        self._prepare()

    @property
    def identity(self) -> str:
        """Equal for launches that share their machine code."""
        return f"{_SOURCE} {self.kernel.identity} {_describe(self.arguments)}"

    def lower(self) -> numba_private.Lowered:
        return _entry(self.kernel, _type_of(self.arguments)).lower(Pointer("int64"))  # type: ignore[no-any-return]

    def _prepare(self) -> "array.array[int]":
        self._function = compiler.address_of(self.identity, self.lower)
        self._run_here = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._function)
        words = list(_words(self.arguments))
        counters = [0] * COUNTER_WORDS * self.workers
        first_counter = ARGUMENTS + len(words) + COUNTER_WORDS
        header = [0, self.tasks, self.workers, 0, first_counter, first_counter + len(counters)]
        self._job = array.array("q", [*header, *words, *[0] * COUNTER_WORDS, *counters])
        return self._job


def _describe(value: Any) -> str:
    if isinstance(value, Constant):
        return identify(value.value)
    if isinstance(value, tuple):
        return f"{type(value).__name__}{getattr(value, '_fields', '')}({', '.join(map(_describe, value))})"
    return f"<{_type_of(value)}>"


def _type_of(value: Any) -> Any:
    if isinstance(value, View):
        return Pointer(value.spec.dtype)
    if isinstance(value, Constant):
        if hasattr(value.value, "identity"):
            return numba_private.function_type(value.value)
        return Known(int(value.value)) if isinstance(value.value, int) else Tag(value.value)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in value], type(value))
    if isinstance(value, int | np.integer):
        return types.int64
    if isinstance(value, float | np.float32):
        return types.float64 if isinstance(value, float) else types.float32
    if value is not None:
        raise TypeError(f"a kernel cannot take {value!r}")
    return types.none


def _words(value: Any) -> Iterator[int]:
    """What `_argument` reads back."""
    if isinstance(value, View):
        yield from (value.slot, value.offset)
    elif isinstance(value, float | np.floating):
        yield from struct.unpack("q", struct.pack("d", value))
    elif isinstance(value, tuple) and not isinstance(value, Constant):
        for item in value:
            yield from _words(item)
    elif isinstance(value, int | np.integer):
        yield int(value)


def _argument(context: Any, builder: Any, of: Any, word: Callable[[Any], Any], positions: Iterator[int]) -> Any:
    if isinstance(of, types.BaseTuple):
        return context.make_tuple(builder, of, [_argument(context, builder, item, word, positions) for item in of])
    if isinstance(of, Known):
        return I64(of.value)
    if not isinstance(of, Pointer | types.Number):
        return context.get_constant_null(of)
    value = word(I64(next(positions)))
    if isinstance(of, types.Float):
        return context.cast(builder, builder.bitcast(value, context.get_value_type(types.float64)), types.float64, of)
    if isinstance(of, Pointer):
        workspace = builder.and_(
            builder.add(word(I64(LAST_ADDRESS)), I64(SCRATCH_ALIGNMENT - 1)), I64(-SCRATCH_ALIGNMENT)
        )
        operand = word(builder.add(word(I64(FIRST_ADDRESS)), value))
        base = builder.select(builder.icmp_signed("==", value, I64(WORKSPACE)), workspace, operand)
        return builder.inttoptr(builder.add(base, word(I64(next(positions)))), context.get_value_type(of))
    return value


def _entry(kernel: Any, argument_types: Any) -> Any:
    """The function that each thread runs: its own range of tasks, then what is left of the others' ranges.

    Neighbouring tasks often share data, and a thread that gets the same range on every call finds it in its cache.
    """
    lowered = kernel.lower(types.int64, types.int64, *argument_types)

    @intrinsic
    def run_task(typingctx, job, task, worker):
        def generate(context, builder, signature, arguments):
            def word(position):
                return builder.load(builder.gep(arguments[0], [position]))

            positions = itertools.count(ARGUMENTS)
            values = [_argument(context, builder, of, word, positions) for of in argument_types]
            lowered.call(context, builder, [*arguments[1:], *values])

        return types.none(job, types.int64, types.int64), generate

    @simd.routine
    def entry(job):
        worker = fetch_add(job + NEXT_WORKER, 1)
        tasks, workers = job[TASKS], job[WORKERS]
        for turn in range(workers if worker < workers else 0):
            owner = (worker + turn) % workers
            first, stop = tasks * owner // workers, tasks * (owner + 1) // workers
            counter = job + (job[FIRST_COUNTER] + owner * COUNTER_WORDS)
            while first + peek(counter) < stop:
                task = first + fetch_add(counter, 1)
                if task < stop:
                    run_task(job, task, worker)

    return entry

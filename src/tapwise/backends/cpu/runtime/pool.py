"""A pool of native threads, for processes in which PyTorch's team cannot be used.

Neither the threads nor the caller run any Python during a job. So the caller cannot be interrupted, and never
returns while a thread still works on its memory. Threads and locks come from Python's C API, which has them on
every platform and needs no interpreter lock for them.

Each thread has a seat. A caller offers its job to the seats that are free, works on it itself, takes back the offers
that nobody has picked up, and waits for the rest. Callers never wait for each other, nor for a thread to wake.
"""

import ctypes
import threading

from numba import types

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.runtime import compiler
from tapwise.backends.cpu.runtime.atomics import call_c, exchange, pause, peek, replace
from tapwise.backends.cpu.simd.types import Pointer

# The words of a seat. OFFER is 0, or the address of the caller's (function, job), plus TAKEN once it is being run.
OFFER, ASLEEP, BELL, CLOCK, WAIT, RING, NEXT = range(7)
TAKEN = 1
SEAT_BYTES = 256  # keeps two seats out of one cache line
SPINS = 4000  # 50 to 200 µs: long enough to bridge the steps of one call
NAP_MICROSECONDS = 50
FOREVER = -1


@simd.routine
def _serve(seat):
    while True:
        for _ in range(SPINS):
            offer = peek(seat + OFFER)
            if offer != 0 and replace(seat + OFFER, offer, offer + TAKEN):
                work = simd.pointer_to(offer, "int64")
                call_c(work[0], (work[1],))
                exchange(seat + OFFER, 0)
                break
            pause()
        else:
            exchange(seat + ASLEEP, 1)
            # Whoever clears ASLEEP decides: a caller that does so rings the bell, and that ring must be consumed.
            if peek(seat + OFFER) == 0 or exchange(seat + ASLEEP, 0) == 0:
                call_c(seat[WAIT], (seat[BELL], FOREVER, 0))
        if seat[BELL] == 0:  # never: Numba cannot type a function that has no way out
            return


@simd.routine
def _share(function, job, threads, first_seat):
    work = simd.local(function, 2)
    work[1] = job
    offer = simd.address(work)

    seat, wanted = first_seat, threads - 1
    while wanted > 0 and simd.address(seat) != 0:
        if replace(seat + OFFER, 0, offer):
            wanted -= 1
            if exchange(seat + ASLEEP, 0) == 1:
                call_c(seat[RING], (seat[BELL],))
        seat = simd.pointer_to(seat[NEXT], seat)

    call_c(function, (job,))

    end, seat = simd.address(seat), first_seat
    while simd.address(seat) != end:
        replace(seat + OFFER, offer, 0)
        spins = 0
        while peek(seat + OFFER) == offer + TAKEN:
            spins += 1
            if spins < SPINS:
                pause()
            else:  # the thread may be waiting for this core
                call_c(seat[WAIT], (seat[CLOCK], NAP_MICROSECONDS, 0))
        seat = simd.pointer_to(seat[NEXT], seat)


def _api(name: str, *argument_types: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *argument_types)((name, ctypes.pythonapi))


def _api_address(name: str) -> int:
    return ctypes.cast(_api(name), ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock = _api("PyThread_allocate_lock")()
    _api("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return int(lock)


def _native(routine, *argument_types) -> int:
    return compiler.address_of(routine.identity, lambda: routine.lower(*argument_types))


class Pool:
    """Grows to the largest team that is asked of it. Its threads and their seats last as long as the process."""

    def __init__(self) -> None:
        self._growing = threading.Lock()
        self._first_seat, self._threads = 0, 1  # the caller is one of them

    def run(self, function: int, job: int, threads: int) -> None:
        """Calls `function(job)` on this thread and on up to `threads - 1` others."""
        if threads > self._threads:
            self._grow(threads)
        self._share(function, job, threads, self._first_seat)

    def _grow(self, threads: int) -> None:
        word, words = types.int64, Pointer("int64")
        self._share = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(_native(_share, word, word, word, words))
        serve = _native(_serve, words)
        with self._growing:
            while self._threads < threads:
                place = _api("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(1, SEAT_BYTES)
                seat = (ctypes.c_int64 * (NEXT + 1)).from_address(place)
                seat[BELL], seat[CLOCK], seat[NEXT] = _held_lock(), _held_lock(), self._first_seat
                seat[WAIT], seat[RING] = map(_api_address, ("PyThread_acquire_lock_timed", "PyThread_release_lock"))
                if _api("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)(serve, place) == -1:
                    raise RuntimeError(f"the system refused thread {self._threads + 1}; lower TAPWISE_NUM_THREADS")
                self._first_seat, self._threads = place, self._threads + 1

"""Runs rows in other processes, so that a crash or a broken GPU context costs one row and not the run."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tapwise import environment
from tapwise.arrays.samples import is_installed


def pool(size: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), initializer=_start)


class Worker:
    """One process, which is replaced after any exception."""

    def __init__(self) -> None:
        self._pool = pool(1)
        self._pool.submit(os.getpid)  # starts it, so that it loads PyTorch while others compile

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._pool.submit(function, *args).result()
        except Exception:
            self.close()
            self._pool = pool(1)
            raise

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _start() -> None:
    os.dup2(2, 1)  # what a library prints must not land among the JSON
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    if is_installed("torch"):
        import torch

        torch.set_num_threads(environment.thread_count())


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

"""Keeping the pipeline's threads on one core while their work is brief.

Linux wakes a thread on an idle core, which is right if it can then work beside its waker. But while
bodies and kernels are brief, the threads only take turns with the GIL. Each turn then starts on a
cold core, and each CUDA call hands the GIL to another thread. That doubles an iteration's cost.

So at such times a thread asks to be woken on the sender's core, and as a batch thread, which waits
for its waker to finish. It has all of its cores back before it runs a body or a kernel. It stays a
batch thread until the work grows long, since changing back at each wake adds 8% to an iteration.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from vppacc._memory.cache import switched_on

T = TypeVar("T")

# Work is brief if it takes less time than spreading it over several cores would cost.
_BRIEF_ON_HOST_S = 40e-6
_BRIEF_ON_GPU_S = 150e-6
# Long work adds to a debt, in units of those times, and each iteration pays half a unit off. So one
# slow moment among many brief ones changes nothing.
_TOLERATED_DEBT, _FIRST_DEBT, _MOST_DEBT = 8, 24, 64
_ITERATIONS_PER_CHOICE = 256

# These calls are too short to be worth letting go of the GIL. One that fails changes nothing.
_libc = ctypes.PyDLL(None)
_CoreSet = ctypes.c_uint8 * 128
_SIZE = ctypes.sizeof(_CoreSet)
_NO_PRIORITY = (ctypes.c_int * 1)()


class _Policy(threading.local):
    is_batch = False


_policy = _Policy()


class SharedCore:
    """Where one accelerator's threads wake."""

    def __init__(self, on_gpu: bool) -> None:
        self.brief_s = _BRIEF_ON_GPU_S if on_gpu else _BRIEF_ON_HOST_S
        self.is_on = False
        self._is_allowed = not switched_on("VPPACC_NO_AFFINITY")
        self._debt: float = _FIRST_DEBT
        self._iterations = self._next_choice = 0
        self._choice = 0, _CoreSet()

    def note_long_work(self, seconds: float) -> None:
        """For work that took more than `brief_s`."""
        self._debt = min(self._debt + seconds / self.brief_s, _MOST_DEBT)
        if self._debt > _TOLERATED_DEBT:
            self.is_on = False

    def lead(self, iterations: int) -> None:
        """From the thread that sends, before it waits: decide whether to share its core.

        `iterations` is how many it has sent.
        """
        if iterations < self._iterations:  # this is new work, of which nothing is known
            self._debt = max(self._debt, _FIRST_DEBT)
            self._iterations = self._next_choice = 0
        self._debt = max(self._debt - (iterations - self._iterations) / 2, 0)
        self._iterations = iterations
        self.is_on = self._debt <= _TOLERATED_DEBT and self._is_allowed
        # The choice is renewed now and then, so that Linux can still move the work off a busy core.
        if self.is_on and iterations >= self._next_choice:
            self._next_choice = iterations + _ITERATIONS_PER_CHOICE
            if (core := _libc.sched_getcpu()) in range(8 * _SIZE):
                cores = _CoreSet()
                cores[core // 8] = 1 << core % 8
                self._choice = core, cores

    def sleep(self, wait: Callable[[], T]) -> T:
        """From one of the runtime's threads: call `wait`, which blocks."""
        if not self.is_on:
            if _policy.is_batch:
                _policy.is_batch = False
                _libc.sched_setscheduler(0, os.SCHED_OTHER, _NO_PRIORITY)
            return wait()
        if not _policy.is_batch and _libc.sched_getscheduler(0) == os.SCHED_OTHER:
            _policy.is_batch = True
            _libc.sched_setscheduler(0, os.SCHED_BATCH, _NO_PRIORITY)
        return self.sleep_as_guest(wait)

    def sleep_as_guest(self, wait: Callable[[], T]) -> T:
        """Like `sleep`, for the user's own thread, which keeps its policy."""
        core, only_that = self._choice
        allowed = _CoreSet()
        if self.is_on:
            _libc.sched_getaffinity(0, _SIZE, allowed)
        if not allowed[core // 8] & only_that[core // 8]:
            return wait()
        try:
            _libc.sched_setaffinity(0, _SIZE, only_that)
            return wait()
        finally:
            _libc.sched_setaffinity(0, _SIZE, allowed)

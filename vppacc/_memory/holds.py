"""Keeping memory from its cache while a stream or another process may still be using it."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from vppacc._backends.interface import Backend, Event
from vppacc._errors import DeviceError
from vppacc._memory.handouts import Handouts

# Each call that may add a hold checks this many others, so that ended ones cannot pile up.
_POLLS = 4
_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 256
# Releasing a borrowed or opened buffer can end or begin another hold, so `settle` repeats.
_MOST_ROUNDS = 8


class Use(Protocol):
    """A use of memory that will end: a queued copy, or an offer to other processes."""

    @property
    def done(self) -> bool: ...


class Holds:
    """References to one device's memory, each kept until the memory is safe to reuse.

    Adding a reference takes no lock, so a finaliser may do it. No thread watches them: they are
    released during later calls on the device.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.start_empty()

    def start_empty(self) -> None:
        """Forget every hold and renew the locks, as a forked child must."""
        self._uses_lock = threading.RLock()
        self._uses: deque[tuple[Use, object]] = deque()
        self._exposed_lock = threading.RLock()
        self._exposed: deque[object] = deque()
        self._exposed_sizes: list[int] = []
        self.handouts = Handouts(self.backend)

    def until_done(self, use: Use, memory: object) -> None:
        """Keep `memory` alive until `use` is done."""
        self._uses.append((use, memory))

    def until_done_later(self, use: Use, memory: object) -> Callable[[], object]:
        """Return a step for a `Finaliser`, which has the effect of `until_done`."""
        return partial(self._uses.append, (use, memory))

    def until_idle_later(self, memory: object, nbytes: int) -> list[Callable[[], object]]:
        """Return steps for a `Finaliser`, which hold `memory` until the device has been idle.

        This is for memory that another library has seen: any of its streams may have work on it.
        """
        return [partial(self._exposed.append, memory), partial(self._exposed_sizes.append, nbytes)]

    def poll(self, most: int = _POLLS) -> int:
        """Check up to `most` uses, release those that have ended, and return their number."""
        uses, ended = self._uses, 0
        if uses:
            with self._uses_lock:
                for _ in range(most):
                    if not uses:
                        break
                    if self._has_ended(uses[0][0]):
                        uses.popleft()
                        ended += 1
                    else:
                        uses.rotate(-1)
        return ended

    def tidy(self) -> None:
        """Release what is cheap to release. Call it before an allocation.

        Exposed memory needs a wait for the whole device, so it is left until a batch has gathered.
        """
        if len(self._exposed) >= _BATCH_BLOCKS or sum(self._exposed_sizes) >= _BATCH_BYTES:
            self._release_exposed()
        self.poll()

    def settle(self, wait: bool = False) -> None:
        """Release all memory that is no longer used. With `wait`, wait for queued work first."""
        self.handouts.release_all(wait)
        if wait:
            self._wait_for_copies()
        for _ in range(_MOST_ROUNDS):
            if self._exposed:
                self._release_exposed()
            if not self.poll(len(self._uses)) and not self._exposed:
                break

    def _wait_for_copies(self) -> None:
        """Wait for each copy's event, since the copy may be on another device's stream."""
        for event in [use for use, _ in self._uses.copy() if isinstance(use, Event)]:
            with contextlib.suppress(DeviceError):
                event.synchronize()

    def _release_exposed(self) -> None:
        with self._exposed_lock:
            count = len(self._exposed)
            self._exposed_sizes.clear()
            self.backend.quiesce()
            for _ in range(count):
                self._exposed.popleft()

    @staticmethod
    def _has_ended(use: Use) -> bool:
        try:
            return use.done
        except DeviceError:
            return True

"""Keeping memory from its cache while a stream or another process may still be using it."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from typing import Protocol

from vppacc._backends.interface import Backend, Event
from vppacc._errors import DeviceError

_POLLS = 4  # by each call that may add a hold, so that ended ones cannot pile up
_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 256
_LONGEST_CHAIN = 8  # to let go of a borrowed or opened buffer may end, or begin, another hold


class Use(Protocol):
    @property
    def done(self) -> bool: ...


class Holds:
    """One device's references to such memory. Adding one takes no lock, so finalisers may."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.start_empty()

    def start_empty(self) -> None:
        self._uses_lock = threading.RLock()
        self._uses: deque[tuple[Use, object]] = deque()
        self._suspects_lock = threading.RLock()
        self._suspects: deque[object] = deque()
        self._suspect_bytes = 0

    def until_done(self, use: Use, memory: object) -> None:
        self._uses.append((use, memory))

    def until_idle(self, memory: object, nbytes: int) -> None:
        """For memory that other libraries have had: any of their streams may have work on it."""
        self._suspects.append(memory)
        self._suspect_bytes += nbytes

    def poll(self, most: int = _POLLS) -> int:
        """Look at a few uses, let go of those that have ended, and return how many had."""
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
        """Before an allocation. Waiting for the whole device is dear, so it is done in batches."""
        if self._suspect_bytes >= _BATCH_BYTES or len(self._suspects) >= _BATCH_BLOCKS:
            self._release_suspects()
        self.poll()

    def settle(self, wait: bool = False) -> None:
        """Let go of all that is no longer used; with `wait`, once queued copies have ended."""
        if wait:
            self._wait_for_copies()
        for _ in range(_LONGEST_CHAIN):
            if self._suspects:
                self._release_suspects()
            if not self.poll(len(self._uses)) and not self._suspects:
                break

    def _wait_for_copies(self) -> None:
        """By their events, since another device's stream may be making them."""
        for event in [use for use, _ in self._uses.copy() if isinstance(use, Event)]:
            with contextlib.suppress(DeviceError):
                event.synchronize()

    def _release_suspects(self) -> None:
        with self._suspects_lock:
            count, self._suspect_bytes = len(self._suspects), 0
            self.backend.quiesce()
            for _ in range(count):
                self._suspects.popleft()

    @staticmethod
    def _has_ended(use: Use) -> bool:
        try:
            return use.done
        except DeviceError:
            return True

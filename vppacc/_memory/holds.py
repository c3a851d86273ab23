"""Keeping memory from its cache while a stream or another process may still be using it."""

from __future__ import annotations

import threading
from collections import deque
from typing import Protocol

from vppacc._backends.interface import Backend
from vppacc._errors import DeviceError

_POLLS = 4  # by each call that may add a hold, so that ended ones cannot pile up
_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 256


class Use(Protocol):
    @property
    def done(self) -> bool: ...


class Holds:
    """One device's references to such memory. Adding one takes no lock, so finalisers may."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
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

    def poll(self, most: int = _POLLS) -> None:
        """Look at a few uses, and let go of those that have ended."""
        uses = self._uses
        if uses:
            with self._uses_lock:
                for _ in range(most):
                    if not uses:
                        break
                    if self._has_ended(uses[0][0]):
                        uses.popleft()
                    else:
                        uses.rotate(-1)

    def tidy(self) -> None:
        """Before an allocation. Waiting for the whole device is dear, so it is done in batches."""
        if self._suspect_bytes >= _BATCH_BYTES or len(self._suspects) >= _BATCH_BLOCKS:
            self._release_suspects()
        self.poll()

    def settle(self, wait: bool = False) -> None:
        """Let go of all that is no longer used; with `wait`, once queued copies have ended."""
        if wait and self._uses:
            self._backend.quiesce()
        self.poll(len(self._uses))
        if self._suspects:
            self._release_suspects()

    def _release_suspects(self) -> None:
        with self._suspects_lock:
            count, self._suspect_bytes = len(self._suspects), 0
            self._backend.quiesce()
            for _ in range(count):
                self._suspects.popleft()

    @staticmethod
    def _has_ended(use: Use) -> bool:
        try:
            return use.done
        except DeviceError:
            return True

"""Not hanging on h5py's one global lock.

h5py holds that lock for the whole body of a loop over `group.items()`, `group.values()` or
`visititems`. If the body waits for an accelerator whose threads need h5py, neither can go on.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import vppacc as vpp

_PATIENCE_S = 30
_POLL_S = 0.001

_released_at = 0.0
"""When a thread of ours last had the lock. It is infinite while one has."""


def _lock() -> Any:
    """h5py has no public name for it. It is `None` in a program that has not imported h5py."""
    return getattr(sys.modules.get("h5py._objects"), "phil", None)


def is_held_here() -> bool:
    """If so, whatever may need h5py must be done now, on this thread."""
    return bool((phil := _lock()) and phil._is_owned())


def as_h5py_takes_it() -> Any:
    """Around a call of HDF5 itself. On the main thread, `held` leaves the taking to h5py."""
    return _lock()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Around calls of h5py. It gives up if the user's code keeps the lock for very long."""
    global _released_at
    # The main thread waits in h5py's own way, since Ctrl-C could make it leave the lock taken.
    is_main = threading.current_thread() is threading.main_thread()
    if not (phil := _lock()) or is_main or is_held_here():
        yield
        return
    asked_at = time.monotonic()
    while not phil.acquire(False):
        if time.monotonic() > max(asked_at, _released_at) + _PATIENCE_S:
            raise vpp.UsageError(
                f"Another thread has held h5py's lock for {_PATIENCE_S} seconds, as a loop over "
                "group.items() does. Loop over list(group.items()) instead."
            )
        time.sleep(_POLL_S)
    try:
        _released_at = math.inf
        yield
    finally:
        _released_at = time.monotonic()
        phil.release()


class Release:
    """Empties a list of h5py's objects when it is dropped, without waiting for the lock.

    Freeing such an object takes the lock. A call that was cancelled may be the last to hold one,
    on a thread that the loop which has the lock is waiting for.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects

    def __del__(self) -> None:
        if not (phil := _lock()) or sys.is_finalizing():
            return
        if threading.current_thread() is threading.main_thread():  # no job waits for this one
            self._objects.clear()
        elif phil.acquire(False):
            self._objects.clear()
            phil.release()
        else:
            _thread.start_new_thread(self._objects.clear, ())

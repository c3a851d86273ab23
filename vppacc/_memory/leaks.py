"""Remembering who made each allocation, while a leak check is on."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from types import FrameType
from typing import NamedTuple

from vppacc._errors import Error

_NOT_THE_USERS = sys.stdlib_module_names | {"vppacc"}


class Leak(NamedTuple):
    """An allocation that is still alive.

    Attributes:
        nbytes: The size that was asked for, in bytes.
        device: The name of its device.
        pinned: Whether it is pinned host memory.
        filename: The file of the code that asked for it.
        lineno: The line in that file.
    """

    nbytes: int
    device: str
    pinned: bool
    filename: str
    lineno: int

    def __str__(self) -> str:
        place = self.filename if self.filename.isprintable() else ascii(self.filename)
        memory = "pinned for" if self.pinned else "on"
        return f"{place}:{self.lineno}: {self.nbytes:,} bytes {memory} {self.device}"


class LeakError(Error):
    """Memory that was allocated under `leak_check` outlived the check.

    Attributes:
        leaks: One entry for each allocation, with its `nbytes`, `device` and `pinned`, and the
            `filename` and `lineno` of the code that asked for it.
    """

    def __init__(self, leaks: list[Leak]) -> None:
        super().__init__(leaks)
        self.leaks = leaks

    def __str__(self) -> str:
        lines = [
            f"  {leak}" if count == 1 else f"  {leak}, {count:,} times"
            for leak, count in Counter(self.leaks).items()
        ]
        total = sum(leak.nbytes for leak in self.leaks)
        cause = f"{total:,} bytes are still alive, in {len(self.leaks):,} allocation(s):"
        return "\n".join([cause, *lines, "Close or drop these buffers and the arrays over them."])


Watch = dict[weakref.ref[object], Leak]
watches: dict[int, Watch] = {}
"""The live allocations of each leak check that is in progress."""


def _users_frame(caller: FrameType) -> FrameType:
    """Return the nearest frame of user code, or `caller` on a thread that has none."""
    frame: FrameType | None = caller
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return frame or caller


def note(lease: object, nbytes: int, device: str, pinned: bool) -> None:
    """Called by a cache, to list a lease in every watch for as long as it lives."""
    frame = _users_frame(sys._getframe(3))
    leak = Leak(nbytes, device, pinned, frame.f_code.co_filename, frame.f_lineno)
    for watch in list(watches.values()):
        watch[weakref.ref(lease, watch.pop)] = leak

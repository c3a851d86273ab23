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
    """A live allocation, with the line that asked for it."""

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
    """Memory that was allocated under `leak_check` outlived it. `leaks` lists each allocation."""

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
"""The checks that are on."""


def _users_frame(caller: FrameType) -> FrameType:
    """The nearest frame of the user's. On the library's own threads there is only `caller`."""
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

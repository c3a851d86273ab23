"""Which reads the runtime can do, and the rest."""

from __future__ import annotations

import os
import stat
from typing import BinaryIO

from vppacc.filters._streams import is_plain, read_into

SMALL_FILE = 64 << 10
"""Up to here a file is read as a stream, since those in /proc and /sys claim a false size."""


def extent(file: BinaryIO) -> range | None:
    """The offsets left to read, if the runtime can read them; `None` for a stream."""
    if not is_plain(file):
        return None
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or status.st_size <= SMALL_FILE:
        return None
    return range(file.tell(), status.st_size)


def read_up_to(file: BinaryIO, count: int) -> memoryview:
    data = memoryview(bytearray(count))
    return data[: read_into(file, data)]

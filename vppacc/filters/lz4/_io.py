"""The reads and writes that the runtime cannot do."""

from __future__ import annotations

import os
import select
import stat
from typing import BinaryIO

from vppacc.filters._output import name_of
from vppacc.filters._streams import is_plain, read_into, wait_for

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


def append(file: BinaryIO, data: bytes | memoryview) -> None:
    """Write all of `data` after what the runtime has appended, which moves no file position."""
    if not is_plain(file):
        file.write(data)
        return
    file.flush()
    if file.seekable():
        file.seek(0, os.SEEK_END)
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(file.fileno(), left) :]
        except BlockingIOError:
            wait_for(file, select.POLLOUT)
        except OSError as error:
            error.filename = name_of(file)
            raise

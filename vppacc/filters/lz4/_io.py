"""Reading and writing whatever binary file a caller brings."""

from __future__ import annotations

import io
import os
import select
import stat
from typing import Any, BinaryIO

from vppacc.filters._output import name_of

SMALL_FILE = 64 << 10
"""Up to here a file is read as a stream, since those in /proc and /sys claim a false size."""


def is_plain(file: BinaryIO) -> bool:
    """Whether the file's bytes are its descriptor's, as those of a `GzipFile` are not."""
    return isinstance(getattr(file, "raw", file), io.FileIO)


def extent(file: BinaryIO) -> range | None:
    """The offsets left to read, if the runtime can read them; `None` for a stream."""
    if not is_plain(file):
        return None
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or status.st_size <= SMALL_FILE:
        return None
    return range(file.tell(), status.st_size)


def read_into(file: Any, room: memoryview) -> int:
    """Fill `room`, or as much of it as is left of the stream."""
    filled = 0
    while filled < len(room):
        try:
            count = file.readinto(room[filled:])
        except OSError as error:
            raise _named(error, file) from None
        if count == 0:
            break
        if count is None:  # a non-blocking pipe that is empty for now
            _wait(file, select.POLLIN)
        else:
            filled += count
    return filled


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
            _wait(file, select.POLLOUT)
        except OSError as error:
            raise _named(error, file) from None


def _named(error: OSError, file: BinaryIO) -> OSError:
    if error.errno:
        error.filename = name_of(file)
    return error


def _wait(file: BinaryIO, event: int) -> None:
    poll = select.poll()
    poll.register(file, event)
    poll.poll()

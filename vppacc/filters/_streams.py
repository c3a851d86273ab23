"""Reading whatever binary file a caller brings."""

from __future__ import annotations

import io
import select
from typing import Any, BinaryIO

from vppacc.filters._output import name_of


def is_plain(file: BinaryIO) -> bool:
    """Whether the file's bytes are its descriptor's, as those of a `GzipFile` are not."""
    return isinstance(getattr(file, "raw", file), io.FileIO)


def read_into(file: Any, room: memoryview) -> int:
    """Fill `room`, or as much of it as is left of the stream."""
    filled = 0
    try:
        while filled < len(room) and (count := file.readinto(room[filled:])) != 0:
            if count is None:  # a non-blocking pipe that is empty for now
                wait_for(file, select.POLLIN)
            else:
                filled += count
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = name_of(file)
        raise
    return filled


def wait_for(file: BinaryIO, event: int) -> None:
    poll = select.poll()
    poll.register(file, event)
    poll.poll()

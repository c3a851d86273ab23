"""A file that is opened only while it is read, so that any number of arrays can be open."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

Read: TypeAlias = Callable[[memoryview, int], None]
"""Fills the memory from an offset in the file."""


class File(NamedTuple):
    path: str
    name: str
    """What an error calls it."""
    identity: tuple[int, ...]
    """The first parts of its `stamp` that must stay as they were."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Read]:
        """Raises an `OSError` that names the file, with `ESTALE` if it is no longer the same."""
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # the name may be a pipe's by now
            try:
                if stamp(os.fstat(fd))[: len(self.identity)] != self.identity:
                    raise stale()
                yield partial(_read, fd)
            finally:
                os.close(fd)
        except OSError as error:
            known = stale() if error.errno == errno.ENOENT else error
            raise OSError(known.errno, known.strerror, self.name) from None


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """Two numbers that tell a file from others, and two that tell its versions apart."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def stale() -> OSError:
    return OSError(errno.ESTALE, "The file has been changed, closed or removed. Open it again")


def _read(fd: int, memory: memoryview, offset: int) -> None:
    while (count := os.preadv(fd, [memory], offset)) < len(memory):
        if not count:
            raise stale()
        memory, offset = memory[count:], offset + count

"""One file of a run, and whole reads and writes of its ranges."""

from __future__ import annotations

import errno
import os
import select
import stat
from collections.abc import Callable
from typing import TypeAlias

Identity: TypeAlias = tuple[int, int]
"""Device and inode: the same under every name of a file."""


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


class Descriptor:
    """Closes with its last reference, so no read or write has it closed underneath."""

    __slots__ = ("__weakref__", "_errors", "_name", "fd")

    def __init__(self, fd: int, name: str, errors: list[OSError]) -> None:
        self.fd = fd
        self._name = name
        self._errors = errors

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            try:
                os.close(fd)
            except OSError as error:  # NFS reports a failed write only now
                self._errors.append(named(error, self._name))

    __del__ = close


def named(error: OSError, name: str) -> OSError:
    error.filename = name
    return error


def read_bytes(fd: int, nbytes: int, offset: int, name: str) -> bytes:
    """Read exactly `nbytes`."""
    data = b""
    try:
        while len(data) < nbytes:
            if not (more := os.pread(fd, nbytes - len(data), offset + len(data))):
                raise _shrunk(offset + len(data))
            data += more
    except OSError as error:
        raise named(error, name) from None
    return data


def _shrunk(size: int) -> OSError:
    return OSError(errno.ENODATA, f"The file shrank while it was read, and ends by byte {size:,}")


class File:
    """A file that may be closed between uses. `open` gives a descriptor for it."""

    __slots__ = ("identity", "name", "open", "regular", "size", "stream")

    def __init__(
        self, name: str, status: os.stat_result, opener: Callable[[], Descriptor], stream: bool
    ) -> None:
        self.name = name
        self.identity = identity_of(status)
        self.regular = stat.S_ISREG(status.st_mode)
        self.size = status.st_size
        self.open = opener
        self.stream = stream
        """Whether it is a pipe, socket or terminal: it has no offsets, and may block for ever."""

    def read_into(self, memory: memoryview, offset: int) -> None:
        try:
            descriptor = self.open()
            while memory:
                if not (count := os.preadv(descriptor.fd, [memory], offset)):
                    raise _shrunk(offset)
                memory = memory[count:]
                offset += count
        except OSError as error:
            raise named(error, self.name) from None

    def write_at(self, memory: memoryview, offset: int) -> None:
        try:
            descriptor = self.open()
            while memory:
                count = os.pwrite(descriptor.fd, memory, offset)
                memory = memory[count:]
                offset += count
        except OSError as error:
            raise named(error, self.name) from None

    def append(self, memory: memoryview, starts_at: Callable[[File, int], object]) -> None:
        """Write at the end, having told `starts_at` where that is in a regular file."""
        try:
            descriptor = self.open()
            if self.regular:
                # Moves the position too, which the caller's own descriptor shares.
                starts_at(self, os.lseek(descriptor.fd, 0, os.SEEK_END))
            while memory:
                try:
                    memory = memory[os.write(descriptor.fd, memory) :]
                except BlockingIOError:  # the caller's descriptor keeps its flags
                    writable = select.poll()
                    writable.register(descriptor.fd, select.POLLOUT)
                    writable.poll()
        except OSError as error:
            raise named(error, self.name) from None

    def truncate(self, size: int) -> None:
        try:
            descriptor = self.open()
            os.ftruncate(descriptor.fd, size)
            os.lseek(descriptor.fd, size, os.SEEK_SET)
        except OSError as error:
            raise named(error, self.name) from None

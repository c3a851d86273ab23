"""Telling whether a file is still what it was, and reading it only if it is."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from vppacc._files.descriptor import Descriptor
from vppacc._files.inspecting import UserFile, open_at_once, probe
from vppacc._files.moving import Span, move
from vppacc._files.routes import PLAIN, WORTH_GOING_DIRECT, Routing


class Version(NamedTuple):
    inode: tuple[int, int]
    """With its device. It tells the file from others, and the rest tells its versions apart."""
    size: int
    time: int

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)


def version_of(file: UserFile) -> Version | None:
    """It is `None` for a file that has gone, or cannot be looked at."""
    return Version.of(status) if (status := probe(file)) else None


def stale() -> OSError:
    return OSError(errno.ESTALE, "The file has been changed, closed or removed. Open it again")


class OpenFile(NamedTuple):
    descriptor: Descriptor
    routing: Routing

    def read(self, memory: memoryview, offset: int) -> None:
        """Fill the memory from an offset in the file."""
        # A tile may be thousands of small ranges, and `move` takes longer than one of those does.
        is_small = len(memory) < WORTH_GOING_DIRECT
        if not is_small or os.preadv(self.descriptor.fd, [memory], offset) < len(memory):
            move(self.descriptor, Span(memory, self.routing), offset, writing=False)


class KnownFile(NamedTuple):
    """A file that is opened only while it is read, so that any number of them can be known."""

    path: str
    name: str
    """What an error calls it."""
    version: Version
    may_be_written: bool = False
    """Whether only its inode must stay as it was."""
    routing: Routing = PLAIN

    def __reduce__(self) -> tuple[Any, ...]:
        return _known_here, tuple(self)

    @contextlib.contextmanager
    def opened(self) -> Iterator[OpenFile]:
        """Raises an `OSError` that names the file, with `ESTALE` if it is no longer the same."""
        try:
            descriptor = Descriptor(open_at_once(self.path, os.O_RDONLY), self.name, [])
            try:
                found, known = Version.of(os.fstat(descriptor.fd)), self.version
                if found.inode != known.inode or (found != known and not self.may_be_written):
                    raise stale()
                yield OpenFile(descriptor, self.routing)
            finally:
                descriptor.close()
        except OSError as error:
            cause = stale() if error.errno in (errno.ENOENT, errno.ENODATA) else error
            raise OSError(cause.errno, cause.strerror, self.name) from None


def _known_here(path: str, name: str, known: Version, *rest: Any) -> KnownFile:
    """Each machine that mounts a shared file system gives its device a number of its own."""
    if (found := version_of(path)) and found.inode[1] == known.inode[1]:
        known = known._replace(inode=found.inode)
    return KnownFile(path, name, known, *rest)

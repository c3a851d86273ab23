"""Which exported blocks are on offer, and which of them some process has open.

Each process lists its offers in a file. To open one is to take a shared lock on its entry, which
the kernel drops when the holder ends, however it ends. An opener locks and then reads; the owner
erases and then looks for locks; so at least one of them sees the other.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vppacc._backends import shared
from vppacc._errors import Error

_ENTRY = struct.Struct("16sQQ64s")
_FILE_LOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, process


class IpcError(Error):
    """An IPC handle is damaged or stale, or its process cannot be reached."""


class Ticket(NamedTuple):
    """Where to find an offer."""

    pid: int
    descriptor: int
    position: int
    token: bytes


class Entry(NamedTuple):
    """An offer as it is written in the file. The token tells it from later ones there."""

    token: bytes
    address: int
    nbytes: int
    exported: bytes
    """What the back end needs to attach the block."""


def _lock_request(descriptor: int, command: int, kind: int, position: int) -> int:
    request = _FILE_LOCK.pack(kind, os.SEEK_SET, position, 1, 0)
    return int(_FILE_LOCK.unpack(fcntl.fcntl(descriptor, command, request))[0])


class _Ledger:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._lock = threading.Lock()
        self._unused = itertools.count(0, _ENTRY.size)
        self.vacant: list[int] = []

    def add(self, entry: Entry) -> Ticket:
        with self._lock:
            if self._descriptor is None:
                self._descriptor = shared.create_file()
            position = self.vacant.pop() if self.vacant else next(self._unused)
        os.pwrite(self._descriptor, _ENTRY.pack(*entry), position)
        return Ticket(os.getpid(), self._descriptor, position, entry.token)


_ledger = _Ledger()


class Offer:
    """The owner's side of an exported block."""

    def __init__(self, address: int, nbytes: int, exported: bytes) -> None:
        self.ticket = _ledger.add(Entry(os.urandom(16), address, nbytes, exported))
        self._vacated = False
        erase = partial(os.pwrite, self.ticket.descriptor, bytes(_ENTRY.size), self.ticket.position)
        self.withdraw: Callable[[], object] = erase
        """Erases the entry, so that nobody else can open it. It suits a `Finaliser`."""

    @property
    def done(self) -> bool:
        """Whether no process has the block open. Ask only after `withdraw`."""
        _, descriptor, position, _ = self.ticket
        if not self._vacated:
            holder = _lock_request(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, position)
            if holder == fcntl.F_UNLCK:
                self._vacated = True
                _ledger.vacant.append(position)
        return self._vacated


class Claim:
    """An opener's lock on an offer. The block is not reused while this object lives."""

    def __init__(self, ticket: Ticket) -> None:
        try:
            descriptor = shared.open_file(ticket.pid, ticket.descriptor)
        except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
            raise unreachable(ticket) from error
        try:
            _lock_request(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, ticket.position)
            found = os.pread(descriptor, _ENTRY.size, ticket.position)
            if not found.startswith(ticket.token):
                raise IpcError(
                    f"The handle is stale: process {ticket.pid} has let go of its buffer. "
                    "Keep the buffer until the handle has been opened."
                )
            self.entry = Entry(*_ENTRY.unpack(found))
            # A mapping keeps the file open, and so locked, without using up a descriptor.
            self._lock_holder = shared.Mapping(descriptor, 0, 1)
        finally:
            os.close(descriptor)


def unreachable(ticket: Ticket) -> IpcError:
    return IpcError(
        f"Process {ticket.pid}, which exported this buffer, has ended, or belongs to another "
        "user, container or machine. Keep it running beside this one while its buffer is in use."
    )

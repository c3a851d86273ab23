"""The memory under a user's buffer, and what must end before it may be used again."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

from vppacc._backends.interface import Backend, Event, Stream
from vppacc._errors import DeviceError, UsageError
from vppacc._memory.cache import Lease
from vppacc._memory.holds import Holds
from vppacc._memory.ledger import Claim, IpcError, Offer, Ticket, unreachable

_MANY_STREAMS = 16


class Allocation:
    """What a buffer, its slices and the arrays over them all keep alive."""

    __slots__ = (
        "_offer",
        "_pid",
        "_queued",
        "address",
        "arrival",
        "backend",
        "exposed",
        "holds",
        "nbytes",
        "owner",
        "writable",
    )

    def __init__(self, holds: Holds, address: int, nbytes: int, owner: object) -> None:
        self.holds = holds
        self.backend = holds.backend
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        """A lease, an opened block, or whatever keeps foreign memory alive."""
        self.writable = True
        self.exposed = False
        """Whether another library has had the address."""
        self.arrival: Event | None = None
        """The end of the work that was writing a foreign array when it was borrowed."""
        self._queued: dict[Stream, Event] = {}  # the last copy on each stream
        self._offer: Offer | None = None
        self._pid = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not (self.exposed or self._offer) or self._pid != os.getpid():
            return
        holds = self.holds
        if self._offer:
            self._offer.withdraw()
            holds.until_done(self._offer, self.owner)
        if self.exposed and self.backend.queues_kernels and type(self.owner) is not Opened:
            holds.until_idle(self.owner, self.nbytes)

    def check_process(self) -> None:
        if self._pid != os.getpid():
            raise UsageError(
                "This buffer belongs to the process that forked this one. "
                "Call export_ipc there, and open the handle here."
            )

    def note_copy(self, stream: Stream, end: Event) -> None:
        if len(self._queued) >= _MANY_STREAMS:
            for other, event in list(self._queued.items()):
                if event.done and self._queued.get(other) is event:
                    self._queued.pop(other, None)
        self._queued[stream] = end

    def _events(self) -> list[Event]:
        queued = list(self._queued.values())
        return [self.arrival, *queued] if self.arrival else queued

    def wait(self) -> None:
        """Block until the copies queued so far have ended."""
        for event in self._events():
            event.synchronize()

    def precede(self, stream: Stream) -> None:
        """Order the stream's later work after the copies queued so far."""
        for event in self._events():
            stream.wait(event)

    def export(self) -> Ticket:
        if type(self.owner) is Opened:
            return self.owner.ticket
        if type(self.owner) is not Lease:
            raise UsageError(
                "Foreign memory cannot be exported. Copy it with Device.upload, and export that."
            )
        with _offering():
            if not self._offer:
                exported = self.backend.export(self.address)
                self._offer = Offer(self.address, self.nbytes, exported)
        return self._offer.ticket


class Opened:
    """A block that was exported, by another process or by this one."""

    _attachment: object = None

    def __init__(self, backend: Backend, ticket: Ticket) -> None:
        self._backend = backend
        self.ticket = ticket
        self._claim = Claim(ticket)
        _, self.address, self.nbytes, exported = self._claim.entry
        if ticket.pid == os.getpid():  # CUDA will not open a process's own handle
            return
        try:
            self._attachment = attachment = backend.attach(exported, self.nbytes or 1)
        except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
            raise unreachable(ticket) from error
        except DeviceError as error:
            backend.check()
            raise IpcError(
                f"{error}. Open the handle on the GPU that it came from, "
                f"while process {ticket.pid} is running."
            ) from error
        self.address = attachment.address

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The owner may reuse the block once the claim has gone, so that goes last."""
        if self._backend.queues_kernels and not is_finalizing():
            self._backend.quiesce()
        self._attachment = None


_locks: dict[int, threading.Lock] = {}


def _offering() -> threading.Lock:
    """This process's own lock: one that came through a fork may be held."""
    return _locks.setdefault(os.getpid(), threading.Lock())

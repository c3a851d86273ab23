"""Copies across the link, which hold their memory until the host has seen them end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from vppacc._backends.interface import Event, Stream
from vppacc._runtime.meters import Meter
from vppacc._trace.ranges import ranged


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int
    memory: object
    """Keeps both ends alive."""


class Arrival(Protocol):
    """Data on its way to the device."""

    def precede(self, stream: Stream) -> None:
        """Order the stream's later work after it."""


class Written:
    """Data that someone else's stream is writing."""

    def __init__(self, event: Event) -> None:
        self.event = event

    def precede(self, stream: Stream) -> None:
        stream.wait(self.event)


class Transfer:
    """Copies that are queued together on one stream."""

    __slots__ = ("_end", "_index", "_stream", "_unseen", "meter")

    @ranged(lambda _, stream, copies, meter, index, counted=True: (meter.stage, index))
    def __init__(
        self, stream: Stream, copies: Sequence[Copy], meter: Meter, index: int, counted: bool = True
    ) -> None:
        backend = stream._backend
        start = stream.record()
        nbytes = 0
        try:
            for copy in copies:
                backend.copy(copy.target, copy.source, copy.nbytes, stream)
                nbytes += copy.nbytes
            self._end = stream.record()
        except BaseException:
            stream.synchronize()  # the memory of the copies already queued is about to be let go
            raise
        self.meter = meter
        self._index = index
        self._stream = stream
        self._unseen = [(start, nbytes if counted else 0, copies)]

    def precede(self, stream: Stream) -> None:
        stream.wait(self._end)

    def wait(self) -> None:
        if not self._unseen:
            return
        self._end.synchronize()
        try:
            start, nbytes, _ = self._unseen.pop()
        except IndexError:  # another thread saw it first
            return
        self.meter.add(start.time(), self._end.time(), self._index, nbytes, self._stream)

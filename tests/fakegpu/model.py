"""Devices, streams, events, and the operations queued on them."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .status import CudaError

CAPACITY = 8 << 30
Ranges = Sequence[Sequence[int]]  # sorted, disjoint [start, end) addresses
Clock = dict["Stream", int]  # how many operations of each stream come earlier


@dataclass(eq=False)
class Device:
    index: int
    capacity: int = CAPACITY
    used: int = 0
    fault: CudaError | None = None
    blocking_streams: set[Stream] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.default_stream = Stream(0, self)

    def check(self) -> None:
        """A fault is sticky: it fails every later call."""
        if self.fault:
            raise CudaError(self.fault.status, f"device {self.index} is lost: {self.fault}")


@dataclass(eq=False, slots=True, repr=False)
class Stream:
    handle: int
    device: Device
    flags: int = 0
    priority: int = 0
    last: Op | None = None

    @property
    def blocking(self) -> bool:
        """Whether its work is ordered against the default stream's."""
        return not self.flags & 1


@dataclass(eq=False, slots=True)
class Event:
    device: Device
    flags: int
    op: Op | None = None


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """One piece of a stream's work. A kernel's `reads` and `writes` are known once it has run."""

    kind: str  # upload, download, device copy, host copy, memset, kernel, record, wait, ...
    stream: Stream
    work: Callable[[Op], None] | None = None
    reads: Ranges = ()
    writes: Ranges = ()
    name: str = ""  # a kernel's
    nbytes: int = 0  # a copy's or a memset's
    pageable: bool = False
    number: int = 0  # its place in its stream, from 1
    after: list[Op] = field(default_factory=list)
    clock: Clock = field(default_factory=dict)  # leaves out what the host had seen end
    queued_at: int = 0  # this and `seen_at` count the operations queued in the process
    seen_at: float = math.inf
    running: threading.Event | None = None  # a host function's; set when it returns
    finished_at: float | None = None

    def __repr__(self) -> str:
        what = f"{self.kind} {self.name}".rstrip()
        return f"{what} (#{self.number} on stream {self.stream.handle})"

    def precedes(self, other: Op) -> bool:
        """Whether stream order, an event, or a wait by any host thread puts this before `other`."""
        return self.seen_at < other.queued_at or self.number <= other.clock.get(self.stream, 0)

    def conflicts_with(self, other: Op) -> bool:
        """Whether both touch some byte, and either writes it."""
        return (
            overlap(self.writes, other.reads)
            or overlap(self.writes, other.writes)
            or overlap(self.reads, other.writes)
        )


def first_past(ranges: Ranges, address: int) -> int:
    """The index of the first range that ends after `address`."""
    return bisect.bisect_right(ranges, address, key=lambda span: span[1])


def overlap(a: Ranges, b: Ranges) -> bool:
    if not a or not b or a[0][0] >= b[-1][1] or b[0][0] >= a[-1][1]:
        return False
    few, many = (a, b) if len(a) < len(b) else (b, a)
    for start, end in few:
        index = first_past(many, start)
        if index < len(many) and many[index][0] < end:
            return True
    return False

"""One cache for each device and kind of memory, so that a steady run allocates nothing."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

from vppacc._backends.host import ALIGNMENT
from vppacc._backends.interface import Backend, Space
from vppacc._errors import OutOfMemory

_CLASS_BITS = 3  # four size classes per doubling: rounding adds under 25%
_SLACK_BUDGET = 256 << 20


def size_class(nbytes: int) -> int:
    """The size of the block that serves a request."""
    if nbytes <= ALIGNMENT:
        return ALIGNMENT
    step = 1 << (nbytes.bit_length() - _CLASS_BITS)
    return -(-nbytes // step) * step


@dataclass(frozen=True)
class MemoryStats:
    """The accounts of one kind of memory on one device. Bytes are those of whole blocks."""

    in_use_bytes: int
    cached_bytes: int
    peak_bytes: int
    system_allocations: int
    system_frees: int
    cache_hits: int


class Lease:
    """The right to a block. It goes back to its cache when the last reference is dropped.

    Arrays and unfinished copies each hold one, so a free block is never in use by a stream.
    """

    __slots__ = ("_returned", "address", "capacity", "fresh", "slack")

    def __init__(
        self, address: int, capacity: int, slack: int, fresh: bool, returned: deque[tuple[int, ...]]
    ) -> None:
        self.address = address
        self.capacity = capacity
        self.slack = slack
        self.fresh = fresh
        self._returned = returned

    def __del__(self) -> None:
        # This can run anywhere, even inside the cache, so it takes no lock.
        self._returned.append((self.address, self.capacity, self.slack))


class Cache:
    def __init__(self, backend: Backend, space: Space, idle_limit: int) -> None:
        self._backend = backend
        self._space = space
        self.idle_limit = idle_limit
        self._lock = threading.Lock()
        self._returned: deque[tuple[int, ...]] = deque()
        self._idle: dict[int, list[int]] = {}  # by size class, the longest unused first
        self._in_use = self._cached = self._peak = 0
        self._allocations = self._frees = self._hits = 0
        self._slack = 0
        self._slack_budget = _SLACK_BUDGET

    def take(self, nbytes: int, room: int = 0) -> Lease:
        """Lease `nbytes`, in a block of class `room` if that is larger and can be afforded.

        Sizes that vary then share one class. The budget bounds the waste, which one huge buffer
        or many kept results would otherwise multiply.
        """
        with self._lock:
            if self._returned:
                self._collect()
            slack = room - nbytes
            if slack >= 0 and self._slack + slack <= self._slack_budget:
                capacity = room or ALIGNMENT
            else:
                capacity, slack = size_class(nbytes), 0
            idle = self._idle.get(capacity)
            address = idle.pop() if idle else 0
            if address:
                self._hits += 1
                self._cached -= capacity
                self._lend(capacity, slack)
        fresh = not address
        if fresh:
            address = self._allocate(capacity)
            with self._lock:
                self._allocations += 1
                self._lend(capacity, slack)
        lease = Lease(address, capacity, slack, fresh, self._returned)
        if self._cached > self.idle_limit:
            self.trim(self.idle_limit)
        if self._backend.poison:
            self._backend.poison(address, nbytes)
        return lease

    def preallocate(self, sizes: list[int]) -> None:
        """Have idle blocks of all these sizes at once, as far as the idle limit allows."""
        held: list[Lease] = []
        total = 0
        for nbytes in sizes:
            if held and total + nbytes > self.idle_limit:
                break
            held.append(self.take(nbytes))
            total += held[-1].capacity
        self._slack_budget = max(self._slack_budget, total)

    def trim(self, keep: int = 0) -> None:
        """Give idle blocks back to the system, until at most `keep` bytes are cached."""
        surplus = []
        with self._lock:
            self._collect()
            for capacity, idle in self._idle.items():
                while idle and self._cached > keep:
                    surplus.append(idle.pop())
                    self._cached -= capacity
            self._frees += len(surplus)
        for address in surplus:
            self._backend.free(address, self._space)

    def stats(self) -> MemoryStats:
        self.trim(self.idle_limit)
        with self._lock:
            return MemoryStats(
                self._in_use, self._cached, self._peak, self._allocations, self._frees, self._hits
            )

    def _allocate(self, capacity: int) -> int:
        try:
            return self._backend.allocate(capacity, self._space)
        except OutOfMemory:
            self.trim()
        return self._backend.allocate(capacity, self._space)

    def _lend(self, capacity: int, slack: int) -> None:
        self._slack += slack
        self._in_use += capacity
        if self._in_use > self._peak:
            self._peak = self._in_use

    def _collect(self) -> None:
        while self._returned:
            address, capacity, slack = self._returned.popleft()
            idle = self._idle[capacity] = self._idle.pop(capacity, [])
            idle.append(address)
            self._slack -= slack
            self._in_use -= capacity
            self._cached += capacity

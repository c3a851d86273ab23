"""One iteration: its state, and the buffers that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from vppacc._backends.host import HostArray
from vppacc._backends.interface import DeviceArray, Event
from vppacc._errors import UsageError
from vppacc._files.file import File
from vppacc._memory.arguments import ShapeLike, whole_shape
from vppacc._runtime.budget import Budget, Claim
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.lane import ForeignWrite, Lane, Transfer
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.states import SENDING
from vppacc._runtime.storage import ARRAY, CHAIN, MIRROR, PLACED, POOL, Storage


class Iteration(Claim):
    """One call of the send body and all that follows from it, or one submitted call."""

    # The fields that most iterations never set have their defaults here, which costs nothing.
    handle: Any = None
    callback: Callable[[], object] | None = None
    download: Transfer | None = None
    """The automatic copy of its outputs."""

    def __init__(self, budget: Budget, lane: Lane, index: int) -> None:
        self.budget = budget
        self.lane = lane
        self.index = index
        self.state = SENDING
        self.tasks = 1
        """What must end before it leaves this state: a body, reads, jobs and writes."""
        self.doomed = False
        self.charged = 0
        self.has_jobs = False
        self.needs_download = not lane.unified
        """Whether the copy of its outputs has yet to be queued."""
        self.needs_host_work = False
        """Whether it has files, mirrored arrays or a sync callback."""
        self.received = False
        """Whether the receive body has returned, so that what it appended stays."""
        self.storages: list[Storage] = []
        self.buffers: dict[BufferPool, Buffer] = {}
        self.transfers: list[Transfer] = []
        self.appends: list[tuple[File, int]] = []
        """The files that it has appended to, each with its size before."""

    def check_new(self, pool: BufferPool) -> None:
        if type(pool) is not BufferPool:
            raise TypeError(f"{pool!r} is not a pool. Make one with create_bufpool.")
        if pool in self.buffers:
            raise UsageError(
                f"This iteration already has its buffer of {pool!r}. Use one pool for each buffer."
            )

    def add(self, storage: Storage) -> Buffer:
        self.storages.append(storage)
        buffer = self.buffers[storage.pool] = Buffer(storage)
        return buffer

    def buffer_of(self, pool: BufferPool) -> Buffer:
        if pool not in self.buffers:
            raise UsageError(
                f"This iteration has no buffer of {pool!r}. Make one in the send body, "
                "and do not transfer it before this call."
            )
        return self.buffers[pool]

    def largest_input(self) -> int:
        inputs = (s for s in self.storages if s.pool._uploads or s.origin is CHAIN)
        return max((storage.nbytes for storage in inputs), default=0)

    def allocate(self, pool: BufferPool, shape: ShapeLike) -> Buffer:
        self.check_new(pool)
        if pool._uploads and not pool._has_host_side:
            raise UsageError(f"Only a file can fill a buffer of {pool!r}. Use file_buf.")
        shape = whole_shape(shape)
        storage = Storage(self, pool, POOL, shape, math.prod(shape) * pool._dtype.itemsize)
        storage.fix_size(pool._has_host_side)
        return self.add(storage)

    def borrow_from_host(self, pool: BufferPool, array: HostArray, address: int | None) -> Buffer:
        """`address` is the array's if every device can use it where it is, else `None`."""
        if not pool._has_host_side:
            raise UsageError(f"Buffers of {pool!r} have no host side. Use an input or output pool.")
        if pool._downloads and not array.flags.writeable:
            raise ValueError("The array is read-only, so no output can land in it. Pass a copy.")
        storage = self._storage_like(pool, array)
        storage.borrow_from_host(array, address)
        self.needs_host_work |= storage.origin is MIRROR
        return self.add(storage)

    def borrow_from_device(
        self, pool: BufferPool, lane: Lane, array: DeviceArray, written: Event
    ) -> Buffer:
        if not array.flags.c_contiguous:
            raise ValueError("The device array is strided. Pass a contiguous one.")
        storage = self._storage_like(pool, array)
        self._move_to(lane)
        storage.borrow_from_device(array, ForeignWrite(written))
        return self.add(storage)

    def _storage_like(self, pool: BufferPool, array: Any) -> Storage:
        if array.dtype != pool._dtype:
            raise TypeError(
                f"The array holds {array.dtype}, but the pool {pool._dtype}. "
                "Give create_bufpool the array's dtype, or convert the array."
            )
        return Storage(self, pool, ARRAY, array.shape, array.nbytes)

    def take_over(self, source: Iteration, pool: BufferPool, lane: Lane) -> Buffer:
        """Take a buffer from another accelerator's iteration. `lane` is ours on its device."""
        buffer = source.buffer_of(pool)
        storage = buffer._storage
        if storage.phase is not PLACED:
            raise UsageError("That buffer never reached the device. Pass it to compute first.")
        self._move_to(lane)
        storage.pass_on(self)
        source.storages.remove(storage)
        del source.buffers[pool]
        self.storages.append(storage)
        self.buffers.setdefault(pool, buffer)
        return buffer

    def _move_to(self, lane: Lane) -> None:
        """Follow a buffer that already lives on another device."""
        if lane is self.lane:
            return
        if any(storage.device is not None for storage in self.storages):
            raise UsageError(
                f"This iteration already has data on {self.lane.device}, and that buffer is on "
                f"{lane.device}. Take it before the first compute, and all from one device."
            )
        nbytes = self.charged
        self.budget.refund(self, nbytes)
        self.lane, self.needs_download = lane, not lane.unified
        self.budget.wait_for_room(self, nbytes)
        self.budget.charge(self, nbytes)

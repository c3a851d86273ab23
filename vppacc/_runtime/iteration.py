"""One iteration: its state, and the buffers that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from vppacc._backends.host import HostArray
from vppacc._backends.interface import DeviceArray, Event, Shape
from vppacc._errors import UsageError
from vppacc._files.file import File
from vppacc._memory.arguments import ShapeLike, whole_shape
from vppacc._runtime.budget import Budget, Claim
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.lane import ForeignWrite, Lane, Transfer
from vppacc._runtime.loadable import Packed
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.storage import ARRAY, CHAIN, LOADED, MIRROR, POOL, Origin, Storage


class Iteration(Claim):
    """One call of the send body and all that follows from it, or one submitted call.

    Once it has ended, the object serves a later iteration. Most runs ask for the same shapes again
    and again, so it also keeps the buffers that the user has let go of, with their views.
    """

    def __init__(self, budget: Budget, lane: Lane) -> None:
        super().__init__(budget, lane)
        self.index = 0
        self.tasks = 0
        """What must end before it leaves its state: a body, reads, jobs and writes."""
        self.has_jobs = False
        self.needs_download = False
        """Whether the copy of its outputs has yet to be queued."""
        self.needs_host_work = False
        """Whether it has files, mirrored arrays or a sync callback."""
        self.handle: Any = None
        self.callback: Callable[[], object] | None = None
        self.buffers: dict[object, Buffer] = {}
        """By pool. One that a chain hands over may find its pool taken, and is then its own key."""
        self.spares: dict[object, Buffer] = {}
        """The buffers of the last iteration that are free to use again."""
        self.transfers: list[Transfer] = []
        self.download: Transfer | None = None
        """The automatic copy of its outputs."""
        self.appends: list[tuple[File, int]] = []
        """The files that it has appended to, each with its size before."""

    @property
    def storages(self) -> list[Storage]:
        return [buffer._storage for buffer in self.buffers.values()]

    def release_buffers(self, keep_spares: bool) -> None:
        """Give the memory back or keep it spare, even if a traceback still holds a `Buffer`."""
        buffers, self.buffers, self.spares = self.buffers, {}, {}
        for pool in buffers:
            # A buffer that the user has kept must stay dead. Ours has one reference in the dict,
            # and the argument is the other.
            if (
                keep_spares
                and getrefcount(buffers[pool]) == 2
                and buffers[pool]._storage.become_spare()
            ):
                self.spares[pool] = buffers[pool]
            else:
                buffers[pool]._storage.release()

    def _revive(self, pool: BufferPool, origin: Origin, shape: Shape) -> Buffer | None:
        """The pool's spare, if that is of this kind. Otherwise its memory is let go."""
        if (buffer := self.spares.pop(pool, None)) is None:
            return None
        if buffer._storage.origin is origin and buffer._storage.revive(self, shape):
            self.buffers[pool] = buffer
            return buffer
        buffer._storage.release()  # a reader or a writer may hold the object a moment longer
        return None

    def check_new(self, pool: BufferPool) -> None:
        if type(pool) is not BufferPool:
            raise TypeError(f"{pool!r} is not a pool. Make one with create_bufpool.")
        if pool in self.buffers:
            raise UsageError(
                f"This iteration already has its buffer of {pool!r}. Use one pool for each buffer."
            )

    def add(self, storage: Storage) -> Buffer:
        self.spares.pop(storage.pool, None)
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
        shape = (shape,) if type(shape) is int and shape >= 0 else whole_shape(shape)
        if self.spares and (buffer := self._revive(pool, POOL, shape)) is not None:
            return buffer
        self.check_new(pool)
        if pool._uploads and not pool._has_host_side:
            raise UsageError(f"Only a file can fill a buffer of {pool!r}. Use file_buf.")
        storage = Storage(self, pool, POOL, shape, math.prod(shape) * pool._dtype.itemsize)
        storage.fix_size(pool._has_host_side)
        return self.add(storage)

    def borrow_from_host(self, pool: BufferPool, array: HostArray, address: int | None) -> Buffer:
        """`address` is the array's if every device can use it where it is, else `None`."""
        if not pool._has_host_side:
            raise UsageError(f"Buffers of {pool!r} have no host side. Use an input or output pool.")
        if pool._downloads and not array.flags.writeable:
            raise ValueError("The array is read-only, so no output can land in it. Pass a copy.")
        _check_dtype(pool, array)
        origin = MIRROR if address is None else ARRAY
        if (buffer := self._revive(pool, origin, array.shape)) is None:
            storage = Storage(self, pool, origin, array.shape, array.nbytes)
            storage.borrow_from_host(array, address)
            buffer = self.add(storage)
        else:
            buffer._storage.borrow_from_host(array, address)
        self.needs_host_work |= origin is MIRROR
        return buffer

    def borrow_from_device(
        self, pool: BufferPool, lane: Lane, array: DeviceArray, written: Event
    ) -> Buffer:
        if not array.flags.c_contiguous:
            raise ValueError("The device array is strided. Pass a contiguous one.")
        _check_dtype(pool, array)
        self._move_to(lane)
        storage = Storage(self, pool, ARRAY, array.shape, array.nbytes)
        storage.borrow_from_device(array, ForeignWrite(written))
        return self.add(storage)

    def make_room_to_load(self, pool: BufferPool, packed: Packed) -> Storage:
        """A buffer for an argument that loads itself, with both of its sides."""
        self.budget.wait_for_room(self, packed.nbytes + packed.unpacked_nbytes)
        storage = Storage(self, pool, LOADED, (packed.nbytes,), packed.nbytes)
        storage.loadable = packed.loadable
        self.add(storage)
        storage.allocate_device_side(self)
        self.charge(packed.unpacked_nbytes)
        return storage

    def take_over(self, source: Iteration, pool: BufferPool, lane: Lane) -> Buffer:
        """Take a buffer from another accelerator's iteration. `lane` is ours on its device."""
        buffer = source.buffer_of(pool)
        storage = buffer._storage
        storage.require_placed()
        self._move_to(lane)
        storage.pass_on(self)
        del source.buffers[pool]
        self.spares.pop(pool, None)
        self.buffers[storage if pool in self.buffers else pool] = buffer
        return buffer

    def _move_to(self, lane: Lane) -> None:
        """Follow a buffer that already lives on another device."""
        if lane is not self.lane:
            for storage in self.storages:
                storage.leave_device()
            self.spares = {}
            self.needs_download = not lane.unified
            self.move_to(lane)


def _check_dtype(pool: BufferPool, array: Any) -> None:
    if array.dtype != pool._dtype:
        raise TypeError(
            f"The array holds {array.dtype}, but the pool {pool._dtype}. "
            "Give create_bufpool the array's dtype, or convert the array."
        )

"""An iteration's buffers: new ones, borrowed arrays, and those that a chain hands over."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vppacc._backends.host import HostArray
from vppacc._errors import UsageError
from vppacc._memory.arguments import ShapeLike, whole_shape
from vppacc._runtime.arrays import plain_array
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.storage import Storage
from vppacc._runtime.transfer import Written


def check_new(iteration: Iteration, pool: BufferPool) -> None:
    if type(pool) is not BufferPool:
        raise TypeError(f"{pool!r} is not a pool. Make one with create_bufpool.")
    if pool in iteration.buffers:
        raise UsageError(
            f"This iteration already has its buffer of {pool!r}. Use one pool for each buffer."
        )


def alloc_buf(iteration: Iteration, pool: BufferPool, shape: ShapeLike) -> Buffer:
    check_new(iteration, pool)
    if pool._uploads and not pool._has_host_side:
        raise UsageError(f"Only a file can fill a buffer of {pool!r}. Use file_buf.")
    shape = whole_shape(shape)
    storage = Storage(iteration, pool, shape, math.prod(shape) * pool._dtype.itemsize)
    storage.fix(staged=pool._has_host_side)
    return iteration.add(storage)


def user_buf(iteration: Iteration, pool: BufferPool, array: Any) -> Buffer:
    check_new(iteration, pool)
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"user_buf cannot borrow a {type(array).__name__}. "
                "Pass a NumPy array, or a device array that supports DLPack."
            )
        if not iteration.run.core.is_on_host(array):
            return _borrow_from_device(iteration, pool, array)
        array = np.from_dlpack(array)
    return _borrow_from_host(iteration, pool, plain_array(array))


def _storage_like(iteration: Iteration, pool: BufferPool, array: Any) -> Storage:
    if array.dtype != pool._dtype:
        raise TypeError(
            f"The array holds {array.dtype}, but the pool {pool._dtype}. "
            "Give create_bufpool the array's dtype, or convert the array."
        )
    return Storage(iteration, pool, array.shape, array.nbytes)


def _borrow_from_host(iteration: Iteration, pool: BufferPool, array: HostArray) -> Buffer:
    if not pool._has_host_side:
        raise UsageError(f"Buffers of {pool!r} have no host side. Use an input or output pool.")
    if pool._downloads and not array.flags.writeable:
        raise ValueError("The array is read-only, so no output can land in it. Pass a copy.")
    storage = _storage_like(iteration, pool, array)
    storage.borrowed = array
    address = array.ctypes.data
    if array.flags.c_contiguous and array.flags.aligned and _usable(iteration, address):
        storage.staging = array.view()
        storage.staging_address = address
    else:
        storage.mirrored = True
    storage.fix(staged=storage.mirrored)
    return iteration.add(storage)


def _usable(iteration: Iteration, address: int) -> bool:
    """By every device: a transferred buffer may yet move the iteration to another."""
    return all(lane.backend.is_pinned(address) for lane in iteration.run.core.lanes)


def _borrow_from_device(iteration: Iteration, pool: BufferPool, array: Any) -> Buffer:
    lane, ours, written = iteration.run.core.borrow(array)
    if not ours.flags.c_contiguous:
        raise ValueError("The device array is strided. Pass a contiguous one.")
    storage = _storage_like(iteration, pool, ours)
    iteration.move_to(lane)
    storage.fix()
    storage.device = ours
    storage.device_address = lane.backend.address(ours)
    storage.arrival = Written(written)
    return iteration.add(storage)


def adopt(iteration: Iteration, source: Iteration, buffer: Buffer) -> Buffer:
    """Hand a buffer that is being received to another accelerator's send body."""
    storage = buffer._storage
    if not storage.used:
        raise UsageError("That buffer never reached the device. Pass it to compute first.")
    iteration.move_to(iteration.run.core.lane_on(source.lane.device))
    iteration.wait_for_room(storage.nbytes)
    if storage.staging is not None and (storage.handed_out or storage.borrowed is not None):
        storage.part_from_kept_array(iteration)
    iteration.charge(storage.nbytes)
    source.discharge(storage.nbytes)
    source.storages.remove(storage)
    del source.buffers[storage.pool]
    storage.iteration = iteration
    storage.transferred = True
    storage.arrival = storage.fetched = None
    storage.ties = ()
    iteration.storages.append(storage)
    iteration.buffers.setdefault(storage.pool, buffer)
    return buffer

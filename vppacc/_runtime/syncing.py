"""The calls of the sync callback: checking a range, and sending it on its way out."""

from __future__ import annotations

from typing import SupportsIndex

from vppacc._errors import UsageError
from vppacc._files.inspecting import FileLike
from vppacc._memory.arguments import whole_number
from vppacc._runtime import outbound
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.futures import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.routing import routing_for
from vppacc._runtime.tying import file_position


def _byte_range(
    iteration: Iteration, buffer: Buffer, count: SupportsIndex | None, buf_offset: SupportsIndex
) -> tuple[int, int]:
    if type(buffer) is not Buffer:
        raise TypeError(f"A sync takes a Buffer, not a {type(buffer).__name__}.")
    if buffer._storage.iteration is not iteration:
        raise UsageError(
            "That Buffer is not of this iteration. Define the callback inside the send body, "
            "so that each call has its own variables."
        )
    if not buffer._storage.used:
        raise UsageError("That Buffer never reached the device. Pass it to compute.")
    itemsize = buffer.dtype.itemsize
    size = buffer.nbytes // itemsize
    first = whole_number(buf_offset, "buf_offset")
    items = max(size - first, 0) if count is None else whole_number(count, "count")
    if first + items > size:
        raise ValueError(
            f"Items {first:,} to {first + items:,} are outside a buffer of {size:,}. "
            "If the count came from the device, wait for its sync first."
        )
    return buffer._first_byte() + first * itemsize, items * itemsize


def sync_output(
    iteration: Iteration, buffer: Buffer, count: SupportsIndex | None, buf_offset: SupportsIndex
) -> Future[None]:
    first, nbytes = _byte_range(iteration, buffer, count, buf_offset)
    storage = buffer._storage
    if not storage.pool._has_host_side:
        raise UsageError(f"Buffers of {storage.pool!r} have no host side. Use sync_output_to_file.")
    if storage.staging is None:  # the caller's own device array, where the output already is
        nbytes = 0
    with iteration.failing_as("download"):
        return outbound.sync_to_host(iteration, storage, first, nbytes)


def sync_output_to_file(
    iteration: Iteration,
    buffer: Buffer,
    file: FileLike,
    count: SupportsIndex | None,
    file_offset: SupportsIndex,
    buf_offset: SupportsIndex,
    append: bool,
    header_bytes: SupportsIndex,
) -> Future[None]:
    first, nbytes = _byte_range(iteration, buffer, count, buf_offset)
    offset = file_position(file_offset, header_bytes, buffer.dtype.itemsize)
    if append and offset:
        raise ValueError("An append lands at the file's end. Leave out the offset and the header.")
    routing = routing_for(buffer._storage.pool, iteration.lane, nbytes)
    opened = iteration.run.files.output(file, append, routing)
    with iteration.failing_as("download"):
        position = None if append else offset
        return outbound.sync_to_file(iteration, buffer._storage, first, nbytes, opened, position)

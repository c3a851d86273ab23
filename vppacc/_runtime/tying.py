"""`file_buf`: tying ranges of files to ranges of an iteration's buffer."""

from __future__ import annotations

import bisect
import errno
from functools import partial
from time import perf_counter
from typing import SupportsIndex

from vppacc._errors import UsageError
from vppacc._files.inspecting import FileLike
from vppacc._memory.arguments import whole_number
from vppacc._runtime import inbound
from vppacc._runtime.allocating import check_new
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.pools import BufferPool, Direction
from vppacc._runtime.routing import routing_for
from vppacc._runtime.storage import Storage, Tie

_LARGEST_OFFSET = 1 << 62


def file_buf(
    iteration: Iteration,
    pool: BufferPool,
    file: FileLike | None,
    count: SupportsIndex | None,
    file_offset: SupportsIndex,
    buf_offset: SupportsIndex | None,
    header_bytes: SupportsIndex,
) -> Buffer:
    buffer = iteration.buffers.get(pool)
    if buffer is None or not buffer._storage.from_files:
        check_new(iteration, pool)
        if pool._direction not in (Direction.input, Direction.output):
            raise UsageError(
                f"file_buf cannot tell whether to read or write for {pool!r}. "
                "Use an input or an output pool."
            )
        storage = Storage(iteration, pool, (0,), 0)
        storage.from_files = True
    elif (storage := buffer._storage).fixed:
        raise UsageError("This buffer is in use, so its size is fixed. Tie its files before that.")
    elif storage.follows_inputs:  # or it could later shrink to less than is tied
        storage.refresh_size()
        storage.follows_inputs = False

    itemsize = pool._dtype.itemsize
    nbytes = None if count is None else whole_number(count, "count") * itemsize
    first = None if buf_offset is None else whole_number(buf_offset, "buf_offset") * itemsize
    offset = file_position(file_offset, header_bytes, itemsize)
    if pool._downloads and (file is None or (type(file) is int and file == 0)):
        _make_room(storage, first, None if file == 0 and not nbytes else nbytes)
    elif file is None:
        raise TypeError("An input needs a file. Pass one, or use alloc_buf.")
    else:
        first = storage.cursor if first is None else first
        if pool._uploads:
            _tie(storage, _open_input(iteration, pool, file, first, nbytes, offset))
        elif nbytes is None:
            raise TypeError("An output file has no end to read to. Give file_buf a count.")
        else:
            _position_among_ties(storage, first, nbytes)  # a refused call must create no file
            routing = routing_for(pool, iteration.lane, nbytes)
            opened = iteration.run.files.output(file, False, routing)
            _tie(storage, Tie(first, nbytes, opened, offset))
    return iteration.add(storage) if buffer is None else buffer


def file_position(file_offset: SupportsIndex, header_bytes: SupportsIndex, itemsize: int) -> int:
    header = whole_number(header_bytes, "header_bytes")
    position = header + whole_number(file_offset, "file_offset") * itemsize
    if position > _LARGEST_OFFSET:
        raise ValueError(f"No file reaches byte {position:,}. Check file_offset and header_bytes.")
    return position


def _make_room(storage: Storage, first: int | None, nbytes: int | None) -> None:
    """`nbytes` is `None` for the dummy output."""
    if nbytes is None:
        nbytes = storage.pool._capacity * storage.pool._dtype.itemsize
        storage.follows_inputs = not (nbytes or storage.nbytes)
        first = 0
    end = (storage.nbytes if first is None else first) + nbytes
    storage.resize(max(storage.nbytes, end))


def _open_input(
    iteration: Iteration,
    pool: BufferPool,
    file: FileLike,
    first: int,
    nbytes: int | None,
    offset: int,
) -> Tie:
    run = iteration.run
    begin = perf_counter()
    measure = partial(_range_size, pool, nbytes, offset)
    small = 0 if pool._least_route else inbound.WORTH_A_THREAD
    source, nbytes = run.files.input(file, offset, measure, small)
    if isinstance(source, bytes):
        run.count_as_read(begin, iteration, nbytes)
        if nbytes:
            run.recorder.add_route("plain", nbytes)
    elif pool._least_route:
        source.route(routing_for(pool, iteration.lane, nbytes))
    return Tie(first, nbytes, source, offset)


def _range_size(pool: BufferPool, nbytes: int | None, offset: int, file_size: int) -> int:
    if (end := offset + (nbytes or 0)) > file_size:
        raise OSError(errno.ENODATA, f"The file has {file_size:,} bytes, but {end:,} are needed")
    if nbytes is None:
        nbytes = file_size - offset
        if nbytes % pool._dtype.itemsize:
            cause = f"{nbytes:,} bytes are not a whole number of {pool._dtype} items"
            raise OSError(errno.EINVAL, cause)
    return nbytes


def _position_among_ties(storage: Storage, first: int, nbytes: int) -> int:
    ties = storage.ties
    if first >= storage.nbytes or not nbytes:
        return len(ties) if nbytes else 0
    position = bisect.bisect(ties, first, key=lambda tie: tie.start if tie.nbytes else -1)
    for other in ties[max(position - 1, 0) : position + 1]:
        if other.nbytes and other.start < first + nbytes and first < other.start + other.nbytes:
            itemsize = storage.pool._dtype.itemsize
            raise ValueError(
                f"Items from {max(first, other.start) // itemsize} on are already tied to a "
                "file. Choose a buf_offset where the ranges do not overlap."
            )
    return position


def _tie(storage: Storage, tie: Tie) -> None:
    """Ties stay sorted: the empty ones, then the others by their place in the buffer."""
    position = _position_among_ties(storage, tie.start, tie.nbytes)
    ties = storage.ties = storage.ties or []
    assert isinstance(ties, list)
    ties.insert(position, tie)
    storage.cursor = tie.start + tie.nbytes
    if storage.cursor > storage.nbytes:
        storage.resize(storage.cursor)


def settle_unused(iteration: Iteration) -> None:
    """The send body has returned: see to the files of buffers that no job was given."""
    for storage in iteration.storages:
        if storage.ties and not storage.used:
            if storage.pool._downloads and iteration.callback is None:
                raise UsageError(
                    f"The buffer of {storage.pool!r} is tied to a file, but no job writes it. "
                    "Pass it to compute."
                )
            if storage.pool._uploads and storage.pool._has_host_side:
                inbound.read_for_host(iteration, storage)

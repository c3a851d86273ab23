"""The way in: from files, arrays and `Loadable`s to the host side, and on to the device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import TypeAlias

import numpy as np

from vppacc._backends.host import HostArray
from vppacc._backends.interface import Stream
from vppacc._errors import UsageError
from vppacc._files.file import File
from vppacc._files.moving import PIECE, Span
from vppacc._files.routes import BLOCK, Route
from vppacc._runtime.file_ranges import WORTH_A_THREAD, count_routes, routing_for
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Arrival, Copy, Transfer
from vppacc._runtime.loadable import Loadable
from vppacc._runtime.meters import Recorder
from vppacc._runtime.pipeline import Pipeline
from vppacc._runtime.storage import FILES, LOADED, MIRROR, PLACED, Storage
from vppacc._runtime.threads import split_copy
from vppacc._trace.ranges import ranged

_Landed: TypeAlias = list[tuple[int, int]]
"""The starts and sizes of the ranges of a buffer that went straight to the device."""
_Step: TypeAlias = tuple[Callable[[], _Landed | None], int]
"""A read or a copy, and its bytes."""

_FILLED_BY_READERS = (FILES, MIRROR, LOADED)


def send_to_device(
    pipeline: Pipeline, iteration: Iteration, storages: list[Storage]
) -> Sequence[Arrival]:
    """Give a job's buffers their device sides, and upload the inputs that are not there yet."""
    for storage in storages:
        if storage.device is None:
            storage.allocate_device_side(iteration)
    # Only now that no refusal can come do the buffers change.
    arrivals: list[Arrival] = []
    filled, copies = [], []
    try:
        for storage in storages:
            if storage.phase is not PLACED:
                storage.place()
                if storage.pool._uploads and storage.arrival is None:
                    if storage.origin in _FILLED_BY_READERS:
                        storage.arrival = _start_load(pipeline, iteration, storage)
                    if storage.arrival is None and storage.nbytes and not iteration.lane.unified:
                        filled.append(storage)
                        copies.append(storage.upload())
            if storage.arrival is not None and storage.arrival not in arrivals:
                arrivals.append(storage.arrival)
        if copies:
            arrivals.append(transfer := _upload(pipeline, iteration, copies))
            for storage in filled:
                storage.arrival = transfer
    except BaseException as error:
        pipeline.fail(iteration, error, "upload")  # even if the body catches it: data is missing
        raise
    return arrivals


def settle_unused(pipeline: Pipeline, iteration: Iteration) -> None:
    """The send body has returned: see to the files of buffers that no job was given."""
    for storage in iteration.storages:
        if storage.ties and storage.phase is not PLACED:
            if storage.pool._downloads and iteration.callback is None:
                raise UsageError(
                    f"The buffer of {storage.pool!r} is tied to a file, but no job writes it. "
                    "Pass it to compute."
                )
            is_for_the_host = storage.pool._uploads and storage.pool._has_host_side
            if is_for_the_host and (steps := _fill(pipeline.recorder, storage)):
                _Load(pipeline, iteration, storage, steps, upload=False)


def _start_load(pipeline: Pipeline, iteration: Iteration, storage: Storage) -> Arrival | None:
    """`None` if the host side was small enough to fill at once."""
    steps = _fill(pipeline.recorder, storage)
    return _Load(pipeline, iteration, storage, steps, not iteration.lane.unified) if steps else None


def _upload(pipeline: Pipeline, iteration: Iteration, copies: list[Copy]) -> Transfer:
    transfer = Transfer(iteration.lane.upload, copies, pipeline.recorder.upload, iteration.index)
    iteration.transfers.append(transfer)
    return transfer


def _fill(recorder: Recorder, storage: Storage) -> list[_Step]:
    """Do the small parts of filling the host side, and return the large ones."""
    storage.stage()
    target = storage.staged_bytes(0, storage.nbytes)
    if storage.loadable is not None:
        return [(partial(_load, storage.loadable, target), storage.nbytes)]
    if (source := storage.borrowed) is None:
        return list(_file_steps(recorder, storage, target))
    target = target.view(source.dtype).reshape(source.shape)
    if storage.nbytes < WORTH_A_THREAD:
        np.copyto(target, source)
        return []
    pieces = split_copy(target, source, -(-storage.nbytes // PIECE))
    return [(partial(np.copyto, *piece), piece[0].nbytes) for piece in pieces]


def _load(loadable: Loadable, memory: HostArray) -> None:
    loadable.load(memory)  # whatever that returns must not be taken for ranges


def _file_steps(recorder: Recorder, storage: Storage, target: HostArray) -> Iterator[_Step]:
    memory = target.data
    filled = 0
    for first, nbytes, file, offset in storage.ties:
        if not nbytes:
            continue
        if first > filled:
            target[filled:first] = 0
        filled = first + nbytes
        if isinstance(file, bytes):
            memory[first:filled] = file
            continue
        lane = storage.owner().lane
        routing = routing_for(storage.pool, lane, nbytes)
        # Pieces meet where the file's blocks do, so that only the range's own ends are edges.
        for boundary in range(first - offset % BLOCK, filled, PIECE):
            start, stop = max(boundary, first), min(boundary + PIECE, filled)
            span = Span(memory[start:stop], routing, lane.backend, storage.device_address + start)
            yield partial(_read, recorder, start, span, file, offset + start - first), stop - start
    if filled < len(target):
        target[filled:] = 0


def _read(recorder: Recorder, start: int, span: Span, file: File, offset: int) -> _Landed:
    parts = file.read(span, offset)
    count_routes(recorder, parts)
    return [(start + part.start, part.nbytes) for part in parts if part.route is Route.gds]


def _remainder(whole: Copy, landed: _Landed) -> Iterator[Copy]:
    """The parts of an upload that are not on the device already."""
    target, source, total, memory = whole
    done = 0
    for start, nbytes in [*sorted(landed), (total, 0)]:
        if start > done:
            yield target + done, source + done, start - done, memory
        done = start + nbytes


def _batches(steps: list[_Step]) -> list[list[_Step]]:
    """Many small steps go to one reader together."""
    batches: list[list[_Step]] = []
    room = 0
    for step in steps:
        if step[1] > room or not batches:
            batches.append([])
            room = PIECE
        batches[-1].append(step)
        room -= step[1]
    return batches


class _Load:
    """A task that fills a host side on the readers' threads. The last of them queues the upload."""

    def __init__(
        self,
        pipeline: Pipeline,
        iteration: Iteration,
        storage: Storage,
        steps: list[_Step],
        upload: bool,
    ) -> None:
        self._pipeline = pipeline
        self._iteration = iteration
        self._storage = storage
        self._uploads = upload
        self._landed: _Landed = []
        self._transfer: Transfer | None = None
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._unfinished = 1
        pipeline.add_task(iteration)
        try:
            for batch in _batches(steps):
                with self._lock:
                    pipeline.readers.put(partial(self._read, batch))
                    self._unfinished += 1
        except BaseException as error:
            pipeline.fail(iteration, error, "read")
            raise
        finally:
            self._finish_one()

    def precede(self, stream: Stream) -> None:
        # The unit waits here, rather than the job in a queue, so that jobs keep their order.
        self._done.wait()
        if self._transfer:
            self._transfer.precede(stream)

    def note_ended(self) -> None:
        if self._transfer:
            self._transfer.note_ended()

    @ranged(lambda load, *_: ("read", load._iteration.index))
    def _read(self, batch: list[_Step]) -> None:
        iteration = self._iteration
        try:
            if not iteration.doomed:
                begin = perf_counter()
                nbytes = self._perform(batch)
                counted = 0 if self._storage.origin is MIRROR else nbytes
                self._pipeline.recorder.read.add(begin, perf_counter(), iteration.index, counted)
        except BaseException as error:
            self._pipeline.fail(iteration, error, "read")
        batch.clear()
        self._finish_one()

    def _perform(self, batch: list[_Step]) -> int:
        for move, _ in batch:
            if landed := move():
                self._landed.extend(landed)
                self._storage.note_read_to_device()
        return sum(nbytes for _, nbytes in batch)

    def _finish_one(self) -> None:
        pipeline, iteration = self._pipeline, self._iteration
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        try:
            if self._uploads and not iteration.doomed:
                self._queue_upload()
        except BaseException as error:
            pipeline.fail(iteration, error, "upload")
        self._done.set()
        pipeline.end_task(iteration)

    def _queue_upload(self) -> None:
        if copies := list(_remainder(self._storage.upload(), self._landed)):
            self._transfer = _upload(self._pipeline, self._iteration, copies)

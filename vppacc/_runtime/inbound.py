"""The way in: from files and borrowed arrays to the host side, and on to the device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from vppacc._backends.host import HostArray
from vppacc._backends.interface import Stream
from vppacc._files.file import File
from vppacc._files.moving import PIECE, Span
from vppacc._files.routes import BLOCK, Route
from vppacc._runtime.routing import count_routes, routing_for
from vppacc._runtime.storage import BYTE, Storage
from vppacc._runtime.transfer import Copy, Transfer
from vppacc._trace.ranges import ranged

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration

WORTH_A_THREAD = 64 << 10
"""Anything smaller is quicker to move on the spot than to hand to a reader."""

Landed = list[tuple[int, int]]  # ranges of a buffer that went straight to the device
Step = tuple[Callable[[], Landed | None], int]  # a read or a copy, and its bytes


def start(iteration: Iteration, storages: list[Storage]) -> None:
    """Send inputs on their way, at their first use."""
    ready = []
    for storage in storages:
        if (storage.from_files or storage.mirrored) and (steps := _fill(storage)):
            storage.arrival = Load(iteration, storage, steps, upload=True)
        elif storage.nbytes and not iteration.lane.unified:
            ready.append(storage)
    if ready:
        transfer = _upload(iteration, [storage.upload() for storage in ready])
        for storage in ready:
            storage.arrival = transfer


def read_for_host(iteration: Iteration, storage: Storage) -> None:
    """Read the files of an input that no job uses, for the receive body."""
    storage.stage()
    if steps := _fill(storage):
        Load(iteration, storage, steps, upload=False)


def _upload(iteration: Iteration, copies: list[Copy]) -> Transfer:
    meter = iteration.run.recorder.upload
    transfer = Transfer(iteration.lane.upload, copies, meter, iteration.index)
    iteration.transfers.append(transfer)
    return transfer


def _fill(storage: Storage) -> list[Step]:
    """Do the small parts of filling the host side, and return the large ones."""
    target = storage.staged_bytes(0, storage.nbytes)
    if storage.borrowed is None:
        return list(_file_steps(storage, target))
    steps = list(_array_steps(storage.borrowed, target))
    if storage.nbytes >= WORTH_A_THREAD:
        return steps
    for copy, _ in steps:
        copy()
    return []


def _file_steps(storage: Storage, target: HostArray) -> Iterator[Step]:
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
            yield partial(_read, storage, start, span, file, offset + start - first), stop - start
    if filled < len(target):
        target[filled:] = 0


def _read(storage: Storage, start: int, span: Span, file: File, offset: int) -> Landed:
    parts = file.read(span, offset)
    count_routes(storage.owner().run.recorder, parts)
    return [(start + part.start, part.nbytes) for part in parts if part.route is Route.gds]


def _remainder(whole: Copy, landed: Landed) -> Iterator[Copy]:
    """The parts of an upload that are not on the device already."""
    done = 0
    for start, nbytes in [*sorted(landed), (whole.nbytes, 0)]:
        if start > done:
            yield Copy(whole.target + done, whole.source + done, start - done, whole.memory)
        done = start + nbytes


def _array_steps(array: HostArray, target: HostArray) -> Iterator[Step]:
    if not array.flags.c_contiguous:
        yield partial(np.copyto, target.view(array.dtype).reshape(array.shape), array), array.nbytes
        return
    source = array.reshape(-1).view(BYTE)
    for done in range(0, len(source), PIECE):
        piece = slice(done, done + PIECE)
        yield partial(np.copyto, target[piece], source[piece]), len(source[piece])


def _batches(steps: list[Step]) -> list[list[Step]]:
    """Many small steps go to one reader together."""
    batches: list[list[Step]] = []
    room = 0
    for step in steps:
        if step[1] > room:
            batches.append([])
            room = PIECE
        batches[-1].append(step)
        room -= step[1]
    return batches


class Load:
    """Fills a host side on the readers' threads. The last of them queues the upload."""

    def __init__(
        self, iteration: Iteration, storage: Storage, steps: list[Step], upload: bool
    ) -> None:
        self._iteration = iteration
        self._storage = storage
        self._uploads = upload and not iteration.lane.unified
        self._landed: Landed = []
        self._transfer: Transfer | None = None
        self._done = threading.Event()
        self._unfinished = 1
        iteration.hold()
        try:
            for batch in _batches(steps):
                self._hand_out(batch)
        except BaseException as error:
            iteration.fail(error, "read")
            raise
        finally:
            self._finish_one()

    def precede(self, stream: Stream) -> None:
        # The unit waits here, rather than the job in a queue, so that jobs keep their order.
        self._done.wait()
        if self._transfer:
            self._transfer.precede(stream)

    def _hand_out(self, batch: list[Step]) -> None:
        run = self._iteration.run
        with run.lock:
            run.readers.put(partial(self._read, batch))
            self._unfinished += 1

    @ranged(lambda load, *_: ("read", load._iteration.index))
    def _read(self, batch: list[Step]) -> None:
        iteration = self._iteration
        try:
            if not iteration.doomed:
                begin = perf_counter()
                nbytes = self._perform(batch)
                counted = nbytes if self._storage.from_files else 0
                iteration.run.recorder.read.add(begin, perf_counter(), iteration.index, counted)
        except BaseException as error:
            iteration.fail(error, "read")
        batch.clear()
        self._finish_one()

    def _perform(self, batch: list[Step]) -> int:
        for move, _ in batch:
            if landed := move():
                self._landed.extend(landed)
                self._storage.host_side_is_current = False
        return sum(nbytes for _, nbytes in batch)

    def _finish_one(self) -> None:
        iteration = self._iteration
        with iteration.run.lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        try:
            if self._uploads and not iteration.doomed:
                self._upload()
        except BaseException as error:
            iteration.fail(error, "upload")
        self._done.set()
        iteration.release()

    def _upload(self) -> None:
        if copies := list(_remainder(self._storage.upload(), self._landed)):
            self._transfer = _upload(self._iteration, copies)

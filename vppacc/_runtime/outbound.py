"""The way out: from the device to the host side, and on to files and borrowed arrays."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from vppacc._backends.host import host_view
from vppacc._files.file import File
from vppacc._files.moving import Span
from vppacc._files.routes import Route
from vppacc._runtime.futures import Future
from vppacc._runtime.routing import count_routes, routing_for
from vppacc._runtime.scope import Post
from vppacc._runtime.storage import BYTE, Storage
from vppacc._runtime.transfer import Copy, Transfer
from vppacc._trace.ranges import ranged

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration

FETCHED_AHEAD = 4096
"""A callback's first read is a size, which must not queue behind the last iteration's payload."""


def start(iteration: Iteration) -> None:
    """Once the jobs have ended: the automatic copies and writes, or the callback's head start."""
    outputs = [s for s in iteration.storages if s.pool._downloads and s.used]
    separate = not iteration.lane.unified
    if iteration.callback is not None:
        if separate:
            _fetch_ahead(iteration, outputs)
        return
    transfer = None
    if separate:
        whole = (s for s in outputs if s.nbytes and s.staging is not None and s.pool._has_host_side)
        transfer = _download(iteration, [storage.download(0, storage.nbytes) for storage in whole])
    for storage in outputs:
        if storage.mirrored:
            _Landing(iteration, transfer, storage, 0, storage.nbytes).queue()
        for first, nbytes, file, offset in storage.ties:
            assert isinstance(file, File)
            if storage.pool._has_host_side:
                span = Span(storage.staged_bytes(first, nbytes).data)
                _Write(iteration, transfer, span, file, offset).queue()
            else:
                sync_to_file(iteration, storage, first, nbytes, file, offset)


def sync_to_host(iteration: Iteration, storage: Storage, first: int, nbytes: int) -> Future[None]:
    transfer = _download_range(iteration, storage, first, nbytes)
    if transfer or (storage.mirrored and storage.pool._downloads):
        return _Landing(iteration, transfer, storage, first, nbytes).queue()
    done: Future[None] = Future(iteration.run.core)
    done._end(None)
    return done


def sync_to_file(
    iteration: Iteration, storage: Storage, first: int, nbytes: int, file: File, offset: int | None
) -> Future[None]:
    """`offset` is `None` to append."""
    lane = iteration.lane
    routing = routing_for(storage.pool, lane, nbytes)
    host = storage.staged_bytes(first, nbytes).data
    if routing.best is Route.gds and file.route(routing) is Route.gds:
        # The jobs have been waited for, so cuFile, which follows no stream, finds their bytes.
        # Which bytes are edges is known only once the writer has found the file's end.
        transfer = None
        fetch = partial(_fetch, iteration, storage, first)
        span = Span(host, routing, lane.backend, storage.device_address + first, fetch)
    else:
        transfer = _download_range(iteration, storage, first, nbytes)
        span = Span(host, routing._replace(best=min(routing.best, Route.direct)))
    return _Write(iteration, transfer, span, file, offset).queue()


def _fetch(iteration: Iteration, storage: Storage, first: int, start: int, nbytes: int) -> None:
    if transfer := _download_range(iteration, storage, first + start, nbytes):
        transfer.wait()


def _download(iteration: Iteration, copies: list[Copy], counted: bool = True) -> Transfer | None:
    if not copies:
        return None
    meter = iteration.run.recorder.download
    transfer = Transfer(iteration.lane.download, copies, meter, iteration.index, counted)
    iteration.transfers.append(transfer)
    return transfer


def _fetch_ahead(iteration: Iteration, outputs: list[Storage]) -> None:
    """Into memory of its own, so that a forgotten sync still shows. Counted once asked for."""
    copies = []
    for storage in outputs:
        if 0 < storage.nbytes <= FETCHED_AHEAD:
            lease = iteration.lane.host_cache.take(storage.nbytes, FETCHED_AHEAD)
            iteration.run.recorder.system_allocations += lease.fresh
            storage.fetched = host_view(lease.address, (storage.nbytes,), BYTE, lease)
            memory = lease, storage.device
            copies.append(Copy(lease.address, storage.device_address, storage.nbytes, memory))
    _download(iteration, copies, counted=False)


def _download_range(
    iteration: Iteration, storage: Storage, first: int, nbytes: int
) -> Transfer | None:
    """Start to bring a range to the host side. `None` if it is there already."""
    if iteration.lane.unified or not nbytes or storage.host_side_is_current:
        return None
    if storage.fetched is None:
        return _download(iteration, [storage.download(first, nbytes)])
    storage.staged_bytes(first, nbytes)[:] = storage.fetched[first : first + nbytes]
    iteration.run.recorder.download.add_bytes(nbytes)
    return None


class _Delivery:
    """What a writer's thread does once a download has ended."""

    def __init__(self, iteration: Iteration, transfer: Transfer | None, line: Hashable) -> None:
        self._iteration = iteration
        self._transfer = transfer
        self._line = line
        self._future: Future[None] = Future(iteration.run.core)

    def queue(self) -> Future[None]:
        future = self._future
        self._iteration.hold()
        try:
            self._iteration.run.writers.put_in_line(self._line, self._run)
        except BaseException:
            self._iteration.release()
            raise
        return future

    def _deliver(self) -> bool:
        """Returns false if the run gave up waiting for it."""
        raise NotImplementedError

    def _let_go(self) -> None:
        """Drop memory and files before the iteration can end."""

    def _run(self) -> bool:
        iteration, future = self._iteration, self._future
        stage = "download"
        try:
            if iteration.doomed:
                future._drop()
            else:
                if self._transfer:
                    self._transfer.wait()
                stage = "write"
                if not self._deliver():
                    return False
                future._end(None)
        except BaseException as error:
            iteration.fail(error, stage)
            future._end(None, error)
        del future, self._future  # the error's traceback leads here, and the future to the error
        self._let_go()
        iteration.release()
        return True


class _Landing(_Delivery):
    """Ends a sync to the host, by copying on into the caller's array if there is one."""

    def __init__(
        self,
        iteration: Iteration,
        transfer: Transfer | None,
        storage: Storage,
        first: int,
        nbytes: int,
    ) -> None:
        # Copies into different arrays share the writers; bare waits end in order anyway.
        super().__init__(iteration, transfer, storage if storage.mirrored else iteration.lane)
        self._storage = storage
        itemsize = storage.pool._dtype.itemsize
        self._items = slice(first // itemsize, (first + nbytes) // itemsize)

    def _deliver(self) -> bool:
        storage = self._storage
        if storage.mirrored and storage.borrowed is not None:
            begin = perf_counter()
            array, staging = storage.borrowed, storage.stage()
            if self._items == slice(0, array.size):
                np.copyto(array, staging)
            else:
                items = array.reshape(-1) if array.flags.c_contiguous else array.flat
                items[self._items] = staging.reshape(-1)[self._items]
            self._iteration.run.recorder.write.add(begin, perf_counter(), self._iteration.index)
        return True


class _Write(_Delivery):
    """Writes to one file go one at a time, in order: the kernel would lock its inode anyway."""

    def __init__(
        self,
        iteration: Iteration,
        transfer: Transfer | None,
        span: Span,
        file: File,
        offset: int | None,
    ) -> None:
        super().__init__(iteration, transfer, file.identity)
        self._span = span
        self._file = file
        self._offset = offset

    def _let_go(self) -> None:
        del self._span, self._file

    @ranged(lambda write: ("write", write._iteration.index))
    def _deliver(self) -> bool:
        iteration = self._iteration
        run = iteration.run
        begin = perf_counter()
        if self._file.stream:
            if not self._write_to_stream():
                return False
        else:
            run.files.prepare(self._file)
            self._write()
        run.recorder.write.add(begin, perf_counter(), iteration.index, len(self._span.host))
        return True

    def _write(self) -> None:
        iteration = self._iteration
        if self._offset is None:
            parts = self._file.append(self._span, lambda *at: iteration.appends.append(at))
        else:
            parts = self._file.write(self._span, self._offset)
        count_routes(iteration.run.recorder, parts)

    def _write_to_stream(self) -> bool:
        run = self._iteration.run
        with Post(run, "write", self._give_up) as post:
            post.since = perf_counter()
            post.iteration = self._iteration
            try:
                self._write()
            except BaseException:
                if run.leave(post):
                    raise
                return False
            return run.leave(post)

    def _give_up(self) -> None:
        self._future._drop()
        self._iteration.run.writers.resume(self._line)

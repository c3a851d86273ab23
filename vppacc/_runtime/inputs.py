"""The way in: from files, arrays and `Loadable`s to the host side, and on to the device."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from time import perf_counter

from vppacc._backends.interface import Stream
from vppacc._errors import UsageError
from vppacc._runtime.file_ranges import FileRanges
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Arrival, Copy, Transfer
from vppacc._runtime.pipeline import Pipeline
from vppacc._runtime.storage import Step, Storage
from vppacc._threads.context import here
from vppacc._trace.ranges import ranged


def send_to_device(
    pipeline: Pipeline, iteration: Iteration, storages: list[Storage]
) -> list[Arrival]:
    """Give a job's buffers their device sides, and upload the inputs that are not there yet."""
    for storage in storages:
        if storage.device is None:
            storage.allocate_device_side()
    # Only now that no refusal can come do the buffers change.
    arrivals: list[Arrival] = []
    filled = []
    try:
        for storage in storages:
            if not storage.is_placed:
                storage.place()
                if storage.pool._uploads and storage.arrival is None:
                    crosses_link = storage.nbytes > 0 and not iteration.lane.unified
                    if steps := storage.fill():
                        storage.arrival = _Load(pipeline, iteration, storage, steps, crosses_link)
                    elif crosses_link:
                        filled.append(storage)
            if storage.arrival is not None and storage.arrival not in arrivals:
                arrivals.append(storage.arrival)
        if filled:
            transfer = _upload(iteration, [copy for each in filled for copy in each.uploads()])
            arrivals.append(transfer)
            for storage in filled:
                storage.arrival = transfer
    except BaseException as error:
        pipeline.fail(iteration, error, "upload")  # even if the body catches it: data is missing
        raise
    return arrivals


def settle_unused(pipeline: Pipeline, iteration: Iteration) -> None:
    """The send body has returned: see to the files of buffers that no job was given."""
    for storage in iteration.storages.values():
        if isinstance(storage, FileRanges) and storage.ties and not storage.is_placed:
            if storage.pool._downloads and iteration.callback is None:
                raise UsageError(
                    f"The buffer of {storage.pool!r} is tied to a file, but no job writes it. "
                    "Pass it to compute."
                )
            if storage.pool._uploads and storage.pool._has_host_side and (steps := storage.fill()):
                _Load(pipeline, iteration, storage, steps, upload=False)


def _upload(iteration: Iteration, copies: list[Copy]) -> Transfer:
    transfer = Transfer(iteration.lane.upload, copies, iteration.recorder.upload, iteration.index)
    iteration.transfers.append(transfer)
    return transfer


class _Load:
    """A task that fills a host side on the readers' threads. The last of them queues the upload."""

    def __init__(
        self,
        pipeline: Pipeline,
        iteration: Iteration,
        storage: Storage,
        steps: Sequence[Step],
        upload: bool,
    ) -> None:
        self._pipeline = pipeline
        self._iteration = iteration
        self._storage = storage
        self._uploads = upload
        self._transfer: Transfer | None = None
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._unfinished = 1
        pipeline.add_task(iteration)
        try:
            for step in steps:
                with self._lock:
                    pipeline.readers.put(partial(self._read, [step]))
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
    def _read(self, holder: list[Step]) -> None:
        """The step comes in a list, so that its memory can be let go before the iteration ends."""
        iteration = self._iteration
        read, nbytes = holder.pop()
        here.is_unwanted = partial(self._pipeline.is_unwanted, iteration)
        try:
            if not iteration.doomed:
                begin = perf_counter()
                read()
                iteration.recorder.read.add(begin, perf_counter(), iteration.index, nbytes)
        except BaseException as error:
            self._pipeline.fail(iteration, error, "read")
        del read, here.is_unwanted
        self._finish_one()

    def _finish_one(self) -> None:
        pipeline, iteration = self._pipeline, self._iteration
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        try:
            if self._uploads and not iteration.doomed and (copies := self._storage.uploads()):
                self._transfer = _upload(iteration, copies)
        except BaseException as error:
            pipeline.fail(iteration, error, "upload")
        self._done.set()
        pipeline.end_task(iteration)

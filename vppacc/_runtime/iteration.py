"""One iteration's state, and its way from the send body to the receive body.

There is no scheduler. Everything that works on an iteration holds it, and whoever lets go
last takes it to its next phase.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from vppacc._errors import OutOfMemory, UsageError
from vppacc._files.file import File
from vppacc._memory.cache import Cache, Lease, size_class
from vppacc._runtime import outbound
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.lane import Lane
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.scope import Post, here
from vppacc._runtime.storage import Storage
from vppacc._runtime.transfer import Transfer
from vppacc._trace.records import listeners

if TYPE_CHECKING:
    from vppacc._runtime.run import Run


class Iteration:
    """Class attributes are the defaults, which cost nothing."""

    handle: Any = None
    callback: Callable[[], object] | None = None
    jobs = 0
    moves_data = False
    """Whether it has files, borrowed arrays or a callback. If not, `cpu` has nothing to copy."""
    charged = 0
    computed = False
    """Whether the send body and all jobs have ended."""
    taker: Post | None = None
    """Who took it from the last turnstile."""
    receiving = False
    received = False
    """Whether the receive body has returned, so that what was appended stays."""

    def __init__(self, run: Run, index: int, lane: Lane) -> None:
        self.run = run
        self.index = index
        self.lane = lane
        self.holds = [True]
        """One entry for each holder. Lists change atomically, and the last to leave pops `True`."""
        self.storages: list[Storage] = []
        self.buffers: dict[BufferPool, Buffer] = {}
        self.transfers: list[Transfer] = []
        self.appends: list[tuple[File, int]] = []

    @property
    def doomed(self) -> bool:
        """Whether a failure or a cancel has cut it off. Its remaining steps are skipped."""
        return self.index >= self.run.cutoff

    def add(self, storage: Storage) -> Buffer:
        buffer = self.buffers[storage.pool] = Buffer(storage)
        self.storages.append(storage)
        if storage.from_files or storage.mirrored:
            self.moves_data = True
        return buffer

    def buffer_of(self, pool: BufferPool) -> Buffer:
        if pool not in self.buffers:
            raise UsageError(
                f"This iteration has no buffer of {pool!r}. Make one in the send body, "
                "and do not transfer it before this call."
            )
        return self.buffers[pool]

    def wait_for_room(self, nbytes: int) -> None:
        self.run.wait_for_room(self, self.lane, nbytes)

    def charge(self, nbytes: int) -> None:
        """From the send body: count `nbytes` against the memory limit."""
        run, lane = self.run, self.lane
        self.charged += nbytes
        lane.taken += nbytes
        held = lane.taken - lane.returned + lane.resident
        if held > run.recorder.peak_bytes:
            run.recorder.peak_bytes = held
        if listeners:
            run.core.pipeline.subject.note_memory(lane.device.name, held)

    def discharge(self, nbytes: int) -> None:
        with self.run.lock:
            self.charged -= nbytes
            self.lane.returned += nbytes

    def lease(self, cache: Cache, nbytes: int, pool: BufferPool) -> Lease:
        """Memory for a buffer. If the system has none, the sender waits for earlier iterations."""
        if nbytes > pool._room:
            pool._room = size_class(nbytes)
        run = self.run
        while True:
            retired = run.retired
            try:
                lease = cache.take(nbytes, pool._room)
            except OutOfMemory:
                run.recycler.clear()
                if pool._room > size_class(nbytes):
                    pool._room = size_class(nbytes)
                elif here.post and here.post.stage == "sync":
                    raise
                elif not run.wait_for_retirement(self, retired):
                    pool._room = 0
                    raise
            else:
                run.recorder.system_allocations += lease.fresh
                return lease

    def move_to(self, lane: Lane) -> None:
        """Follow a buffer that already lives on another device."""
        if lane is self.lane:
            return
        if any(storage.device is not None for storage in self.storages):
            raise UsageError(
                f"This iteration already has data on {self.lane.device}, and that buffer is on "
                f"{lane.device}. Take it before the first compute, and all from one device."
            )
        nbytes = self.charged
        self.discharge(nbytes)
        self.lane = lane
        self.wait_for_room(nbytes)
        self.charge(nbytes)

    def hold(self) -> None:
        holds = self.holds
        holds.append(False)
        if not holds[0]:
            holds.pop()
            raise self.run.abandonment()

    def release(self) -> None:
        if not self.holds.pop():
            return
        if not self.computed:
            self.computed = True
            if self.jobs and (self.moves_data or not self.lane.unified):
                self._start_outputs()
                return
        if self.receiving or not self.jobs:
            self.retire()
        else:
            self.run.to_receive.arrive(self)

    def fail(self, error: BaseException, stage: str) -> None:
        self.run.fail(error, stage, self.index)

    @contextlib.contextmanager
    def failing_as(self, stage: str) -> Iterator[None]:
        """Hold it over a step whose failure ends the run even if the body catches the error."""
        self.hold()
        try:
            yield
        except BaseException as error:
            self.fail(error, stage)
            raise
        finally:
            self.release()

    def wait_for_transfers(self) -> None:
        for transfer in self.transfers:
            try:
                transfer.wait()
            except Exception as error:
                self.fail(error, transfer.meter.stage)

    def retire(self) -> None:
        """Give everything back, even if a traceback or a closure keeps the iteration itself."""
        if self.transfers:
            self.wait_for_transfers()
            self.transfers.clear()
        if self.appends:
            if not self.received:
                for file, size in self.appends:
                    self.run.files.roll_back(file, size)
            self.appends.clear()
        for storage in self.storages:
            storage.release()
        self.handle = self.callback = None
        self.run.forget(self)

    def _start_outputs(self) -> None:
        """The jobs have ended: copy the outputs back, or leave that to the callback."""
        self.holds = [True]
        try:
            if not self.doomed:
                outbound.start(self)
        except BaseException as error:
            self.fail(error, "download")
        if self.callback is None:
            self.release()
        else:
            self.holds = []
            self.run.to_sync.arrive(self)

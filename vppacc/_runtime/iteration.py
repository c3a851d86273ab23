"""An iteration: its state, and its share of the memory that its accelerator may hold.

Nothing else changes the byte counts. Only a sender waits for memory, and only for earlier
iterations, which have all that they need. So no cycle of waits can form.
"""

from __future__ import annotations

import concurrent.futures
import enum
import heapq
import threading
import weakref
from collections.abc import Callable, Sequence, Sized
from functools import partial
from queue import SimpleQueue
from typing import Any

from vppacc._errors import OutOfMemory
from vppacc._files.file import File
from vppacc._memory.arguments import whole_number
from vppacc._memory.cache import Cache, Lease
from vppacc._runtime.lane import Lane, Transfer
from vppacc._stats.meters import Recorder
from vppacc._threads.context import waiting_on_pipeline
from vppacc._threads.interrupts import Bell, Finaliser, Sleepers
from vppacc._trace.records import Subject, listeners


class State(enum.IntEnum):
    """In this order. An iteration skips those that it has no use for, and a doomed one the rest."""

    SENDING = enum.auto()
    """The send body is at work. Reads, uploads and jobs may have begun."""
    COMPUTING = enum.auto()
    """The send body has returned, and reads or jobs are still going."""
    DOWNLOADING = enum.auto()
    """The jobs have ended, and the outputs are on their way to the host and to files."""
    AWAITING_SYNC = enum.auto()
    SYNCING = enum.auto()
    """The sync callback is at work, or the copies and writes that it asked for are."""
    AWAITING_RECEIVE = enum.auto()
    RECEIVING = enum.auto()


SENDING, COMPUTING, DOWNLOADING, AWAITING_SYNC, SYNCING, AWAITING_RECEIVE, RECEIVING = State


class Iteration:
    """One call of the send body and all that follows from it, or one submitted call."""

    def __init__(self, budget: Budget, lane: Lane, index: int) -> None:
        self.budget = budget
        self.recorder = budget.recorder
        self.lane = lane
        self.index = index
        self.state = SENDING
        """Only `Pipeline` changes this."""
        self.tasks = 1
        """What must end before it leaves its state: a body, reads, jobs and writes."""
        self.doomed = False
        """Whether a failure or a cancel has cut it off. Its remaining steps are skipped."""
        self.has_jobs = False
        self.needs_download = not lane.unified
        """Whether the copy of its outputs has yet to be queued."""
        self.needs_host_work = False
        """Whether it has files, mirrored arrays or a sync callback."""
        self.handle: Any = None
        self.callback: Callable[[], object] | None = None
        self.storages: dict[object, Any] = {}
        """The `Storage` behind each of its buffers, by pool."""
        self.charged = 0
        """The bytes that it counts for against the limit."""
        self.transfers: list[Transfer] = []
        self.download: Transfer | None = None
        """The automatic copy of its outputs."""
        self.appends: list[tuple[File, int]] = []
        """The files that it has appended to, each with its size before."""

    def take(self, cache: Cache, nbytes: int, room: int = 0) -> Lease:
        """A block, with no wait and no charge."""
        lease = cache.take(nbytes, room)
        self.recorder.system_allocations += lease.fresh
        return lease

    def wait_for_room(self, nbytes: int, unpacked: int = 0) -> None:
        """Wait until `nbytes` more fit within the limit, or raise if they never will."""
        if self.budget.limit is not None:
            self.budget.wait_for_room(self, self.lane, nbytes, unpacked)

    def charge_unpacked(self, nbytes: int) -> None:
        """Count bytes that it holds only while one of its jobs is on a unit."""
        self.budget.unpacked[self] = self.budget.unpacked.get(self, 0) + nbytes

    def charge(self, nbytes: int) -> None:
        self.charged += nbytes
        self.budget.accounts[self.lane].taken += nbytes
        if listeners:
            self.budget.trace(self.lane)

    def refund(self, nbytes: int) -> None:
        with self.budget.lock:
            self.budget.note_peak()
            self.charged -= nbytes
            self.budget.accounts[self.lane].returned += nbytes

    def recount(self, expected: int, found: int) -> None:
        """Bytes that were charged ahead have turned out to be more or fewer. It never waits."""
        budget, own = self.budget, self.charged - expected
        if not budget.could_take(own + found):
            raise budget.over_limit(self.lane, found, own)
        with budget.lock:
            budget.make_way(self.lane, found - expected)
            self.refund(expected - found)

    def move_to(self, lane: Lane) -> None:
        """Count its bytes on another device, once there is room for them."""
        self.refund(nbytes := self.charged)
        self.lane, self.needs_download = lane, not lane.unified
        self.wait_for_room(nbytes)
        self.charge(nbytes)


class _Account:
    """The iterations' bytes on one device. Of two sums, the sender adds to its own with no lock."""

    taken = returned = 0


class Budget:
    """The bytes, as they were asked for, that one accelerator holds on each of its devices."""

    def __init__(
        self, lanes: Sequence[Lane], depth: int, limit: int | None, subject: Subject
    ) -> None:
        self.lock = threading.RLock()
        """Guards the counts here, and the iterations' states, which change along with them."""
        self.limit = limit
        self.depth = depth
        self.sleepers = Sleepers()
        """Under the lock: the sender, while it waits for a place or for memory."""
        self.ended = 0
        """How many iterations have ended."""
        self._lanes = lanes
        self._subject = subject
        self._residents: dict[object, int] = {}
        """The sizes of the resident buffers, each of which is on every device."""
        self._caches: dict[int, tuple[weakref.ref[Any], int]] = {}
        """By identity, the caches that arguments share, with their sizes. They count likewise."""

    def begin(self, recorder: Recorder, live: Sized) -> None:
        """Report to a new recorder. `live` will always hold the iterations that are alive."""
        self.recorder = recorder
        self._live = live
        # They start afresh, since an abandoned body may have left a charge.
        self.accounts = {lane: _Account() for lane in self._lanes}
        self.unpacked: dict[Iteration, int] = {}

    # Counting

    def _resident_bytes(self) -> int:
        return sum(self._residents.values())

    def _held(self, lane: Lane, wanted: dict[Iteration, int] | None = None) -> int:
        """Each unit unpacks for one iteration at a time, so only the largest such needs count."""
        account = self.accounts[lane]
        held = account.taken - account.returned + self._resident_bytes()
        if self._caches:
            held += sum(nbytes for _, nbytes in self._caches.copy().values())
        if self.unpacked or wanted:
            needs = (n for it, n in (self.unpacked | (wanted or {})).items() if it.lane is lane)
            held += sum(heapq.nlargest(len(lane.units), needs))
        return held

    def end(self, iteration: Iteration) -> None:
        """Under the lock: an iteration has ended, and has let go of its memory."""
        lane = iteration.lane
        self.recorder.peak_bytes = max(self.recorder.peak_bytes, self._held(lane))
        self.accounts[lane].returned += iteration.charged
        self.unpacked.pop(iteration, None)
        self.ended += 1
        if listeners:
            self.trace(lane)
        if self.sleepers:
            self.sleepers.wake()

    def note_peak(self) -> None:
        """A count is at a peak only before it falls, or now. So that is when it is looked at."""
        self.recorder.peak_bytes = max(self.recorder.peak_bytes, *map(self._held, self._lanes))

    def trace(self, lane: Lane) -> None:
        self._subject.note_memory(lane.device.name, self._held(lane))

    def charge_resident(self, nbytes: int, sender: Iteration | None) -> Finaliser:
        """Count bytes on every device, for as long as what this returns is alive.

        `sender` is the iteration whose send body asks, and so may wait.
        """
        if sender:
            for lane in self._lanes:
                self.wait_for_room(sender, lane, nbytes)
        with self.lock:
            for lane in self._lanes:
                if not self.make_way(lane, nbytes):
                    raise self.over_limit(lane, nbytes, 0)
            self._residents[key := object()] = nbytes
        return Finaliser(partial(self._residents.pop, key))

    def charge_cache(self, cache: Any, sender: Iteration) -> None:
        """Count a `Loadable.shared_cache`, unless it counts already, or have it give way."""
        if self.limit is None or (key := id(cache)) in self._caches:
            return
        if not (nbytes := whole_number(cache.nbytes, f"{type(cache).__name__}.nbytes")):
            return
        try:
            for lane in self._lanes:
                self.wait_for_room(sender, lane, nbytes)
        except OutOfMemory:
            cache.give_way()
            return
        with self.lock:
            self._caches[key] = weakref.ref(cache, partial(self._caches.pop, key)), nbytes

    def make_way(self, lane: Lane, nbytes: int, wanted: dict[Iteration, int] | None = None) -> bool:
        """Under the lock: whether that much more fits, once any caches in its way have gone."""
        while self.limit is not None and self._held(lane, wanted) + nbytes > self.limit:
            self.note_peak()
            try:
                _, (reference, _) = self._caches.popitem()
            except KeyError:
                return False
            if (cache := reference()) is not None:
                cache.give_way()
        return True

    def could_take(self, nbytes: int) -> bool:
        """Whether that much fits on a device beside the resident buffers."""
        return self.limit is None or self._resident_bytes() + nbytes <= self.limit

    def over_limit(self, lane: Lane, nbytes: int, own: int) -> OutOfMemory:
        held, resident = self._held(lane), self._resident_bytes()
        return OutOfMemory(
            f"{nbytes:,} more bytes do not fit on {lane.device} within memory_limit="
            f"{self.limit:,}: this iteration holds {own:,}, resident buffers "
            f"{resident:,} and other iterations {held - resident - own:,}. "
            "Use smaller buffers, or raise the limit."
        )

    # Waiting

    def wait_for_room(self, sender: Iteration, lane: Lane, nbytes: int, unpacked: int = 0) -> None:
        so_far = self.unpacked.get(sender, 0)
        own = sender.charged + so_far if lane is sender.lane else 0
        wanted = {sender: so_far + unpacked} if unpacked else None
        while True:
            with self.lock:
                if self.limit is None or self._held(lane, wanted) + nbytes <= self.limit:
                    return
                is_alone = len(self._live) <= 1
                if is_alone and self.make_way(lane, nbytes, wanted):
                    return
                if is_alone or not self.could_take(own + nbytes + unpacked):
                    raise self.over_limit(lane, nbytes + unpacked, own)
                ended = self.ended
            self.recorder.waited_for_memory = True
            self.wait_for_an_end(sender, ended)

    def wait_until_alone(self, sender: Iteration) -> None:
        """Wait until every other iteration has ended."""
        while len(self._live) > 1:
            self.wait_for_an_end(sender, self.ended)

    def wait_for_an_end(self, sender: Iteration, ended: int) -> bool:
        """Wait until more than that many iterations have ended. False if no more can."""
        bell: Bell = SimpleQueue()
        while True:
            with self.lock:
                if self.ended != ended or len(self._live) <= 1:
                    return self.ended != ended
                if sender.doomed:
                    raise concurrent.futures.CancelledError("The run is stopping.")
                self.sleepers.add(bell)
            with waiting_on_pipeline():
                bell.get()

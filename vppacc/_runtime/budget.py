"""Who holds how much memory, and waiting for more. Nothing else changes the byte counts.

Only a sender waits here, and only for earlier iterations, which have all that they need. So no
cycle of waits can form.
"""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Sequence, Sized
from queue import SimpleQueue

import numpy as np

from vppacc._backends.host import host_view, set_writable
from vppacc._backends.interface import Shape
from vppacc._errors import OutOfMemory, UsageError
from vppacc._memory.cache import Cache, Lease, size_class
from vppacc._memory.recycling import Located, Recycler
from vppacc._runtime.context import waiting_on_pipeline
from vppacc._runtime.interrupts import Bell, Sleepers
from vppacc._runtime.lane import Lane
from vppacc._runtime.meters import Recorder
from vppacc._runtime.pools import BufferPool, Direction
from vppacc._runtime.states import ENDED, SENDING, State
from vppacc._trace.records import Subject, listeners

FETCHED_AHEAD = 4096
"""Outputs of up to this many bytes are downloaded before a sync callback asks for them."""


def abandonment() -> UsageError:
    return UsageError("The run stopped while this body was blocked, and has gone on without it.")


class Claim:
    """What the budget and a buffer need to know of an iteration."""

    __slots__ = ("budget", "charged", "doomed", "lane", "state")

    budget: Budget
    lane: Lane
    state: State
    charged: int
    """Its bytes, as they were asked for, that count against the limit on its lane."""
    doomed: bool
    """Whether a failure or a cancel has cut it off. Its remaining steps are skipped."""


class Budget:
    """One accelerator's memory on each of its devices."""

    def __init__(
        self, lanes: Sequence[Lane], depth: int, limit: int | None, subject: Subject
    ) -> None:
        self.lock = threading.RLock()
        """Guards the counts here, and the iterations' states, which change along with them."""
        self.limit = limit
        self.sleepers = Sleepers()
        """Under the lock: the sender, while it waits for a place or for memory."""
        self._depth = depth
        self._subject = subject
        self._held = dict.fromkeys(lanes, 0)
        self._resident = dict.fromkeys(lanes, 0)
        self._ended_claims = 0
        self._sized_pools: set[weakref.ref[BufferPool]] = set()
        self.recycler = Recycler(depth)
        # `emu` poisons all that it hands out, and a sanitizer wants each block to be new.
        self._recycling = {
            lane for lane in lanes if lane.device_cache.idle_limit and not lane.backend.poison
        }

    def begin(self, recorder: Recorder, claims: Sized) -> None:
        """Report to a new recorder. `claims` will always hold the iterations that are alive."""
        self._recorder = recorder
        self._claims = claims
        recorder.peak_bytes = max(self._held.values())

    # Counting

    def charge(self, claim: Claim, nbytes: int) -> None:
        with self.lock:
            if claim.state is ENDED:
                raise abandonment()
            claim.charged += nbytes
            self._held[claim.lane] = held = self._held[claim.lane] + nbytes
            if held > self._recorder.peak_bytes:
                self._recorder.peak_bytes = held
            if listeners:
                self._subject.note_memory(claim.lane.device.name, held)

    def refund(self, claim: Claim, nbytes: int) -> None:
        with self.lock:
            claim.charged -= nbytes
            self._held[claim.lane] -= nbytes

    def end(self, claim: Claim) -> None:
        """Under the lock: an iteration has ended, and has let go of its memory."""
        self._held[claim.lane] -= claim.charged
        self._ended_claims += 1
        if listeners:
            self._subject.note_memory(claim.lane.device.name, self._held[claim.lane])
        if self.sleepers:
            self.sleepers.wake()

    def charge_resident(self, nbytes: int, sender: Claim | None) -> None:
        """On every device. `sender` is the iteration whose send body asks, and so may wait."""
        if sender:
            for lane in self._held:
                self.wait_for_room(sender, nbytes, lane)
        with self.lock:
            for lane, held in self._held.items():
                if self.limit is not None and held + nbytes > self.limit:
                    raise self._over_limit(lane, nbytes, 0)
            self._add_resident(nbytes)
        self.recycler.forget()

    def refund_resident(self, nbytes: int) -> None:
        with self.lock:
            self._add_resident(-nbytes)

    def _add_resident(self, nbytes: int) -> None:
        for lane in self._held:
            self._held[lane] += nbytes
            self._resident[lane] += nbytes

    def could_take(self, nbytes: int) -> bool:
        """Whether that much fits on each device beside the resident buffers."""
        return self.limit is None or nbytes + max(self._resident.values()) <= self.limit

    # Waiting

    def wait_for_room(self, claim: Claim, nbytes: int, lane: Lane | None = None) -> None:
        """Wait until `nbytes` more fit within the limit, or raise if they never will."""
        lane = lane or claim.lane
        own = claim.charged if lane is claim.lane else 0
        while True:
            with self.lock:
                if self.limit is None or self._held[lane] + nbytes <= self.limit:
                    return
                if self._resident[lane] + own + nbytes > self.limit or len(self._claims) <= 1:
                    raise self._over_limit(lane, nbytes, own)
                ended_claims = self._ended_claims
            self._recorder.waited_for_memory = True
            self._wait_for_an_end(claim, ended_claims)

    def _wait_for_an_end(self, claim: Claim, ended_claims: int) -> bool:
        """Wait until more than that many iterations have ended. False if no more can."""
        bell: Bell = SimpleQueue()
        while True:
            with self.lock:
                if self._ended_claims != ended_claims or len(self._claims) <= 1:
                    return self._ended_claims != ended_claims
                if claim.doomed:
                    raise concurrent.futures.CancelledError("The run is stopping.")
                self.sleepers.add(bell)
            with waiting_on_pipeline():
                bell.get()

    def _over_limit(self, lane: Lane, nbytes: int, own: int) -> OutOfMemory:
        resident = self._resident[lane]
        return OutOfMemory(
            f"{nbytes:,} more bytes do not fit on {lane.device} within memory_limit="
            f"{self.limit:,}: this iteration holds {own:,}, resident buffers "
            f"{resident:,} and other iterations {self._held[lane] - resident - own:,}. "
            "Use smaller buffers, or raise the limit."
        )

    # Allocating

    def allocate(
        self, claim: Claim, pool: BufferPool, shape: Shape, nbytes: int, on_host: bool
    ) -> Located:
        """One side of a buffer."""
        lane = claim.lane
        cache = lane.host_cache if on_host else lane.device_cache
        recycles = claim.state is SENDING and lane in self._recycling
        if recycles and (found := self.recycler.take((pool, cache), shape, pool._dtype)):
            if type(found[0]) is np.ndarray:
                set_writable(found[0], True)
            return found
        lease = self._lease(claim, cache, pool, nbytes)
        view = host_view if on_host else lane.backend.view
        found = view(lease.address, shape, pool._dtype, lease), lease.address
        if recycles:
            self.recycler.keep((pool, cache), found)
        return found

    def room_for(self, pool: BufferPool, nbytes: int) -> int:
        """The size class to ask for: the pool's largest, so that varying sizes share blocks.

        Under a limit it is the buffer's own, since a larger block is real use of memory.
        """
        if self.limit is not None:
            return 0
        if nbytes > pool._room:
            pool._room = size_class(nbytes)
        return pool._room

    def _lease(self, claim: Claim, cache: Cache, pool: BufferPool, nbytes: int) -> Lease:
        """If the system has no memory left, a sender waits for earlier iterations to free some."""
        while True:
            ended_claims = self._ended_claims
            try:
                lease = cache.take(nbytes, self.room_for(pool, nbytes))
            except OutOfMemory:
                if pool._room > size_class(nbytes):
                    pool._room = size_class(nbytes)
                elif claim.state is not SENDING or not self._wait_for_an_end(claim, ended_claims):
                    pool._room = 0
                    raise
            else:
                self._recorder.system_allocations += lease.fresh
                return lease

    def preallocate(self, new: BufferPool) -> None:
        """Fill the caches for every pool with a capacity, at full depth."""
        new._room = size_class(new._capacity * new._dtype.itemsize)
        pools = [new, *filter(None, (reference() for reference in self._sized_pools.copy()))]
        depth = self._depth
        if self.limit is not None:
            depth = min(depth, self.limit // sum(pool._room for pool in pools) + 1)
        for lane in self._held:
            lane.device_cache.preallocate([pool._room for pool in pools] * depth)
            if not lane.unified:
                crossing = [p._room for p in pools if p._direction is not Direction.remote]
                small = [p for p in pools if p._downloads and p._room <= FETCHED_AHEAD]
                crossing += [FETCHED_AHEAD] * len(small)
                lane.host_cache.preallocate(crossing * depth)
        self._sized_pools.add(weakref.ref(new, self._sized_pools.discard))

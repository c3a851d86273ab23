"""A run's state: which iterations are alive, what ends it early, and when it is over."""

from __future__ import annotations

import concurrent.futures
import math
import os
import threading
from time import perf_counter
from typing import TYPE_CHECKING

from vppacc._errors import UsageError, add_note
from vppacc._files.table import FileTable
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Lane, Program
from vppacc._runtime.recycling import Recycler
from vppacc._runtime.scope import Post, here, waiting_on_pipeline
from vppacc._runtime.turnstile import Bell, Turnstile
from vppacc._runtime.workers import Workers
from vppacc._trace.records import listeners

if TYPE_CHECKING:
    from vppacc._runtime.core import Core

GRACE_S = 1.0
"""How long a run that is stopping waits for a blocked body or pipe."""
TICK_S = 0.05
"""How often a caller that waits for a run looks for what may be blocking it."""
_MOST_READERS = max(4, min(8, len(os.sched_getaffinity(0))))
_MOST_WRITERS = 8

unjoined: set[Run] = set()
os.register_at_fork(after_in_child=unjoined.clear)


class Run:
    """Everything here changes under `lock`, which is never held over user code or a device call."""

    def __init__(self, core: Core, program: Program) -> None:
        self.core = core
        self.program = program
        self.lock = core.lock
        self.depth = core.depth
        self.memory_limit = core.memory_limit
        self.recycler = Recycler(core.depth)
        self.recorder = core.new_recorder()
        self.files = FileTable()
        self.readers = Workers("reader", _MOST_READERS, core)
        self.writers = Workers("writer", _MOST_WRITERS, core)
        self.to_sync = Turnstile(self)
        self.to_receive = Turnstile(self)
        self.threads: dict[str, threading.Thread] = {}
        """By stage: the threads that call bodies."""
        self.posts: set[Post] = set()
        self.abandoned: set[threading.Thread] = set()

        self.live: set[Iteration] = set()
        self.retired = 0
        self.sending = True
        self._next_index = 0
        self._freed = Bell()

        self.cutoff: float = math.inf
        """Iterations from this index on are doomed."""
        self.error: BaseException | None = None
        self.failure: str | None = None
        """Outlives `error`, whose traceback holds buffers."""
        self.stopping_since: float | None = None
        self.ended = threading.Event()
        self._ending = False
        self.joiners = 0

        self.producers: set[Run] = set()
        self.consumers: set[Run] = set()
        self.last_pull: float | None = None
        unjoined.add(self)

    # Iterations

    def open_iteration(self) -> Iteration | None:
        """Wait for a free place. `None` if the run is stopping."""
        while True:
            with self.lock:
                if self.cutoff != math.inf:
                    return None
                if len(self.live) < self.depth:
                    lane = self.core.only_lane or self._least_busy_lane()
                    iteration = Iteration(self, self._next_index, lane)
                    self._next_index += 1
                    self.live.add(iteration)
                    return iteration
                self._freed.waiting += 1
            self._freed.wait()

    def _least_busy_lane(self) -> Lane:
        return self.core.least_busy(other.lane for other in self.live if not other.computed)

    def expect(self, iteration: Iteration) -> None:
        """Give an iteration that has been sent its turn at each turnstile."""
        with self.lock:
            if iteration.index < self.cutoff:
                self.to_receive.expected[iteration] = None
                if iteration.callback is not None:
                    self.to_sync.expected[iteration] = None

    def forget(self, iteration: Iteration) -> None:
        with self.lock:
            if iteration in self.live:  # after Ctrl-C, it may be retired twice
                iteration.lane.returned += iteration.charged
                self.retired += 1
                self.live.remove(iteration)
            if listeners:
                self.core.pipeline.note_memory(iteration.lane)
            if self._freed.waiting:
                self._freed.ring()
        if not self.sending:
            self._end_if_over()

    @property
    def sender_waits(self) -> bool:
        return bool(self._freed.waiting)

    def may_send_more(self) -> bool:
        return self.sending and self.cutoff == math.inf

    def end_sending(self) -> None:
        with self.lock:
            self.sending = False
        self._sweep()

    def count_as_read(self, begin: float, iteration: Iteration, nbytes: int) -> None:
        """A read that the send body made on the spot belongs to the read stage."""
        end = perf_counter()
        self.recorder.read.add(begin, end, iteration.index, nbytes)
        if here.post:
            here.post.waited += end - begin

    # Waiting for memory. Only the sender does, and only while earlier iterations can free some.

    def wait_for_room(self, iteration: Iteration, lane: Lane, nbytes: int) -> None:
        """Wait until `nbytes` more fit within the memory limit."""
        core = self.core
        own = iteration.charged if lane is iteration.lane else 0
        while True:
            with self.lock:
                if core.fits(lane.charged + nbytes):
                    return
                if not core.fits(lane.resident + own + nbytes) or len(self.live) <= 1:
                    raise core.over_limit(lane, nbytes, own)
                retired = self.retired
            self.recorder.waited_for_memory = True
            self.wait_for_retirement(iteration, retired)

    def wait_for_retirement(self, iteration: Iteration, retired: int) -> bool:
        """Wait until more than `retired` iterations have ended. False if no more can."""
        while True:
            with self.lock:
                if self.retired != retired or len(self.live) <= 1:
                    return self.retired != retired
                if iteration.doomed:
                    raise concurrent.futures.CancelledError("The run is stopping.")
                self._freed.waiting += 1
            with waiting_on_pipeline():
                self._freed.wait()

    # Ending early

    def fail(self, error: BaseException, stage: str, index: int) -> None:
        """Doom iteration `index` and all after it. The earliest failure is the run's."""
        note = f"Raised in the {stage} stage of iteration {index} of {self.core.name}."
        with self.lock:
            if index >= self.cutoff or self._ending:
                return
            self.cutoff = index
            add_note(error, note)
            self._note_stop(error)
            producers = list(self.producers)
        self._sweep()
        for producer in producers:
            producer.abort(error)
        for consumer in list(self.consumers):
            consumer.inherit(error)

    def abort(self, error: BaseException | None = None) -> None:
        """Doom every iteration: a cancel, or the failure of the run that this one feeds."""
        with self.lock:
            if self.cutoff < 0 or self._ending:
                return
            self.cutoff = -1
            # Once it has been swept it may be joined, which clears its error and its producers.
            cause = error if self.error is None else self.error
            self._note_stop(cause)
            self.sending &= "send" in self.threads
            producers = list(self.producers)
        self._sweep()
        for producer in producers:
            producer.abort(cause)
        for consumer in list(self.consumers):
            if cause is None:
                consumer.abort()
            else:
                consumer.inherit(cause)

    def inherit(self, error: BaseException) -> None:
        """The run that feeds this one has failed. What it made before that still comes through."""
        with self.lock:
            if self.stopping_since is not None or self._ending:
                return
            self._note_stop(error)
        for consumer in list(self.consumers):
            consumer.inherit(error)

    def leave(self, post: Post) -> bool:
        """Take the post's hold back. False if it was abandoned, and must touch nothing more."""
        with self.lock:
            kept = post.iteration is not None
            post.iteration = None
        return kept

    def abandon_blocked(self) -> None:
        """Once the run is stopping: wait no longer for posts that have been blocked too long."""
        for post in list(self.posts):
            with self.lock:
                iteration, since = post.iteration, self.stopping_since
                if not iteration or not since or perf_counter() - max(since, post.since) < GRACE_S:
                    continue
                post.iteration = None
                self.abandoned.add(post.thread)
                if self.error is not None and not iteration.doomed:
                    add_note(
                        self.error,
                        f"The {post.stage} stage of iteration {iteration.index} was blocked, "
                        "and was abandoned with every later iteration.",
                    )
                self.cutoff = min(self.cutoff, iteration.index)
            self._sweep()
            if post.on_abandon:
                post.on_abandon()
            iteration.release()

    def recover(self, post: Post, error: BaseException) -> None:
        """Ctrl-C struck a post in the runtime's own code: retire what it took, wherever it was."""
        post.iteration = None
        for iteration in list(self.live):
            if iteration.taker is post:
                if not iteration.received:
                    iteration.fail(error, post.stage)
                iteration.retire()
        self._sweep()

    def abandonment(self) -> UsageError:
        return UsageError(
            "The run stopped while this body was blocked, and has gone on without it."
        )

    def _note_stop(self, error: BaseException | None) -> None:
        self.error = error
        self.failure = None if error is None else type(error).__name__
        self.stopping_since = self.stopping_since or perf_counter()

    def _sweep(self) -> None:
        """Wake every waiting thread, and retire the doomed iterations that nothing holds."""
        with self.lock:
            waiting = self.to_sync.sweep() + self.to_receive.sweep()
            self._freed.ring()
        for iteration in waiting:
            iteration.retire()
        self._end_if_over()

    # The end

    def _end_if_over(self) -> None:
        with self.lock:
            if self.sending or self.live or self._ending:
                return
            self._ending = True
        try:
            self.recycler.clear()
            if (error := self.files.close()) and self.stopping_since is None:
                error.add_note(f"Raised in the write stage of {self.core.name}, at the run's end.")
                self._note_stop(error)
        finally:
            self.readers.stop()
            self.writers.stop()
            self.recorder.end = perf_counter()
            self.ended.set()

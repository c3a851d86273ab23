"""The state machine that takes iterations from the sender to their end, for runs and for calls.

There is no scheduler. An iteration counts its unfinished tasks: a body, reads, jobs and writes. The
thread that ends the last one takes the iteration to its next state. Every change of state is made
here. The budget's lock guards them, and is never held over the user's code or a call to a device.
"""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from vppacc._errors import UsageError
from vppacc._files.table import FileTable
from vppacc._memory.arguments import plain_dtype
from vppacc._runtime.engine import Engine
from vppacc._runtime.iteration import (
    AWAITING_RECEIVE,
    AWAITING_SYNC,
    COMPUTING,
    DOWNLOADING,
    RECEIVING,
    SYNCING,
    Iteration,
    State,
)
from vppacc._runtime.lane import Lane
from vppacc._runtime.pools import BufferPool, Direction
from vppacc._threads.context import Stopwatch, here
from vppacc._threads.interrupts import Bell, Sleepers
from vppacc._threads.workers import MOST_MOVERS, Workers

GRACE_S = 1.0
"""How long work that is stopping waits for a thread that is blocked."""

_MOST_READERS = max(4, MOST_MOVERS)
_MOST_WRITERS = 8
_MOST_ROUNDING = 64  # an argument does not take a block that is more times its size than this


def abandonment() -> UsageError:
    return UsageError("The run stopped while this body was blocked, and has gone on without it.")


class Scope(Stopwatch):
    """A thread's stay in code that may block for ever: a body, a callback, a write to a pipe.

    While it has an iteration, it is one of that iteration's tasks. Python cannot stop a thread, so
    a run that is stopping may take the iteration away, and go on without it.
    """

    __slots__ = ("bell", "iteration", "on_abandon", "pipeline", "stage", "thread")

    def __init__(
        self, pipeline: Pipeline, stage: str, on_abandon: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.stage = stage
        self.on_abandon = on_abandon
        self.iteration: Iteration | None = None
        self.thread = threading.get_ident()
        self.bell: Bell = SimpleQueue()

    def __enter__(self) -> Self:
        here.scope = self
        self.pipeline.scopes.add(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        here.scope = self.outer
        self.pipeline.scopes.discard(self)


class Gate:
    """Where iterations wait for the sync callback, or for the receive body."""

    def __init__(self, waiting: State, passed: State) -> None:
        self.waiting, self.passed = waiting, passed
        self.expected: deque[Iteration] = deque()
        """Those that are to pass, in send order."""
        self.arrived: deque[Iteration] = deque()
        """Those of them that are here, in the order of their arrival."""
        self.sleepers = Sleepers()

    def remove_doomed(self) -> list[Iteration]:
        """Returns those that were here, and so have no task that would end them."""
        doomed = [iteration for iteration in self.arrived if iteration.doomed]
        self.expected = deque(iteration for iteration in self.expected if not iteration.doomed)
        self.arrived = deque(iteration for iteration in self.arrived if not iteration.doomed)
        self.sleepers.wake()
        return doomed


class Pipeline(ABC):
    """The iterations of one run, or of the calls that are submitted between two runs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.budget = engine.budget
        self.lock = engine.budget.lock
        self.recorder = engine.new_recorder()
        self.live: set[Iteration] = set()
        self.admitting = True
        """Whether there may be further iterations."""
        self.to_sync = Gate(AWAITING_SYNC, SYNCING)
        self.to_receive = Gate(AWAITING_RECEIVE, RECEIVING)
        self.scopes: set[Scope] = set()
        self.files = FileTable()
        self.readers = Workers("reader", _MOST_READERS, engine.start_worker)
        self.writers = Workers("writer", _MOST_WRITERS, engine.start_worker)
        self.packers = Workers("packer", len(os.sched_getaffinity(0)), engine.start_worker)
        self._pools: dict[tuple[int, np.dtype[Any]], BufferPool] = {}
        self._senders_bell: Bell = SimpleQueue()
        self.budget.begin(self.recorder, self.live)

    def pool_for(self, position: int, dtype: np.dtype[Any], nbytes: int) -> BufferPool:
        """The pool of an argument that comes with none: each position and dtype has its own."""
        if (pool := self._pools.get((position, dtype))) is None:
            native = plain_dtype(dtype.newbyteorder("="))
            pool = self._pools[position, dtype] = BufferPool(Direction.input, None, native, 0)
        if nbytes * _MOST_ROUNDING < pool._room:
            pool._room = 0
        return pool

    def wind_up(self) -> None:
        """Once no iteration is left, or will come: let the threads end."""
        self.readers.stop()
        self.writers.stop()
        self.packers.stop()

    # What runs and calls do differently

    @abstractmethod
    def fail(self, iteration: Iteration, error: BaseException, stage: str) -> None:
        """Doom the iteration, and see that its error is raised."""

    def is_unwanted(self, iteration: Iteration) -> bool:
        """Whether nobody will use what the iteration reads."""
        return iteration.doomed

    def _start_outputs(self, iteration: Iteration) -> None:
        """The jobs have ended. Start the iteration's copies and writes, and end one task."""
        self.end_task(iteration)

    def _on_empty(self) -> None:  # noqa: B027
        """The last iteration that was alive has ended."""

    # The changes of state

    def admit(self, index: int, lane: Lane | None = None) -> Iteration | None:
        """Wait for a free place, and begin an iteration there. `None` if none may begin."""
        engine = self.engine
        while True:
            with self.lock:
                if not self.admitting:
                    return None
                if len(self.live) < engine.depth:
                    lane = lane or engine.only_lane or self._least_busy_lane()
                    self.live.add(iteration := Iteration(self.budget, lane, index))
                    return iteration
                self.budget.sleepers.add(self._senders_bell)
            self._senders_bell.get()

    def _least_busy_lane(self) -> Lane:
        return self.engine.least_busy(it.lane for it in self.live if it.state <= COMPUTING)

    def add_task(self, iteration: Iteration) -> None:
        """Only one of the iteration's own tasks may add another."""
        with self.lock:
            if not iteration.tasks:
                raise abandonment()
            iteration.tasks += 1

    def add_write(self, iteration: Iteration, line: Hashable, write: Callable[[], bool]) -> None:
        """Add a task that runs on a writer's thread, after the earlier ones of its line."""
        self.add_task(iteration)
        try:
            self.writers.put_in_line(line, write)
        except BaseException:
            self.end_task(iteration)
            raise

    def end_task(self, iteration: Iteration) -> None:
        """If it was the last, take the iteration to its next state."""
        with self.lock:
            iteration.tasks -= 1
            if iteration.tasks:
                return
            if iteration.doomed or not iteration.has_jobs:
                next_step = self._retire
            elif (
                iteration.needs_download or iteration.needs_host_work
            ) and iteration.state is COMPUTING:
                iteration.state, iteration.tasks = DOWNLOADING, 1
                next_step = self._start_outputs
            else:
                is_synced = iteration.callback is None or iteration.state is SYNCING
                gate = self.to_receive if is_synced else self.to_sync
                iteration.state = gate.waiting
                gate.arrived.append(iteration)
                if gate.sleepers:
                    gate.sleepers.wake()
                return
        next_step(iteration)

    def end_send_body(self, scope: Scope) -> bool:
        """False if the body was abandoned, which has ended its task already."""
        with self.lock:
            if (iteration := scope.iteration) is None:
                return False
            scope.iteration, iteration.state = None, COMPUTING
            if iteration.has_jobs and not iteration.doomed:
                self.to_receive.expected.append(iteration)
                if iteration.callback is not None:
                    self.to_sync.expected.append(iteration)
            if iteration.tasks > 1:
                iteration.tasks -= 1
                return True
        self.end_task(iteration)
        return True

    def end_receive_body(self, scope: Scope, succeeded: bool) -> bool:
        """False if the body was abandoned. What it appended stays only if it `succeeded`."""
        if (iteration := self.reclaim(scope)) is None:
            return False
        if succeeded:
            iteration.appends.clear()
        iteration.tasks = 0
        self._retire(iteration)
        return True

    def hand_to_job(self, iteration: Iteration) -> None:
        """For a submitted call: the sender's task becomes its job's. Nothing races with this."""
        iteration.state = COMPUTING

    def reclaim(self, scope: Scope) -> Iteration | None:
        """Take the scope's task from it, for the caller to end. Only the first caller gets it."""
        with self.lock:
            iteration, scope.iteration, scope.since = scope.iteration, None, math.inf
            return iteration

    def take(self, gate: Gate, scope: Scope, in_order: bool) -> bool:
        """Give the scope the next iteration at the gate, if that is there.

        Returns false if the caller should wait for the scope's bell, and try again. If it returns
        true and the scope has no iteration, none will come.
        """
        with self.lock:
            line = gate.expected if in_order else gate.arrived
            if line and (iteration := line[0]).state is gate.waiting:
                gate.expected.remove(iteration)
                gate.arrived.remove(iteration)
                iteration.state, iteration.tasks = gate.passed, 1
                scope.iteration = iteration
                if gate.sleepers:
                    gate.sleepers.wake()  # another taker's turn may have come
                return True
            if gate.expected or self.admitting:
                gate.sleepers.add(scope.bell)
                return False
            return True

    def stop_admitting(self, doom_from: float = math.inf) -> list[Iteration]:
        """Under the lock: begin no more iterations, and doom those from an index on.

        Returns the doomed ones that waited at a gate. The caller must retire them.
        """
        self.admitting = False
        for iteration in self.live:
            if iteration.index >= doom_from:
                iteration.doomed = True
        self.budget.sleepers.wake()
        return self.to_sync.remove_doomed() + self.to_receive.remove_doomed()

    def _retire(self, iteration: Iteration) -> None:
        """Give everything back, even if a traceback or a closure keeps the iteration itself."""
        if iteration.transfers:
            self.wait_for_transfers(iteration)
        for file, size in iteration.appends:
            self.files.roll_back(file, size)
        iteration.appends.clear()
        iteration.handle = iteration.callback = None
        storages, iteration.storages = iteration.storages, {}
        for storage in storages.values():
            storage.release()
        with self.lock:
            self.live.remove(iteration)
            self.budget.end(iteration)
            if self.live:
                return
        self._on_empty()

    def wait_for_transfers(self, iteration: Iteration) -> None:
        """From a thread that is the iteration's only task, so that no more can start meanwhile."""
        for transfer in iteration.transfers:
            try:
                transfer.wait()
            except Exception as error:
                self.fail(iteration, error, transfer.meter.stage)
        iteration.transfers.clear()
        iteration.download = None

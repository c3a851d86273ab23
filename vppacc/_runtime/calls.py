"""`submit` and `map`. Each call is an iteration with one job, which fails alone.

The caller copies the arguments and puts the call in a queue. From there a sender's thread takes it,
waits for a place and for memory as a send body would, and sends it the same way.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from vppacc._backends.host import HostArray, host_view, ordinary_array
from vppacc._errors import DeviceError, OutOfMemory, described
from vppacc._exiting import at_exit, fail_exit, lost_work
from vppacc._memory.arguments import whole_number
from vppacc._runtime.arguments import CallArguments, Shared, Upload
from vppacc._runtime.engine import Engine
from vppacc._runtime.future import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.job import NOT_RUN, Call, Interest, Program
from vppacc._runtime.pipeline import GRACE_S, Pipeline
from vppacc._runtime.pools import BufferPool
from vppacc._threads.interrupts import Sleepers, ThreadRef, join_threads
from vppacc._threads.workers import Copier, shares_of
from vppacc._values.kinds import DEVICE_ARRAY, HOST_ARRAY, classify
from vppacc._values.protocols import Storable
from vppacc._values.trees import rebuild

ALWAYS = Interest()
"""Calls of `submit` are wanted even if their futures are dropped."""
SLOW_SOURCE_S = 1e-3  # a result may be kept waiting for a source that is quicker than this
_EXIT_POLL_S = 0.001


class Calls(Pipeline):
    """The calls that are submitted between two runs."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.accepting = True
        self.followed = threading.local()
        """Marks the threads whose earlier GPU work the units already follow."""
        self._being_copied: dict[object, int] = {}
        self._unended: dict[Call, tuple[Future[Any], int]] = {}
        """Each call with its future and the bytes of its host arrays."""
        self._idle_sleepers = Sleepers()
        self._inbox: SimpleQueue[Call | None] = SimpleQueue()
        self._copier = Copier()
        self._last_runs_alone = False
        self._sender: ThreadRef | None = engine.start_worker("submit", self._send_all)
        engine.on_stop.add(self.stop)
        _all_calls.add(weakref.ref(self, _all_calls.discard))

    # On the caller's thread

    def submit(
        self, program: Program, args: Sequence[Any], kwargs: dict[str, Any], interest: Interest
    ) -> Future[Any] | None:
        """`None` if these calls have been closed meanwhile."""
        engine, begin = self.engine, perf_counter()
        try:
            if engine.on_gpu and not vars(self.followed):
                engine.follow_caller()
                self.followed.already = True
            arguments = CallArguments(engine, args, kwargs)
            if arguments.slots and (uploads := arguments.uploads()):
                self._being_copied[arguments] = arguments.nbytes
                try:
                    self._copy_uploads(uploads)
                finally:
                    del self._being_copied[arguments]
        except (DeviceError, OutOfMemory) as error:
            return Future._ended(None, error)  # the call's failure, and not the caller's mistake
        future: Future[Any] = Future(engine, True)
        call = Call(self, program, arguments, future)
        call.interest = interest
        if arguments.loan and arguments.is_lending:
            arguments.loan.end = Future(engine)
        # No function is called between here and `put`, so Ctrl-C cannot leave the call half queued.
        # It is listed before the look at `accepting`, so that whoever closes either waits for it or
        # is seen here.
        self._unended[call] = future, arguments.nbytes
        if not self.accepting:
            del self._unended[call]
            self._idle_sleepers.wake()
            return None
        recorder = self.recorder
        index = call.index = recorder.iterations
        recorder.iterations, recorder.end = index + 1, None
        self._inbox.put(call)
        recorder.send.add(begin, perf_counter(), index)
        return future

    def _copy_uploads(self, uploads: list[Upload]) -> None:
        """Into pinned memory if the call can have a place at once, since that saves a second copy.

        Otherwise into ordinary memory, which any number of waiting calls may take.
        """
        engine, has_place = self.engine, self._has_places_for_all()
        for position, upload in enumerate(uploads):
            source = upload.array
            pool = upload.pool = self.pool_for(position, source.dtype, source.nbytes)
            if has_place:
                copy, upload.address = self._staging_for(pool, source)
            else:
                copy, address = ordinary_array(source.shape, pool._dtype)
                upload.address = address if engine.staging_lane.unified else None
            if (shares := shares_of(source.nbytes)) > 1:
                if len(self._copier.threads) < shares - 1:
                    engine.shield.call(self._start_copiers, shares - 1)
                self._copier.copy(copy, source, shares)
            else:
                copy[...] = source
            upload.array = copy

    def _has_places_for_all(self) -> bool:
        """Whether all the calls so far, and those that are being copied, fit at once."""
        depth = self.engine.depth
        if len(self._unended) > depth + len(self.engine.units):
            return False
        # A call that has given its result may still be running its future's callbacks.
        sizes = [nbytes for future, nbytes in self._unended.copy().values() if not future.done()]
        sizes += self._being_copied.copy().values()
        return len(sizes) <= depth and self.budget.could_take(sum(sizes))

    def _staging_for(self, pool: BufferPool, array: HostArray) -> tuple[HostArray, int]:
        cache, nbytes = self.engine.staging_lane.host_cache, array.nbytes
        room = pool._room_for(nbytes, self.budget)
        lease = cache.take_idle(nbytes, room) or self.engine.shield.call(cache.take, nbytes, room)
        self.recorder.system_allocations += lease.fresh
        return host_view(lease.address, array.shape, pool._dtype, lease), lease.address

    def _start_copiers(self, count: int) -> None:
        with self.lock:
            if self.accepting:
                self._copier.start(count, self.engine.start_worker)

    def share(self, value: Any) -> Any:
        """For `map`: what every call gets, with each array on the device while that lasts."""
        return rebuild(self._share, value)

    def _share(self, leaf: Any) -> Any:
        kind, value = classify(leaf)
        if kind is not HOST_ARRAY and kind is not DEVICE_ARRAY:
            return value
        if kind is DEVICE_ARRAY and self.engine.only_lane:
            return Shared(value)  # each call borrows it
        with contextlib.suppress(OutOfMemory):
            return Shared(self.engine.resident_buf(value, None, lasting=False))
        # The calls so far may hold the room, as those of a dropped `map` can.
        for future, _ in self._unended.copy().values():
            with contextlib.suppress(CancelledError):
                future.exception()
        return Shared(self.engine.resident_buf(value, None, lasting=False))

    def cancel(self) -> None:
        """Cancel those that have not begun, and the stores that have not."""
        for call, (future, _) in self._unended.copy().items():
            call.is_cancelled = True
            future.cancel()

    def wait_until_idle(self) -> None:
        self._idle_sleepers.sleep_until(lambda: not self._unended)

    def stop_at_exit(self) -> int:
        """Returns how many calls were cut off, apart from those that only worked ahead of a loop.

        Python cuts daemon threads off at exit, which aborts the process if one is in PyTorch. So
        the running calls get a moment to end.
        """
        wanted = [
            future
            for call, (future, _) in self._unended.copy().items()
            if call.interest is ALWAYS and not (call.arguments.loan or future.done())
        ]
        self.cancel()
        deadline = perf_counter() + GRACE_S
        while self._unended or any(unit.is_busy for unit in self.engine.units):
            if perf_counter() > deadline:
                break
            time.sleep(_EXIT_POLL_S)
        return sum(not f.done() or f.cancelled() or f.exception() is not None for f in wanted)

    # On the runtime's threads

    def _send_all(self) -> None:
        while call := self._inbox.get():
            self._send(call)
            del call  # it refers to the accelerator, which must be free to go while this waits

    def _send(self, call: Call) -> None:
        arguments = call.arguments
        if call.interest.lost or call.future.cancelled():
            arguments.drop()
            self._finish(call)
            return
        iteration = self.admit(call.index, arguments.lane)
        assert iteration
        # The iteration does not count this job in `has_jobs`, since nothing is to receive it.
        call.iteration, iteration.handle = iteration, call
        try:
            if self._last_runs_alone:
                self._last_runs_alone = False
                self.budget.wait_until_alone(iteration)
            if (storable := arguments.storable) is not None:
                call.line_up_to_store(storable, self._room_for_result(iteration, storable))
            if arguments.plain_nbytes:
                iteration.wait_for_room(arguments.plain_nbytes)
                iteration.charge(arguments.plain_nbytes)
            if arguments.slots:
                arguments.send(self, iteration)
        except BaseException as error:
            call.end(NOT_RUN, error)
            return
        self.hand_to_job(iteration)
        call.queue(iteration)

    def _room_for_result(self, iteration: Iteration, storable: Storable) -> int:
        """Only the sender may wait for memory, so the room is taken before the result is there."""
        if self.budget.limit is None:
            return 0
        if (nbytes := storable.nbytes) is None:
            self.budget.wait_until_alone(iteration)
            self._last_runs_alone = True
            return 0
        room = whole_number(nbytes, f"{type(storable).__name__}.nbytes")
        iteration.wait_for_room(room)
        iteration.charge(room)
        return room

    def fail(self, iteration: Iteration, error: BaseException, stage: str) -> None:
        call: Call = iteration.handle
        iteration.doomed = True
        if call.error is None:
            call.error = error

    def is_unwanted(self, iteration: Iteration) -> bool:
        call: Call = iteration.handle
        return iteration.doomed or call.interest.lost or call.future.cancelled()

    def _retire(self, iteration: Iteration) -> None:
        call = iteration.handle
        super()._retire(iteration)
        self._finish(call)

    def _finish(self, call: Call) -> None:
        """End the future. Its place is free by now, so that the caller's next call finds it so."""
        future = call.future
        call.arguments.end_loan()
        if call.error is None and call.result is not NOT_RUN:
            future._end(call.result)
        elif call.error is not None and future._begin():
            if call.is_stored and call.interest is ALWAYS:
                future._note_error_seen = self._note_lost_store(call.error)
            future._end(None, call.error)
        else:
            future._drop()
        call.error = call.result = None  # the error's traceback may lead to the call, and here
        del future, call.future, call.program
        del self._unended[call]
        if not self._unended:
            self.recorder.end = perf_counter()
            self._idle_sleepers.wake()

    def _note_lost_store(self, error: BaseException) -> Callable[[], object]:
        """Have the program fail at its exit. Returns what to call once it has seen the error."""
        message = (
            f"A result of {self.engine.name} was not stored, because of {described(error)}. "
            "Ask each future for its result."
        )
        lost_work[key := object()] = lambda: message
        return partial(lost_work.pop, key, None)

    def stop_if_idle(self) -> bool:
        """Under the lock: accept no more calls, unless some are still to end."""
        self.accepting = False
        self.accepting = bool(self._unended)
        return not self.accepting

    def stop(self) -> None:
        """End the threads. No call is left."""
        self.accepting = False
        self.engine.on_stop.discard(self.stop)
        with self.lock:
            sender, self._sender = self._sender, None
        if sender:
            self._inbox.put(None)
            self._copier.stop()
            self.wind_up()
            movers = self._copier, self.readers, self.writers, self.packers
            join_threads([sender, *(thread for each in movers for thread in each.threads)])


class repeat:
    """An iterable for `map` that gives one value for ever. Its arrays are uploaded only once.

    Args:
        value: It is treated as a keyword of `map` is, and reaches the kernel by position.

    Example:
        >>> class Weigh(vpp.VPP_ACC):
        ...     def kernel(self, weights, x):
        ...         return int((weights * x).sum())
        >>> with Weigh() as acc:
        ...     list(acc.map(vpp.repeat(np.array([1, 10])), np.array([[1, 2], [3, 4]])))
        [21, 43]
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.value)


def in_order(
    submit: Callable[[Sequence[Any], dict[str, Any], Interest], Future[Any]],
    items: Iterator[Sequence[Any]],
    keywords: dict[str, Any],
    depth: int,
) -> Iterator[Any]:
    """`map`: the results of a call for each of `items`, with at most `depth` outstanding.

    It takes new items before it gives a result, so that the device works while the consumer does.
    But if the source is the slower of the two, a result that is ready goes first.
    """
    futures: deque[Future[Any]] = deque()
    interest = Interest()
    source_s = consumer_s = 0.0
    try:
        while True:
            try:
                while len(futures) < depth:
                    if SLOW_SOURCE_S < source_s > consumer_s and futures and futures[0].done():
                        break
                    asked_at = perf_counter()
                    args = next(items)
                    source_s = perf_counter() - asked_at
                    futures.append(submit(args, keywords, interest))
            except Exception as error:
                while futures:  # as with the built-in map, earlier items still give their results
                    yield futures.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            ready = [futures.popleft().result()]
            given_at = perf_counter()
            yield ready.pop()  # from a list, so that no variable here keeps the result alive
            consumer_s = perf_counter() - given_at
    finally:
        # This may run in a finaliser. It makes no call, after which a Ctrl-C would be swallowed.
        interest.lost = True


_all_calls: set[weakref.ref[Calls]] = set()
os.register_at_fork(after_in_child=_all_calls.clear)


@at_exit
def _stop_at_exit() -> None:
    for reference in _all_calls.copy():
        if (calls := reference()) and (count := calls.stop_at_exit()):
            fail_exit(
                f"The program ends before {count:,} of the calls submitted to {calls.engine.name}. "
                "Wait for their futures, or use the accelerator in a with block."
            )

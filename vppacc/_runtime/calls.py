"""The short form: `submit` and `map`, on the same compute units and streams as a run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from vppacc._backends.host import HostArray, host_view
from vppacc._errors import UsageError
from vppacc._memory.cache import size_class
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.futures import Future
from vppacc._runtime.lane import Job, Lane, Program
from vppacc._runtime.meters import Recorder
from vppacc._runtime.pools import plain_dtype
from vppacc._runtime.storage import Resident
from vppacc._runtime.transfer import Arrival, Copy, Transfer, Written
from vppacc._runtime.trees import map_leaves
from vppacc._trace.records import listeners

if TYPE_CHECKING:
    from vppacc._runtime.core import Core

_UNNOTIFIED = (PENDING, CANCELLED)
_MOST_ROUNDING = 64


class _Staged:
    """The copy of an argument that was taken at the call."""

    __slots__ = ("address", "array")

    def __init__(self, array: HostArray, address: int) -> None:
        self.array = array
        self.address = address


class _Call(Job):
    __slots__ = ("_calls", "_copies", "_upload", "lane", "nbytes")
    arrivals: list[Arrival]

    def __init__(
        self, calls: Calls, program: Program, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._calls = calls
        self.program = program
        self.recorder = calls.recorder
        self.future = Future(calls.core, optional=True)
        self.arrivals = []
        self.nbytes = 0
        self.lane: Lane | None = None
        self._upload: Transfer | None = None
        self.args = [map_leaves(self._stage, arg) for arg in args]
        self.kwargs = map_leaves(self._stage, kwargs) if kwargs else kwargs

    def _stage(self, leaf: Any) -> Any:
        core = self._calls.core
        if isinstance(leaf, np.ndarray):
            self.nbytes += leaf.nbytes
            return self._calls.stage(leaf)
        if type(leaf) is Buffer:
            if not isinstance(leaf._storage, Resident):
                raise UsageError("submit takes NumPy arrays and resident buffers, not this Buffer.")
        elif hasattr(leaf, "__dlpack__"):
            if core.is_on_host(leaf):
                return self._stage(np.from_dlpack(leaf))
            lane, leaf, written = core.borrow(leaf)
            if self.lane not in (None, lane):
                raise UsageError("The arguments are on different devices. Put them on one.")
            self.lane = lane
            self.arrivals.append(Written(written))
        return leaf

    def dispatch(self, lane: Lane, refusal: Exception | None) -> None:
        """Upload the arguments and queue the job, or fail it."""
        self._copies: list[Copy] = []
        try:
            if refusal:
                raise refusal
            self.args = [map_leaves(self._place, arg) for arg in self.args]
            if self.kwargs:
                self.kwargs = map_leaves(self._place, self.kwargs)
            if self._copies:
                self._upload = Transfer(lane.upload, self._copies, self.recorder.upload, self.index)
                self.arrivals.append(self._upload)
        except BaseException as error:
            self.end(None, error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            lane.jobs.put(self)

    def _place(self, leaf: Any) -> Any:
        lane = self.lane
        assert lane
        if type(leaf) is Buffer:
            return leaf._on(lane.device)
        if type(leaf) is not _Staged:
            return leaf
        array = leaf.array
        if not lane.unified:
            lease = lane.device_cache.take(array.nbytes, self._calls.room(array.nbytes))
            self.recorder.system_allocations += lease.fresh
            if array.nbytes:
                self._copies.append(Copy(lease.address, leaf.address, array.nbytes, (array, lease)))
            array = lane.backend.view(lease.address, array.shape, array.dtype, lease)
        if isinstance(array, np.ndarray):
            array.setflags(False)
        return array

    def begin(self) -> bool:
        if self.future._begin():
            return True
        self.end(None, None)
        return False

    def end(self, result: Any, error: BaseException | None) -> None:
        try:
            if self._upload:
                self._upload.wait()
        except Exception as failure:
            error = error or failure
        future = self.future
        del self.future, self.args, self.kwargs, self.arrivals, self._copies, self._upload
        self._calls.free_place(self)
        if future._state == RUNNING or (future._state in _UNNOTIFIED and future._begin()):
            future._end(result, error)
        del future, error  # the error's traceback may lead here
        self._calls.count_ended()


class Calls:
    """An accelerator's submitted calls. At most `depth` are on the devices; the rest wait here."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.recorder: Recorder = core.recorder
        self._lock = core.lock
        self._idle = threading.Condition(core.lock)
        self._waiting: deque[_Call] = deque()
        self._placed: set[_Call] = set()
        self._unended = 0
        self._dispatching = False
        self._largest = 0
        # Pinned memory suits every device, and the call's device is not known yet.
        self.staging_lane = min(core.lanes, key=lambda lane: lane.backend.xp is np)

    def room(self, nbytes: int) -> int:
        """The size class to stage in: that of the largest argument, unless this is far smaller."""
        if nbytes > self._largest:
            self._largest = size_class(nbytes)
        return self._largest if nbytes * _MOST_ROUNDING >= self._largest else 0

    def stage(self, array: HostArray) -> _Staged:
        dtype = plain_dtype(array.dtype)
        lease = self.staging_lane.host_cache.take(array.nbytes, self.room(array.nbytes))
        self.recorder.system_allocations += lease.fresh
        copy = host_view(lease.address, array.shape, dtype, lease)
        copy[...] = array
        return _Staged(copy, lease.address)

    def submit(self, program: Program, args: Sequence[Any], kwargs: dict[str, Any]) -> Future[Any]:
        begin = perf_counter()
        call = _Call(self, program, args, kwargs)
        future, recorder = call.future, call.recorder
        with self._lock:
            call.index = recorder.iterations
            recorder.iterations += 1
            recorder.end = None
            self._unended += 1
            self._waiting.append(call)
        recorder.send.add(begin, perf_counter(), call.index)
        self._dispatch()
        return future

    def free_place(self, call: _Call) -> None:
        with self._lock:
            if call in self._placed:
                assert call.lane
                self._placed.remove(call)
                call.lane.busy -= 1
                call.lane.charged -= call.nbytes
                if listeners:
                    self.core.pipeline.note_memory(call.lane)
        if self._waiting:
            self._dispatch()

    def count_ended(self) -> None:
        with self._lock:
            self._unended -= 1
            if not self._unended:
                self.recorder.end = perf_counter()
                self._idle.notify_all()

    def cancel(self) -> None:
        with self._lock:
            futures = [getattr(call, "future", None) for call in (*self._waiting, *self._placed)]
        for future in filter(None, futures):
            future.cancel()

    def wait_until_idle(self) -> None:
        with self._lock:
            self._idle.wait_for(lambda: not self._unended)

    def _dispatch(self) -> None:
        """One thread at a time, so that calls reach the units in order."""
        while True:
            with self._lock:
                if self._dispatching or not self._waiting:
                    return
                call = self._waiting[0]
                lane = call.lane or self.core.least_busy()
                fits = self.core.fits(lane, call.nbytes)
                if self._placed and (not fits or len(self._placed) >= self.core.depth):
                    return
                self._waiting.popleft()
                if fits:
                    self._place(call, lane)
                self._dispatching = True
            try:
                call.dispatch(lane, None if fits else self.core.over_limit(lane, call.nbytes, 0))
            finally:
                self._dispatching = False

    def _place(self, call: _Call, lane: Lane) -> None:
        self._placed.add(call)
        call.lane = self.core.claim_lane(lane)
        lane.charged += call.nbytes
        if lane.charged > call.recorder.peak_bytes:
            call.recorder.peak_bytes = lane.charged
        if listeners:
            self.core.pipeline.note_memory(lane)


def windowed(
    submit: Callable[..., Future[Any]], items: Iterable[Sequence[Any]], window: int
) -> Iterator[Any]:
    """The results of `submit` over `items`, in order, with at most `window` calls outstanding."""
    futures: deque[Future[Any]] = deque()
    source = iter(items)
    try:
        while True:
            try:
                while len(futures) < window:
                    futures.append(submit(*next(source)))
            except Exception as error:
                while futures:  # as with the built-in map, earlier items still give their results
                    yield futures.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()

"""The short form: `submit` and `map`, on the same compute units and streams as a run."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from vppacc._backends.host import HostArray, host_view, set_writable
from vppacc._backends.interface import DeviceArray
from vppacc._errors import DeviceError, OutOfMemory, UsageError
from vppacc._exiting import at_exit
from vppacc._memory.arguments import plain_dtype
from vppacc._memory.cache import size_class
from vppacc._runtime.arrays import plain_array
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.futures import Future
from vppacc._runtime.lane import Job, Lane, Program
from vppacc._runtime.meters import Recorder
from vppacc._runtime.recycling import SMALL
from vppacc._runtime.storage import Resident
from vppacc._runtime.transfer import Copy, Transfer, Written
from vppacc._runtime.trees import CONTAINERS, map_leaves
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
    __slots__ = ("_calls", "_upload", "lane", "nbytes", "ready", "refusal")

    def __init__(
        self, calls: Calls, program: Program, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._calls = calls
        self.program = program
        self.recorder = calls.recorder
        self.future = Future(calls.core, True)
        self.nbytes = 0
        self.lane: Lane | None = None
        self.arrivals = ()
        self._upload: Transfer | None = None
        self.refusal: Exception | None = None
        """Why it cannot run. A unit ends it all the same, so that calls have one way out."""
        self.ready = True
        """Whether the arguments are what the kernel takes, on whichever device."""
        self.args = staged = []
        for arg in args:
            staged.append(self._stage(arg))
        self.kwargs = map_leaves(self._stage, kwargs) if kwargs else kwargs

    def _stage(self, arg: Any) -> Any:
        calls = self._calls
        if type(arg) is np.ndarray:
            self.nbytes += (nbytes := arg.nbytes)
            dtype = arg.dtype
            if nbytes <= calls.copied_by_numpy and dtype.isnative and not dtype.hasobject:
                copy = arg.copy()
                set_writable(copy, False)
                return copy
            self.ready = False
            return calls.stage(arg)
        if isinstance(arg, np.ndarray):
            return self._stage(plain_array(arg))
        if isinstance(arg, CONTAINERS):
            return map_leaves(self._stage, arg)
        if type(arg) is Buffer:
            if not isinstance(arg._storage, Resident):
                raise UsageError("submit takes NumPy arrays and resident buffers, not this Buffer.")
            self.ready = False
        elif hasattr(arg, "__dlpack__"):
            return (
                self._stage(np.from_dlpack(arg))
                if calls.core.is_on_host(arg)
                else self._borrow(arg)
            )
        return arg

    def _borrow(self, array: Any) -> DeviceArray:
        lane, ours, written = self._calls.core.borrow(array)
        if self.lane not in (None, lane):
            raise UsageError("The arguments are on different devices. Put them on one.")
        self.lane = lane
        self.arrivals = [*self.arrivals, Written(written)]
        if isinstance(ours, np.ndarray):
            set_writable(ours, False)
        return ours

    def upload(self, lane: Lane) -> None:
        """Make it ready. If that is interrupted, it can start over."""
        copies: list[Copy] = []
        try:
            placed = map_leaves(partial(self._place, lane, copies), (self.args, self.kwargs))
            if copies:
                self._upload = Transfer(lane.upload, copies, self.recorder.upload, self.index)
                self.arrivals = [*self.arrivals, self._upload]
            self.args, self.kwargs = placed
        except Exception as error:
            self.refusal = error
        self.ready = True

    def _place(self, lane: Lane, copies: list[Copy], leaf: Any) -> Any:
        if type(leaf) is Buffer:
            return leaf._on(lane.device)
        if type(leaf) is not _Staged:
            return leaf
        array = leaf.array
        if not lane.unified:
            lease = lane.device_cache.take(array.nbytes, self._calls.room(array.nbytes))
            self.recorder.system_allocations += lease.fresh
            if array.nbytes:
                copies.append(Copy(lease.address, leaf.address, array.nbytes, (array, lease)))
            array = lane.backend.view(lease.address, array.shape, array.dtype, lease)
        if isinstance(array, np.ndarray):
            set_writable(array, False)
        return array

    def begin(self) -> bool:
        if self.refusal is None and self.future._begin():
            return True
        self.end(None, self.refusal)
        return False

    def end(self, result: Any, error: BaseException | None) -> None:
        if self._upload:
            try:
                self._upload.wait()
            except Exception as failure:
                error = failure if error is None else error
            self._upload = None
        future = self.future
        del self.future, self.args, self.kwargs
        self.arrivals, self.refusal = (), None
        calls = self._calls
        calls.free_place(self)  # first, so that the caller's next call finds it free
        if future._state == RUNNING or (future._state in _UNNOTIFIED and future._begin()):
            future._end(result, error)
        del future, error  # the error's traceback may lead here
        calls.forget(self)


class Calls:
    """An accelerator's submitted calls. At most `depth` are on the devices; the rest wait here.

    Ctrl-C can strike a submitting thread after any function call. So a call leaves one place and
    enters the next with no function call in between, and `submit` can always carry on from there.
    """

    def __init__(self, core: Core) -> None:
        self.core = core
        self.recorder: Recorder = core.recorder
        self.copied_by_numpy = SMALL if all(lane.unified for lane in core.lanes) else -1
        """Up to this size, an argument skips our cache: NumPy's own is quicker."""
        # Pinned memory suits every device, and the call's device is not known yet.
        self.staging_lane = min(core.lanes, key=lambda lane: (lane.backend.xp is np, lane.unified))
        self._lock = core.lock
        self.followed = threading.local()
        """Marks the threads whose earlier GPU work the units already follow."""
        self._on_gpu = any(lane.backend.queues_kernels for lane in core.lanes)
        self._unended: dict[_Call, None] = {}
        self._idle_waiters: list[SimpleQueue[None]] = []
        self._waiting: deque[_Call] = deque()
        self._placed: dict[_Call, Lane] = {}
        self._uploader: int | None = None
        """The thread that is uploading the first waiting call. One at a time keeps their order."""
        self._largest = 0
        _all_calls.add(self)

    def room(self, nbytes: int) -> int:
        """The size class to stage in: that of the largest argument, unless this is far smaller."""
        if nbytes > self._largest:
            self._largest = size_class(nbytes)
        return self._largest if nbytes * _MOST_ROUNDING >= self._largest else 0

    def stage(self, array: HostArray) -> _Staged:
        dtype = plain_dtype(array.dtype.newbyteorder("="))
        lease = self.staging_lane.host_cache.take(array.nbytes, self.room(array.nbytes))
        self.recorder.system_allocations += lease.fresh
        copy = host_view(lease.address, array.shape, dtype, lease)
        copy[...] = array
        return _Staged(copy, lease.address)

    def submit(self, program: Program, args: Sequence[Any], kwargs: dict[str, Any]) -> Future[Any]:
        begin = perf_counter()
        try:
            if self._on_gpu and not vars(self.followed):
                self.core.follow_caller()
                self.followed.already = True
            call = _Call(self, program, args, kwargs)
        except (DeviceError, OutOfMemory) as error:  # the call's failure, not the caller's mistake
            failed: Future[Any] = Future(self.core)
            failed._end(None, error)
            return failed
        future, recorder = call.future, call.recorder
        try:
            with self._lock:
                if self.core.closing:
                    self.core.check_accepting()
                call.index = recorder.iterations
                recorder.iterations += 1
                recorder.end = self._unended[call] = None
                self._waiting.append(call)
                unready = self._admit()
            recorder.send.add(begin, perf_counter(), call.index)
            if unready:
                self._upload_from(unready)
        except BaseException:
            future.cancel()
            with self._lock:
                if self._uploader == threading.get_ident():
                    self._uploader = None
                unready = self._admit()
            self._upload_from(unready)
            raise
        return future

    def free_place(self, call: _Call) -> None:
        with self._lock:
            lane = self._placed.pop(call)
            lane.returned += call.nbytes
            if listeners:
                self.core.pipeline.note_memory(lane)
            unready = self._admit() if self._waiting else None
        if unready:
            self._upload_from(unready)

    def forget(self, call: _Call) -> None:
        del self._unended[call]
        if not self._unended:
            self.recorder.end = perf_counter()
            while self._idle_waiters:
                with contextlib.suppress(IndexError):  # another unit has just taken it
                    self._idle_waiters.pop().put(None)

    def cancel(self) -> int:
        """Returns how many calls had yet to give their result."""
        futures = (getattr(call, "future", None) for call in list(self._unended))
        unfinished = [future for future in futures if future and not future.done()]
        for future in unfinished:
            future.cancel()
        return len(unfinished)

    def wait_until_idle(self) -> None:
        while self._unended:
            self._idle_waiters.append(idle := SimpleQueue[None]())
            if self._unended:
                idle.get()

    def _admit(self) -> _Call | None:
        """Under the lock: give places to the calls whose turn has come, and queue the ready ones.

        Returns the first that needs an upload, which is then this thread's to do.
        """
        core, waiting, placed = self.core, self._waiting, self._placed
        while waiting and self._uploader is None:
            call = waiting[0]
            if call in placed:
                lane = placed[call]
            elif len(placed) < core.depth:
                lane = call.lane or core.only_lane or core.least_busy(placed.values())
                held = lane.taken - lane.returned + lane.resident + call.nbytes
                if core.memory_limit is not None and held > core.memory_limit:
                    if placed:
                        call.recorder.waited_for_memory = True
                        break
                    call.refusal = core.over_limit(lane, call.nbytes, 0)
                    call.ready, call.nbytes = True, 0
                elif held > call.recorder.peak_bytes:
                    call.recorder.peak_bytes = held
                placed[call] = lane
                lane.taken += call.nbytes
                if listeners:
                    core.pipeline.note_memory(lane)
            else:
                break
            if not call.ready:
                self._uploader = threading.get_ident()
                return call
            del waiting[0]
            lane.jobs.put(call)
        return None

    def _upload_from(self, call: _Call | None) -> None:
        while call:
            call.upload(self._placed[call])
            with self._lock:
                self._uploader = None
                call = self._admit()


_all_calls: weakref.WeakSet[Calls] = weakref.WeakSet()
os.register_at_fork(after_in_child=_all_calls.clear)


@at_exit
def _warn_at_exit() -> None:
    for calls in list(_all_calls):
        if count := calls.cancel():
            warnings.warn(
                f"The program ends before {count:,} of the calls submitted to {calls.core.name}. "
                "Wait for their futures, or use the accelerator in a with block.",
                RuntimeWarning,
                stacklevel=1,
            )


def windowed(core: Core, program: Program, items: Iterator[Sequence[Any]]) -> Iterator[Any]:
    """The results of a call for each of `items`, in order, with at most `depth` outstanding."""
    futures: deque[Future[Any]] = deque()
    try:
        while True:
            try:
                while len(futures) < core.depth:
                    args = next(items)
                    futures.append(core.open_calls().submit(program, args, {}))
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

"""One accelerator's share of one device: its copy streams and its compute units."""

from __future__ import annotations

import contextlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from vppacc._errors import DeviceError
from vppacc._memory.cache import Lease
from vppacc._memory.device import Device
from vppacc._runtime.futures import Future
from vppacc._runtime.meters import Recorder
from vppacc._runtime.results import Results, is_new_array
from vppacc._runtime.scope import here
from vppacc._runtime.transfer import Arrival
from vppacc._runtime.workers import start_thread
from vppacc._trace.ranges import ranged

if TYPE_CHECKING:
    from vppacc._runtime.core import Core

_NOT_SET_UP: Any = object()


class Program(Protocol):
    """What users write."""

    def kernel(self, *args: Any, **kwargs: Any) -> Any: ...

    def setup(self) -> Any: ...


class Job(ABC):
    """One call of the kernel, with arguments that are on the device or on their way."""

    __slots__ = ("args", "arrivals", "future", "index", "kwargs", "program", "recorder")

    program: Program
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arrivals: Sequence[Arrival]
    future: Future[Any]
    recorder: Recorder
    index: int

    @abstractmethod
    def begin(self) -> bool:
        """Whether the job is still wanted. If not, it has ended."""

    @abstractmethod
    def end(self, result: Any, error: BaseException | None) -> None:
        """Called once the device has finished with it."""


class ComputeUnit:
    """A thread and a stream. Units take jobs from one queue, so a slow job delays no other."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.stream = lane.backend.create_stream()
        self.state = _NOT_SET_UP

    def serve(self) -> None:
        here.unit = self
        here.works_for = self.lane.core
        self.lane.activate()
        next_job = self.lane.jobs.get
        # The CPU's stream only says where kernels go, so it can stay current.
        unified = self.lane.unified
        call_kernel = self._call_on_host if unified else self._call_on_stream
        with self.stream if unified else contextlib.nullcontext():
            while job := next_job():
                self._run(job, call_kernel)
                del job  # it holds the accelerator, which must be free to go while this waits

    def settled_state(self, program: Program) -> Any:
        """The state of an idle unit, which is set up now if it never had a job."""
        if self.state is _NOT_SET_UP:
            outer, here.unit = here.unit, self
            try:
                self._set_up(program)
            finally:
                here.unit = outer
        return self.state

    def _set_up(self, program: Program) -> None:
        with self.stream:
            self.state = None
            try:
                self.state = program.setup()
            except BaseException:
                self.state = _NOT_SET_UP
                raise
            finally:
                self.stream.synchronize()

    def _run(self, job: Job, call_kernel: Callable[[Job], Any]) -> None:
        try:
            for arrival in job.arrivals:
                arrival.precede(self.stream)
            if not job.begin():
                return
            if self.state is _NOT_SET_UP:
                self._set_up(job.program)
            result = call_kernel(job)
        except BaseException as error:
            job.end(None, error)
        else:
            job.end(result, None)

    @ranged(lambda _, job: ("kernel", job.index))
    def _call_on_host(self, job: Job) -> Any:
        start = perf_counter()
        returned = [job.program.kernel(*job.args, **job.kwargs)]
        job.recorder.kernel.add(start, perf_counter(), job.index, 0, self.stream)
        if returned[0] is None or is_new_array(returned):
            return returned[0]
        return Results(self.lane, self.stream, job.recorder, job.index, returned[0]).collect()

    @ranged(lambda _, job: ("kernel", job.index))
    def _call_on_stream(self, job: Job) -> Any:
        stream = self.stream
        results = None
        with stream:
            try:
                start = stream.record()
                result = job.program.kernel(*job.args, **job.kwargs)
                end = stream.record()
                if result is not None:
                    results = Results(self.lane, stream, job.recorder, job.index, result)
            except BaseException:
                stream.synchronize()  # what it queued still uses the buffers
                raise
            end.synchronize()
        job.recorder.kernel.add(start.time(), end.time(), job.index, 0, stream)
        return results.collect() if results else None


class Lane:
    def __init__(self, device: Device, ncu: int, core: Core) -> None:
        self.device = device
        self.backend = device._backend
        self.unified = self.backend.unified
        self.host_cache = device._host_cache
        self.device_cache = device._device_cache
        self.core = core
        self.upload = self.backend.create_stream()
        self.download = self.backend.create_stream()
        self.units = [ComputeUnit(self) for _ in range(ncu)]
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.pinned_results: set[weakref.ref[Lease]] = set()
        """The memory of the results that callers still hold."""
        self.recycles = self.unified and self.host_cache.idle_limit > 0
        # Three sums rather than one, so that the sender can add to its own without the lock.
        self.taken = self.returned = self.resident = 0

    @property
    def charged(self) -> int:
        """The bytes that count against the memory limit."""
        return self.taken - self.returned + self.resident

    def activate(self) -> None:
        """Make the device this thread's for good, which spares each call two switches."""
        with contextlib.suppress(DeviceError):  # the first real call will raise it in its place
            self.backend.activate()

    def follow_caller(self) -> None:
        """Order later jobs after the GPU work that this thread has queued, such as a table's."""
        if not self.backend.queues_kernels:
            return
        try:
            queued = self.backend.caller_stream().record()
            for unit in self.units:
                unit.stream.wait(queued)
        except DeviceError:
            try:
                self.backend.check()
            except DeviceError:
                return  # the context is lost, which each job will report
            raise

    def start(self) -> None:
        for number in range(len(self.threads), len(self.units)):
            name = f"{self.device.name}-unit-{number}"
            self.threads.append(start_thread(name, self.units[number].serve))

    def stop(self) -> None:
        """Let the units end. Takes no lock, because the garbage collector may call it."""
        for _ in self.threads:
            self.jobs.put(None)

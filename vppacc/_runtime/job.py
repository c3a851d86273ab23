"""A job: one call of the kernel on a compute unit, for a run or for `submit`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from vppacc._backends.host import HostArray
from vppacc._backends.interface import Event, Stream
from vppacc._errors import UsageError
from vppacc._runtime import outputs
from vppacc._runtime.arguments import Arguments, CallArguments
from vppacc._runtime.future import Future
from vppacc._runtime.iteration import COMPUTING, Iteration
from vppacc._runtime.lane import ComputeUnit, Lane, Transfer, cache_giving_way
from vppacc._runtime.pipeline import Pipeline
from vppacc._runtime.results import Results, is_new_array
from vppacc._trace.ranges import ranged
from vppacc._values.protocols import Storable
from vppacc._values.trees import replace

NOT_RUN = object()
"""The result of a job whose kernel has not returned."""

_BRIEF_DOWNLOAD = 256 << 10  # it ends sooner than a second thread could wait for it


class Accelerator(Protocol):
    """What users write."""

    def kernel(self, *args: Any, **kwargs: Any) -> Any: ...

    def setup(self) -> Any: ...


class Program(NamedTuple):
    """The user's side of a job.

    An idle unit refers to neither part. Otherwise its thread would keep the accelerator alive, and
    one that is dropped could never end its threads.
    """

    accelerator: Accelerator
    states: dict[ComputeUnit, Any]
    """For each unit that has been set up, its state."""

    def set_up(self, unit: ComputeUnit) -> None:
        """On the unit's thread, unless it has its state already."""
        if unit in self.states:
            return
        unit.stream._keep_current()
        self.states[unit] = None
        try:
            with cache_giving_way(unit.device):
                self.states[unit] = self.accelerator.setup()
        except BaseException:
            del self.states[unit]
            raise
        finally:
            unit.stream.synchronize()


class Job(ABC):
    """One call of the kernel. Subclasses say whether it is still wanted, and what follows it."""

    iteration: Iteration
    lane: Lane

    def __init__(
        self, pipeline: Pipeline, program: Program, arguments: Arguments, future: Future[Any]
    ) -> None:
        self.pipeline = pipeline
        self.program = program
        self.arguments = arguments
        self.future = future

    def queue(self, iteration: Iteration) -> None:
        """It is one of the iteration's tasks from now on, until `end`."""
        self.iteration, self.lane = iteration, iteration.lane
        self.lane.tasks.put(self)

    @abstractmethod
    def begin(self) -> bool:
        """Its inputs have been read. Returns whether it is still wanted."""

    def queue_download(self, stream: Stream, kernel_end: Event) -> Transfer | None:
        """Queue the copy of its iteration's outputs, if that waits for nothing but this job."""
        return None

    @abstractmethod
    def end(self, result: Any, error: BaseException | None) -> None:
        """The device has finished with it. An error's traceback leads here, so drop all memory."""

    # On the unit's thread

    def run_on(self, unit: ComputeUnit) -> None:
        result = NOT_RUN
        try:
            for arrival in self.arguments.arrivals:
                arrival.precede(unit.stream)
            if self.begin():
                self.program.set_up(unit)
                result = self._run_on_host(unit) if self.lane.unified else self._run_on_stream(unit)
        except BaseException as error:
            self.end(NOT_RUN, error)
        else:
            self.end(result, None)

    @ranged(lambda job, _: ("kernel", job.iteration.index))
    def _run_on_host(self, unit: ComputeUnit) -> Any:
        iteration, start = self.iteration, perf_counter()
        returned = [self._call_kernel()]
        iteration.recorder.kernel.add(start, perf_counter(), iteration.index, 0, unit.stream)
        if returned[0] is None or is_new_array(returned):
            return returned[0]
        results = Results(iteration, self.lane, unit.stream, returned[0])
        if results.transfer:
            results.transfer.wait()
        return results.collect()

    @ranged(lambda job, _: ("kernel", job.iteration.index))
    def _run_on_stream(self, unit: ComputeUnit) -> Any:
        """Queue the kernel and every copy that follows it, and only then wait, once."""
        iteration, stream, results = self.iteration, unit.stream, None
        meter = iteration.recorder.kernel
        stream._keep_current()
        try:
            guess = meter.guess()
            start = stream.record() if guess is None else None
            with cache_giving_way(unit.device):
                called_at = perf_counter()
                returned = self._call_kernel()
                end = stream.record() if start else stream._record_untimed()
                if returned is not None:
                    results = Results(iteration, self.lane, stream, returned)
            download = self.queue_download(unit.download, end)
            if results and results.transfer:
                results.transfer.wait()
            elif results and results.taking:
                stream.synchronize()
            elif download and download.nbytes <= _BRIEF_DOWNLOAD:
                download.wait()
            else:
                end.synchronize()  # a long download overlaps this unit's next job
        except BaseException:
            stream.synchronize()  # what the kernel queued still uses the buffers
            raise
        for arrival in self.arguments.arrivals:
            arrival.note_ended()
        if start:
            meter.add_timed(start.time(), end.time(), iteration.index, 0, stream)
        else:
            meter.add_guess(guess or 0.0)
            meter.note_host_time(perf_counter() - called_at)
        if results is None:
            return None
        self.future._note_taking = results.taking
        return results.collect()

    def _call_kernel(self) -> Any:
        """The kernel, with the steps on either side of it that run as it does."""
        acc, arguments = self.program.accelerator, self.arguments
        if arguments.slots:
            arguments.fill_in(acc, self.lane.device)
        if self.lane.backend.kind == "emu":
            result = _call_watching_inputs(acc, arguments)
        else:
            result = acc.kernel(*arguments.args, **arguments.kwargs)
        return result if arguments.storable is None else arguments.storable.pack(result, acc)


def _call_watching_inputs(acc: Accelerator, arguments: Arguments) -> Any:
    """NumPy refuses most writes to a read-only array, but `ufunc.at` and PyTorch do not."""
    import xxhash  # late, since only `emu` needs it

    def digest(array: HostArray) -> int:
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def watch(label: object, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and not (leaf.flags.writeable or leaf.dtype.hasobject):
            watched.append((label, leaf.view(), digest(leaf)))  # the kernel may reshape its own
        return leaf

    watched: list[tuple[object, HostArray, int]] = []
    for label, argument in [*enumerate(arguments.args, 1), *arguments.kwargs.items()]:
        replace(partial(watch, label), argument)
    result = acc.kernel(*arguments.args, **arguments.kwargs)
    for label, array, before in watched:
        if digest(array) != before:
            raise UsageError(
                f"{type(acc).__name__}.kernel changed its argument {label!r}, which is "
                "read-only, since other jobs may share it. Copy it first, or leave out operations "
                "in place, such as np.add.at and PyTorch's mul_."
            )
    return result


class RunJob(Job):
    """A job of `compute`. Its failure ends the run."""

    def begin(self) -> bool:
        return not self.iteration.doomed and self.future._begin()

    def queue_download(self, stream: Stream, kernel_end: Event) -> Transfer | None:
        iteration = self.iteration
        # If it is the only task left, nothing else can change the iteration meanwhile.
        if iteration.state is COMPUTING and iteration.tasks == 1 and not iteration.doomed:
            try:
                return outputs.queue_download(iteration, stream, kernel_end)
            except Exception as error:
                self.pipeline.fail(iteration, error, "download")
        return None

    def end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self.pipeline.fail(self.iteration, error, "kernel")
            self.future._end(None, error)
        elif result is NOT_RUN:
            self.future._drop()
        else:
            self.future._end(result)
        self.arguments.drop()
        del self.future, self.program
        self.pipeline.end_task(self.iteration)


class Interest:
    """Whether anyone still wants the results of some calls, such as those of one `map`."""

    lost = False


class Call(Job):
    """A job of `submit` or `map`, which is an iteration by itself and so fails alone.

    Its future ends only when the iteration has, with the `result` or `error` that is noted here.
    """

    arguments: CallArguments
    index: int
    interest: Interest
    result: Any = NOT_RUN
    error: BaseException | None = None
    is_cancelled = False
    """Whether all of the accelerator's calls were cancelled. Its kernel may be running by then."""
    _to_store: SimpleQueue[Any] | None = None

    @property
    def is_stored(self) -> bool:
        return self._to_store is not None

    def begin(self) -> bool:
        if self.arguments.is_lending:
            self.arguments.end_loan_if_copied()
        return not (self.iteration.doomed or self.interest.lost) and self.future._begin()

    def end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self.pipeline.fail(self.iteration, error, "kernel")
        storable = self.arguments.storable
        self.arguments.drop()
        if self._to_store:
            self._pass_on([storable, result])
        else:
            self.result = result
        del storable
        self.pipeline.end_task(self.iteration)

    # With a `Storable`

    def line_up_to_store(self, storable: Storable, room: int) -> None:
        """Before the job runs, so that stores keep their order. `room` bytes are charged for it.

        The call keeps its place and its memory until it is stored, so a slow disk holds the sender.
        """
        self._stored_nbytes, results = room, SimpleQueue[Any]()
        self.pipeline.add_write(self.iteration, Storable, partial(self._store, [storable], results))
        self._to_store = results

    def _pass_on(self, held: list[Any]) -> None:
        """The `Storable` and its result come in a list, so that they are let go in time."""
        if type(held[0]).pack_on_host is not Storable.pack_on_host and self._is_wanted(held[1]):
            self._count_result(held[1], at_least=self._stored_nbytes)
            try:
                return self.pipeline.packers.put(partial(self._pack_on_host, held))
            except BaseException as error:  # no thread could be started
                self.pipeline.fail(self.iteration, error, "write")
        return self._line_up(held)

    @ranged(lambda call, _: ("write", call.index))
    def _pack_on_host(self, held: list[Any]) -> None:
        begin = perf_counter()
        try:
            held[1] = held[0].pack_on_host(held[1]) if self._is_wanted(held[1]) else NOT_RUN
            self.iteration.recorder.write.add(begin, perf_counter(), self.index)
        except BaseException as error:
            self.pipeline.fail(self.iteration, error, "write")
        self._line_up(held)

    def _line_up(self, held: list[Any]) -> None:
        assert self._to_store
        del held[0]
        self._count_result(held[0])
        self._to_store.put(held.pop())

    def _is_wanted(self, result: Any) -> bool:
        is_dropped = self.iteration.doomed or self.interest.lost or self.is_cancelled
        return result is not NOT_RUN and not is_dropped

    def _count_result(self, result: Any, at_least: int = 0) -> None:
        if result is not NOT_RUN and not self.iteration.doomed:
            try:
                found = max(at_least, _bytes_in(result))
                self.iteration.recount(self._stored_nbytes, found)
                self._stored_nbytes = found
            except BaseException as error:
                self.pipeline.fail(self.iteration, error, "download")

    def _store(self, holder: list[Storable], results: SimpleQueue[Any]) -> bool:
        """The `Storable` comes in a list, so that it can be let go before the call ends."""
        iteration, storable, result = self.iteration, holder.pop(), results.get()
        try:
            if self._is_wanted(result):
                self._write(storable, result)
        except BaseException as error:
            self.pipeline.fail(iteration, error, "write")
        del storable, result
        self.pipeline.end_task(iteration)
        return True

    @ranged(lambda call, *_: ("write", call.index))
    def _write(self, storable: Storable, result: Any) -> None:
        begin = perf_counter()
        self.result = storable.store(result)
        self.iteration.recorder.write.add(begin, perf_counter(), self.index, self._stored_nbytes)


def _bytes_in(result: Any) -> int:
    sizes = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic | memoryview):
            sizes.append(leaf.nbytes)
        elif isinstance(leaf, bytes | bytearray):
            sizes.append(len(leaf))
        return leaf

    replace(note, result)
    return sum(sizes)

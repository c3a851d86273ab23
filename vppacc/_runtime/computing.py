"""`compute`: turning buffers into device arrays, and dispatching the job."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from vppacc._backends.interface import DeviceArray
from vppacc._errors import UsageError
from vppacc._memory.device import DeviceBuffer
from vppacc._runtime import inbound
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.futures import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Job
from vppacc._runtime.storage import Resident, Storage
from vppacc._runtime.trees import map_leaves


def _device_side(buffer: Buffer) -> DeviceArray:
    array = buffer._storage.device
    return array if buffer._rows is None else array[buffer._rows]


class _IterationJob(Job):
    __slots__ = ("iteration",)

    def __init__(self, iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """`args` and `kwargs` are the user's; their buffers are sent to the device here."""
        run = iteration.run
        self.iteration = iteration
        self.program = run.program
        self.recorder = run.recorder
        self.index = iteration.index
        self.future = Future(run.core)
        # All arguments are checked before any is placed, so that a refusal changes nothing.
        storages: list[Storage] = []
        for arg in args:
            if type(arg) is Buffer and arg._storage.iteration is iteration:
                storages.append(arg._storage)
        flat = len(storages) == len(args) and not kwargs
        if not flat:
            storages.clear()
            map_leaves(partial(self._check, storages), (args, kwargs))
        for storage in storages:
            if not storage.used:
                storage.place(iteration)
        if flat:
            self.args, self.kwargs = list(map(_device_side, args)), kwargs
        else:
            self.args, self.kwargs = map_leaves(self._bind, (args, kwargs))
        if iteration.moves_data or not iteration.lane.unified:
            self._send_inputs(storages)
        else:
            self.arrivals = ()
            for storage in storages:
                storage.used = True

    def _check(self, storages: list[Storage], leaf: Any) -> Any:
        if hasattr(leaf, "__dlpack__") and not isinstance(leaf, DeviceBuffer | type):
            raise TypeError(
                "compute takes Buffers, not bare arrays. Wrap the array with user_buf, "
                "or with resident_buf if every job needs it."
            )
        if type(leaf) is Buffer:
            if leaf._storage.iteration is self.iteration:
                storages.append(leaf._storage)
            elif isinstance(leaf._storage, Resident):
                leaf._on(self.iteration.lane.device)
            else:
                raise UsageError(
                    "That Buffer belongs to another iteration. Make buffers anew in each call of "
                    "the send body, or use resident_buf."
                )
        return leaf

    def _bind(self, leaf: Any) -> Any:
        return leaf._on(self.iteration.lane.device) if type(leaf) is Buffer else leaf

    def _send_inputs(self, storages: list[Storage]) -> None:
        inputs = []
        for storage in storages:
            if not storage.used:
                storage.used = True
                if storage.pool._uploads and storage.arrival is None:
                    inputs.append(storage)
        try:
            inbound.start(self.iteration, inputs)
        except BaseException as error:
            self.iteration.fail(error, "upload")  # even if the body catches it: data is missing
            raise
        self.arrivals = [*{s.arrival: None for s in storages if s.arrival is not None}]

    def begin(self) -> bool:
        iteration = self.iteration
        if iteration.index < iteration.run.cutoff:
            return True
        self.future._drop()
        self.args, self.kwargs = (), {}
        iteration.release()
        return False

    def end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self.iteration.fail(error, "kernel")
        self.future._end(result, error)
        del self.future, self.args, self.kwargs
        self.iteration.release()


def compute(iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]) -> Future[Any]:
    iteration.hold()
    try:
        job = _IterationJob(iteration, args, kwargs)
    except BaseException:
        iteration.release()
        raise
    future = job.future
    iteration.jobs += 1
    iteration.lane.jobs.put(job)
    return future

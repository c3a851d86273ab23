"""`compute`: turning buffers into device arrays, and dispatching the job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vppacc._errors import UsageError
from vppacc._runtime import inbound
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.futures import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Job
from vppacc._runtime.storage import Resident, Storage
from vppacc._runtime.trees import CONTAINERS, map_leaves


class _IterationJob(Job):
    __slots__ = ("_storages", "iteration")

    def __init__(self, iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """`args` and `kwargs` are the user's; their buffers are sent to the device here."""
        run = iteration.run
        self.iteration = iteration
        self.program = run.program
        self.recorder = run.recorder
        self.index = iteration.index
        self.future = Future(run.core)
        storages: list[Storage] = []
        self._storages = storages
        self.args = list(map(self._bind, args))
        if kwargs:
            kwargs = {key: self._bind(arg) for key, arg in kwargs.items()}
        self.kwargs = kwargs
        if iteration.lane.unified and not iteration.moves_data:
            for storage in storages:
                storage.used = True
            self.arrivals = ()
        else:
            self._send_inputs()

    def _send_inputs(self) -> None:
        inputs = []
        for storage in self._storages:
            if not storage.used:
                storage.used = True
                if storage.pool._uploads and storage.arrival is None:
                    inputs.append(storage)
        try:
            inbound.start(self.iteration, inputs)
        except BaseException as error:
            self.iteration.fail(error, "upload")  # even if the body catches it: data is missing
            raise
        self.arrivals = [*{s.arrival: None for s in self._storages if s.arrival is not None}]

    def _bind(self, arg: Any, nested: bool = False) -> Any:
        if type(arg) is not Buffer:
            return arg if nested else self._bind_other(arg)
        storage, iteration = arg._storage, self.iteration
        if storage.iteration is iteration:
            if not storage.used:
                storage.place(iteration)
            self._storages.append(storage)
            return storage.device if arg._rows is None else storage.device[arg._rows]
        if not isinstance(storage, Resident):
            raise UsageError(
                "That Buffer belongs to another iteration. Make buffers anew in each call of "
                "the send body, or use resident_buf."
            )
        return arg._on(iteration.lane.device)

    def _bind_other(self, arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            raise TypeError(
                "compute takes Buffers, not NumPy arrays. Wrap the array with user_buf, "
                "or with resident_buf if every job needs it."
            )
        if isinstance(arg, CONTAINERS):
            return map_leaves(lambda leaf: self._bind(leaf, nested=True), arg)
        return arg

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

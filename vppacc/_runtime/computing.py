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
        self._storages: list[Storage] = []
        self.args = [self._bind(arg) for arg in args]
        self.kwargs = {key: self._bind(arg) for key, arg in kwargs.items()} if kwargs else kwargs
        inputs = []
        for storage in self._storages:
            if not storage.used:
                storage.used = True
                if storage.pool._uploads and storage.arrival is None:
                    inputs.append(storage)
        try:
            inbound.start(iteration, inputs)
        except BaseException as error:
            iteration.fail(error, "upload")  # even if the body catches it: the data is missing
            raise
        self.arrivals = [*{s.arrival: None for s in self._storages if s.arrival is not None}]

    def _bind(self, arg: Any) -> Any:
        if type(arg) is Buffer:
            return self._bind_leaf(arg)
        if isinstance(arg, np.ndarray):
            raise TypeError(
                "compute takes Buffers, not NumPy arrays. Wrap the array with user_buf, "
                "or with resident_buf if every job needs it."
            )
        return map_leaves(self._bind_leaf, arg) if isinstance(arg, CONTAINERS) else arg

    def _bind_leaf(self, leaf: Any) -> Any:
        if type(leaf) is not Buffer:
            return leaf
        storage, iteration = leaf._storage, self.iteration
        if storage.iteration is iteration:
            if not storage.used:
                storage.place(iteration)
            self._storages.append(storage)
        elif not isinstance(storage, Resident):
            raise UsageError(
                "That Buffer belongs to another iteration. Make buffers anew in each call of "
                "the send body, or use resident_buf."
            )
        return leaf._on(iteration.lane.device)

    def begin(self) -> bool:
        iteration = self.iteration
        if not iteration.doomed:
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

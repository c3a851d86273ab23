"""`compute`: a job of a run, from its arguments to its end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from vppacc._backends.interface import Event, Stream
from vppacc._errors import UsageError
from vppacc._memory.device import Device, DeviceBuffer
from vppacc._runtime import inputs, outputs
from vppacc._runtime.arrays import map_leaves
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.future import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Transfer
from vppacc._runtime.run import Run
from vppacc._runtime.states import COMPUTING
from vppacc._runtime.storage import Resident, Storage
from vppacc._runtime.unit import Job


def compute(
    run: Run, iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]
) -> Future[Any]:
    run.add_task(iteration)
    try:
        job = _RunJob(run, iteration, args, kwargs)
    except BaseException:
        run.end_task(iteration)
        raise
    future = job.future
    iteration.has_jobs = True
    run.engine.tasks[iteration.lane].put(job)
    return future


class _RunJob(Job):
    __slots__ = ("_iteration", "_run", "future")

    def __init__(
        self, run: Run, iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._run = run
        self._iteration = iteration
        self.program = run.program
        self.recorder = run.recorder
        self.index = iteration.index
        self.future: Future[Any] = Future(run.engine)
        # Most calls pass only whole buffers of their own iteration, which need no search.
        storages: list[Storage] = []
        for arg in args:
            if type(arg) is Buffer and arg._storage.claim is iteration and arg._rows is None:
                storages.append(arg._storage)
        if len(storages) == len(args) and not kwargs:
            self.arrivals = inputs.send_to_device(run, iteration, storages)
            self.args, self.kwargs = [storage.device for storage in storages], kwargs
        else:
            storages.clear()
            map_leaves(partial(_check, iteration, storages), (args, kwargs))
            self.arrivals = inputs.send_to_device(run, iteration, storages)
            bind = partial(_device_side, iteration.lane.device)
            self.args, self.kwargs = map_leaves(bind, (args, kwargs))

    def begin(self) -> bool:
        if not self._iteration.doomed:
            return True
        self.future._drop()
        self._finish()
        return False

    def queue_download(self, stream: Stream, kernel_end: Event) -> Transfer | None:
        iteration = self._iteration
        # If it is the only task left, nothing else can change the iteration meanwhile.
        if iteration.state is COMPUTING and iteration.tasks == 1 and not iteration.doomed:
            try:
                return outputs.queue_download(self._run, iteration, stream, kernel_end)
            except Exception as error:
                self._run.fail(iteration, error, "download")
        return None

    def end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self._run.fail(self._iteration, error, "kernel")
        self.future._end(result, error)
        self._finish()

    def _finish(self) -> None:
        # An error's traceback leads to this job, which must then hold neither memory nor the error.
        del self.future, self.args, self.kwargs, self.arrivals, self.program
        self._run.end_task(self._iteration)


def _check(iteration: Iteration, storages: list[Storage], leaf: Any) -> Any:
    """Refuse an argument, or list it if it is a buffer of the iteration."""
    if type(leaf) is Buffer:
        if leaf._storage.claim is iteration:
            storages.append(leaf._storage)
        elif isinstance(leaf._storage, Resident):
            leaf._on(iteration.lane.device)
        else:
            raise UsageError(
                "That Buffer belongs to another iteration. Make buffers anew in each call of "
                "the send body, or use resident_buf."
            )
    elif hasattr(leaf, "__dlpack__") and not isinstance(leaf, DeviceBuffer | type):
        raise TypeError(
            "compute takes Buffers, not bare arrays. Wrap the array with user_buf, "
            "or with resident_buf if every job needs it."
        )
    return leaf


def _device_side(device: Device, leaf: Any) -> Any:
    return leaf._on(device) if type(leaf) is Buffer else leaf

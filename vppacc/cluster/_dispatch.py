"""The client's side: cutting items into tasks, and carrying on after a worker's crash."""

from __future__ import annotations

import concurrent.futures
import io
import itertools
import math
import pickle
import queue
import uuid
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import cloudpickle
from distributed import Client, Future, KilledWorker

import vppacc as vpp
from vppacc.cluster._link import Link
from vppacc.cluster._worker import Loss, Report, end_run, run_task

_TASKS_PER_WORKER = 2  # one runs while the other is on its way
_TASK_S = 1.0  # long beside filling a pipeline and Dask's cost per task, yet cheap to do again
_GROWTH = 4
_MOST_ITEMS_PER_TASK = 1024
_RETRIES = 2
_MOST_FRUITLESS_RESTARTS = 8
# How long a run that ends waits for the workers' replies, since one of them may be frozen.
_CLOSING_S = 5  # after the last item
_STOPPING_S = 1  # after an error or an interrupt

Results = Iterator[tuple[Any, Any]]
"""Items, each with its result or its exception."""

_Finished = tuple["Future[Report]", concurrent.futures.Future[Report]]
"""A task's future in Dask, and the request that has fetched its report."""


class Feed:
    """Cuts the items into tasks of about `_TASK_S`, and the last ones into even shares."""

    def __init__(self, items: Iterator[Any], fixed_size: int | None) -> None:
        self._items = items
        self._fixed = fixed_size is not None
        self._size = fixed_size or 1
        self._ahead: deque[Any] = deque()

    def take(self, shares: int) -> list[Any]:
        shares = 1 if self._fixed else shares
        room = max(0, self._size * shares - len(self._ahead))
        self._ahead.extend(itertools.islice(self._items, room))
        size = min(self._size, math.ceil(len(self._ahead) / shares))
        return [self._ahead.popleft() for _ in range(size)]

    def learn(self, count: int, seconds: float) -> None:
        if not self._fixed:
            ideal = math.ceil(count * _TASK_S / seconds)
            self._size = min(ideal, max(self._size, count * _GROWTH), _MOST_ITEMS_PER_TASK)


@dataclass(frozen=True)
class _Task:
    items: list[Any]
    crashes: int = 0


class Dispatcher:
    """Keeps every worker supplied, and finds the item that is to blame for a crash.

    A crash takes all of its worker's tasks along. So their items are tried one to a task, and
    those that meet a second crash once more at the end, with no other task on the cluster.
    """

    def __init__(self, client: Client, accelerator: object, work: object, feed: Feed) -> None:
        self._client = client
        self._link = Link(client)
        self._run_id = uuid.uuid4().hex
        self._program = _pack((accelerator, work))
        self._feed = feed
        self._running: dict[Future[Report], _Task] = {}
        self._finished: queue.SimpleQueue[_Finished] = queue.SimpleQueue()
        self._singles: deque[_Task] = deque()
        self._suspects: deque[_Task] = deque()
        self._restarted: set[str] = set()
        self._has_results = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._link.is_up:
            return
        ending = self._link.start(self._end_run)
        late = concurrent.futures.wait([ending], _STOPPING_S if error else _CLOSING_S).not_done
        if late and error:
            error.add_note("A worker has not confirmed the stop, and may still finish what it has.")

    def results(self) -> Results:
        while self._top_up():
            future, fetch = self._link.take(self._finished)
            task = self._running.pop(future)
            try:
                report = fetch.result()
            except KilledWorker as death:
                yield from self._after_crash(task, 0, death)
            except Exception as error:
                # Only the status "error" means that the task itself has raised.
                if future.status != "error" and (
                    isinstance(error, OSError) or not self._link.is_up
                ):
                    raise self._link.lost() from error
                raise
            else:
                yield from self._settle(task, report)

    async def _end_run(self) -> None:
        await self._client.cancel(list(self._running))
        await self._client.run(end_run, self._run_id, on_error="ignore")

    def _workers(self) -> Collection[str]:
        threads_by_address: dict[str, int] = self._link.ask(self._client.nthreads)
        return threads_by_address.keys()

    def _top_up(self) -> bool:
        window = _TASKS_PER_WORKER * max(1, len(self._workers()))
        while len(self._running) < window:
            task = self._singles.popleft() if self._singles else _Task(self._feed.take(window))
            if not task.items:
                break
            self._submit(task)
        if self._suspects and not self._running:
            self._submit(self._suspects.popleft())
        return bool(self._running)

    def _submit(self, task: _Task) -> None:
        call = partial(run_task, self._run_id, self._program, _pack(task.items))
        self._link.check()
        future = self._client.submit(call, key=f"vppacc-{uuid.uuid4().hex}", retries=_RETRIES)
        self._running[future] = task
        fetch = self._link.start(lambda: future)
        fetch.add_done_callback(lambda done: self._finished.put((future, done)))

    def _settle(self, task: _Task, report: Report) -> Results:
        results = pickle.loads(report.results)
        self._has_results |= bool(results)
        yield from zip(task.items, results, strict=False)
        if report.loss is None:
            self._feed.learn(len(results), report.seconds)
        else:
            self._restart(report.loss)
            yield from self._after_crash(task, len(results), report.loss.error)

    def _after_crash(self, task: _Task, finished: int, cause: Exception) -> Results:
        for item in task.items[finished:]:
            if task.crashes == _RETRIES:
                yield item, cause
            else:
                again = _Task([item], task.crashes + 1)
                (self._suspects if again.crashes == _RETRIES else self._singles).append(again)

    def _restart(self, loss: Loss) -> None:
        if loss.worker_id in self._restarted or loss.address not in self._workers():
            return
        if not loss.has_nanny:
            raise vpp.DeviceError(
                f"The worker at {loss.address} has lost its GPU, and has no nanny to restart it. "
                "Start it again, without --no-nanny."
            ) from loss.error
        self._link.ask(partial(self._client.restart_workers, [loss.address], raise_for_error=False))
        self._restarted.add(loss.worker_id)
        if not self._has_results and len(self._restarted) >= _MOST_FRUITLESS_RESTARTS:
            raise vpp.DeviceError(
                f"Workers have lost their GPU {len(self._restarted)} times, and finished no item. "
                "Look for the kernel's fault on one machine."
            ) from loss.error


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Path):  # a worker has a working folder of its own
            return value.absolute().__reduce__()
        return super().reducer_override(value)


def _pack(value: object) -> bytes:
    """Pickle a value, since Dask would mistake a tuple for a task, and a string for a key."""
    packed = io.BytesIO()
    _Packer(packed).dump(value)
    return packed.getvalue()

"""The worker's side: its one accelerator, and a task's items on their way through it."""

from __future__ import annotations

import contextlib
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import cloudpickle
from distributed import Worker, get_worker

import vppacc as vpp

Work = Callable[[Any, list[Any]], Iterable[Any] | None]


@dataclass(frozen=True)
class Loss:
    """A worker whose GPU context is lost, so that only a new process helps."""

    error: vpp.DeviceError
    address: str
    worker_id: str
    has_nanny: bool


@dataclass(frozen=True)
class Report:
    results: bytes
    """A pickled list of a result or an exception for each item. A `loss` cuts it short."""
    seconds: float
    loss: Loss | None


class _Slot:
    """Holds a worker's accelerator from task to task. Its threads take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ended_runs: set[str] = set()
        self._run_id: str | None = None
        self._program: tuple[vpp.VPP_ACC, Work] | None = None

    def load(self, run_id: str, program: bytes) -> tuple[vpp.VPP_ACC, Work]:
        """Return the run's accelerator and its `work`, and make them at the run's first task.

        Another run's accelerator is closed first: its client may have died, and memory is scarce.
        """
        if self._program is None or self._run_id != run_id:
            self._unload()
            accelerator, work = pickle.loads(program)
            self._run_id, self._program = run_id, (accelerator(), work)
        return self._program

    def unload_if_ended(self) -> None:
        """Close the accelerator if its run has ended. A task that holds the lock does so later."""
        if self._run_id in self.ended_runs and self.lock.acquire(blocking=False):
            try:
                self._unload()
            finally:
                self.lock.release()

    def _unload(self) -> None:
        program, self._program = self._program, None
        if program:
            program[0].close()


_slots: weakref.WeakKeyDictionary[Worker, _Slot] = weakref.WeakKeyDictionary()


def end_run(run_id: str, dask_worker: Worker) -> None:
    slot = _slots.setdefault(dask_worker, _Slot())
    slot.ended_runs.add(run_id)
    slot.unload_if_ended()


def run_task(run_id: str, program: bytes, items: bytes) -> Report:
    """Do a task's items and report their errors. Other errors are raised, for Dask to retry."""
    worker = get_worker()
    slot = _slots.setdefault(worker, _Slot())
    results: list[Any] = []
    seconds, loss = 0.0, None
    try:
        with slot.lock:
            if run_id not in slot.ended_runs:
                acc, work = slot.load(run_id, program)
                start = perf_counter()
                attempts = _Attempts(acc, work, results, lambda: run_id in slot.ended_runs)
                attempts.make(pickle.loads(items))
                seconds = perf_counter() - start
    except vpp.DeviceError as error:
        if "new process is needed" not in str(error):
            raise
        loss = Loss(_portable(error), worker.address, worker.id, bool(worker.nanny))
    finally:
        slot.unload_if_ended()
    return Report(cloudpickle.dumps(results), seconds, loss)


class _Miscount(vpp.UsageError):
    """`work` gave the wrong number of results. That ends the run, since no item is to blame."""


@dataclass
class _Attempts:
    acc: vpp.VPP_ACC
    work: Work
    results: list[Any]
    is_cancelled: Callable[[], bool]

    def make(self, items: list[Any]) -> None:
        """Add a result for each item. Where `work` raises, halve what is left to find the cause."""
        pending = [items]
        while pending and not self.is_cancelled():
            items, first = pending.pop(), len(self.results)
            try:
                self._collect(items)
            except _Miscount:
                raise
            except Exception as error:
                if len(self.results) - first == len(items):  # any of them may be incomplete
                    del self.results[first:]
                self._recover()
                left = items[len(self.results) - first :]
                if len(items) == 1:
                    self.results.append(_portable(error))
                else:
                    middle = len(left) // 2
                    pending += filter(None, [left[middle:], left[:middle]])

    def _collect(self, items: list[Any]) -> None:
        given = self.work(self.acc, list(items))
        if given is None:
            self.acc.join()
            given = [None] * len(items)
        count = 0
        with _closing(iter(given)) as results:
            for count, result in enumerate(results, 1):
                if count > len(items):
                    break
                if isinstance(result, Exception):
                    self._check_devices()
                    result = _portable(result)
                self.results.append(result)
                if self.is_cancelled():
                    self.acc.cancel()
                    return
        if count != len(items):
            raise _Miscount(
                f"work gave too {'few' if count < len(items) else 'many'} results for "
                f"{len(items)} items. Give one for each item, or return None."
            )
        self.acc.join()

    def _recover(self) -> None:
        self.acc.cancel()
        with contextlib.suppress(Exception):  # the first error is the one to report
            self.acc.join()
        self._check_devices()

    def _check_devices(self) -> None:
        """Raise `DeviceError` if a GPU's context is lost, even if `work` caught that error."""
        for device in self.acc.devices:
            _ = device.free_memory


@contextlib.contextmanager
def _closing(results: Iterator[Any]) -> Iterator[Iterator[Any]]:
    try:
        yield results
    finally:
        if isinstance(results, Generator):
            results.close()


def _portable(error: Any) -> Any:
    """Copy an error for the client. The traceback, which holds buffers, becomes a text note."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    copy.add_note(f"On the worker at {get_worker().address}\n{frames}".rstrip())
    return copy.with_traceback(None)

"""Futures that cost almost nothing until someone waits for them."""

from __future__ import annotations

import concurrent.futures
import threading
from concurrent.futures._base import (
    CANCELLED,
    CANCELLED_AND_NOTIFIED,
    FINISHED,
    LOGGER,
    PENDING,
    RUNNING,
)
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from vppacc._errors import UsageError
from vppacc._runtime.scope import here, waiting_on_pipeline

T = TypeVar("T")

_ENDED = (FINISHED, CANCELLED, CANCELLED_AND_NOTIFIED)

_first_look = threading.RLock()  # the garbage collector may end a `map`, and so come here twice


class Future(concurrent.futures.Future[T]):
    """A standard future, with `get`, the Vitis spelling of `result`."""

    # The base class does everything under `_condition`, so that is where a look is noticed.
    # `result` needs no condition, which is slow, and which Ctrl-C can leave locked.
    _result: Any = None
    _exception: BaseException | None = None

    def __init__(self, core: object, optional: bool = False) -> None:
        self._core = core
        self._optional = optional
        self._state = PENDING
        self._watch: threading.Condition | None = None
        self._sleepers: list[SimpleQueue[None]] = []

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        if self._watch is None:
            fresh: tuple[list[Any], list[Any], threading.Condition] = [], [], threading.Condition()
            with _first_look:
                if self._watch is None:
                    self._waiters, self._done_callbacks, self._watch = fresh
        assert self._watch
        return self._watch

    def cancel(self) -> bool:
        """Only a submitted call can be cancelled: a run's work is needed by what follows it."""
        return super().cancel() if self._optional else self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        if self._state != FINISHED:
            self._wait(timeout)
        if self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            raise self._exception
        finally:
            del self  # or the exception's traceback would keep the future, and it the exception

    get = result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return self._exception

    def _wait(self, timeout: float | None) -> None:
        if here.post:
            with waiting_on_pipeline():
                self._sleep(timeout)
        else:
            self._sleep(timeout)
        if self._state != FINISHED:
            raise concurrent.futures.CancelledError

    def _sleep(self, timeout: float | None) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        self._sleepers.append(bell)
        try:
            if self._state not in _ENDED:
                if here.works_for is self._core:
                    raise UsageError(
                        "A kernel or a future's callback cannot wait for its own accelerator, "
                        "which may be waiting for it. Wait in a body, or outside the run."
                    )
                bell.get(True, timeout and max(timeout, 0))
        except Empty:
            raise TimeoutError from None
        finally:
            self._sleepers.remove(bell)

    def _wake(self) -> None:
        for bell in self._sleepers.copy():
            bell.put(None)

    def _invoke_callbacks(self) -> None:
        self._wake()
        try:
            super()._invoke_callbacks()  # type: ignore[misc]
        except BaseException:
            if threading.current_thread() is threading.main_thread():
                raise
            LOGGER.exception("exception calling callback for %r", self)  # a unit must live on

    def _begin(self) -> bool:
        """Whether the work is still wanted. From here on it cannot be cancelled."""
        with _first_look:
            if self._watch is None:
                self._state = RUNNING
                return True
        return self.set_running_or_notify_cancel()

    def _end(self, result: T, error: BaseException | None = None) -> None:
        with _first_look:
            if self._watch is None:
                self._result = result
                self._exception = error
                self._state = FINISHED
                if self._sleepers:
                    self._wake()
                return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)

    def _drop(self) -> None:
        """End as cancelled, before the work has begun."""
        super().cancel()
        if self._state == CANCELLED:
            self.set_running_or_notify_cancel()  # `concurrent.futures.wait` needs this too

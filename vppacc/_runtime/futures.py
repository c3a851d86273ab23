"""Futures that cost almost nothing until someone waits for them."""

from __future__ import annotations

import concurrent.futures
import threading
from concurrent.futures._base import CANCELLED, FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from vppacc._errors import UsageError
from vppacc._runtime.scope import here, waiting_on_pipeline

T = TypeVar("T")

_first_look = threading.Lock()


class Future(concurrent.futures.Future[T]):
    """A standard future, with `get`, the Vitis spelling of `result`."""

    # The base class does everything under `_condition`, so that is where a look is noticed.
    _state = PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _watch: threading.Condition | None = None

    def __init__(self, core: object, optional: bool = False) -> None:
        self._core = core
        self._optional = optional

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        if self._watch is None:
            condition = threading.Condition()
            with _first_look:
                if self._watch is None:
                    self._waiters = []
                    self._done_callbacks: list[Any] = []
                    self._watch = condition
        return self._watch

    def cancel(self) -> bool:
        """Only a submitted call can be cancelled: a run's work is needed by what follows it."""
        return super().cancel() if self._optional else self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            self._wait(timeout)
            return super().result(0)
        finally:
            del self  # or the exception's traceback would keep the future, and it the exception

    get = result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return self._exception

    def _wait(self, timeout: float | None) -> None:
        if here.works_for is self._core and not self.done():
            raise UsageError(
                "A kernel or a future's callback cannot wait for its own accelerator, "
                "which may be waiting for it. Wait in a body, or outside the run."
            )
        if here.post is None:
            super().exception(timeout)
        else:
            with waiting_on_pipeline():
                super().exception(timeout)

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

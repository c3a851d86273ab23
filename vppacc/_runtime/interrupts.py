"""Staying whole when Ctrl-C strikes.

Python runs signal handlers on the main thread, and what they raise can come out after any call and
at the end of any loop's turn. Work that takes several steps can then be left half done: a lock
stays taken, a thread runs that nobody knows of, a count is wrong for ever. Even `threading.Event`
and `Thread.start` can break in this way.

So the main thread does none of the runtime's bookkeeping. It hands a request to a thread that gets
no signals, which is one call of `SimpleQueue.put`, and so either happens or does not. Then it
waits, in a way that holds no lock and may be left at any point. An interrupted request still runs
to its end, before any later one.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from sys import getrefcount
from time import perf_counter
from typing import Any, Generic, TypeAlias, TypeVar

from vppacc._runtime.context import here

T = TypeVar("T")
Bell: TypeAlias = "SimpleQueue[None]"
"""What one thread sleeps on."""

TICK_S = 0.05
"""The longest that the main thread sleeps. A signal that comes just before it falls asleep, or
that Linux gives to another thread, does not wake it."""


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Sleepers(set[Bell]):
    """The threads that wait for some change. Whoever makes the change calls `wake`."""

    __slots__ = ()

    def wake(self) -> None:
        for bell in self.copy():
            bell.put(None)
            self.discard(bell)

    def sleep_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Return whether `condition` came true within `timeout` seconds."""
        deadline = math.inf if timeout is None else perf_counter() + timeout
        longest = TICK_S if on_main_thread() else threading.TIMEOUT_MAX
        while True:
            bell: Bell = SimpleQueue()
            try:
                self.add(bell)  # first, so that a change just after the look is not missed
                if condition():
                    return True
                if (left := deadline - perf_counter()) <= 0:
                    return False
                bell.get(True, min(left, longest))
            except Empty:
                pass
            finally:
                self.discard(bell)


class Request(Generic[T]):
    """A call that runs at most once, on whichever thread gets to it first."""

    hand_over: Callable[[], None]
    """Starts it. No interrupt can come between the start of a `finally` block and this."""

    def __init__(self, call: Callable[[], T], shield: Shield) -> None:
        self._call = [call]
        self._shield = shield
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self._sleepers = Sleepers()

    def run(self) -> None:
        try:
            call = self._call.pop()
        except IndexError:
            return
        try:
            self._outcome.append((call(), None))
        except BaseException as error:
            self._outcome.append((None, error))
        del call
        self._sleepers.wake()

    def result(self) -> T:
        """Wait for it, and return or raise what it did."""
        del self.hand_over  # it refers to this request
        if not self._shield.serving:
            self.run()
        if not self._outcome:
            self._sleepers.sleep_until(self._outcome.__len__)
        result, error = self._outcome.pop()
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # or this frame, which is in its traceback, would keep it alive


class Shield:
    """One accelerator's thread for the main thread's requests. Other threads do their own.

    The thread also calls `on_drop` if `owner` is dropped. A finaliser could not do that safely,
    since Python prints and ignores an interrupt that lands in one.
    """

    def __init__(self, owner: object, works_for: object, on_drop: Callable[[], None]) -> None:
        self._requests: SimpleQueue[object] = SimpleQueue()
        self._owner = weakref.ref(owner, self._requests.put)
        self._pid: int | None = os.getpid()
        launch = Request(partial(self._start_thread, works_for, on_drop), self)
        launch.hand_over = partial(_thread.start_new_thread, launch.run, ())  # type: ignore[assignment]
        launch.hand_over()
        launch.result()

    @property
    def serving(self) -> bool:
        """Whether the thread is there. It is not after `stop`, nor in a forked child."""
        return self._pid == os.getpid()

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` where no signal can interrupt it, and return or raise what it does."""
        if not (on_main_thread() and self.serving):
            return function(*args)
        request = self.prepare(function, *args)
        request.hand_over()
        return request.result()

    def prepare(self, function: Callable[..., T], *args: object) -> Request[T]:
        """`call` in two steps, for a `finally` block whose clean-up must not be skipped."""
        request = Request(partial(function, *args), self)
        shielded = on_main_thread() and self.serving
        request.hand_over = partial(self._requests.put, request) if shielded else request.run
        return request

    def stop(self) -> None:
        self._requests.put(None)

    def join(self) -> None:
        self._thread.join()

    def _start_thread(self, works_for: object, on_drop: Callable[[], None]) -> None:
        self._thread = start_thread("requests", partial(self._serve, works_for, on_drop))

    def _serve(self, works_for: object, on_drop: Callable[[], None]) -> None:
        here.works_for = works_for
        while isinstance(request := self._requests.get(), Request):
            request.run()
            del request  # it may refer to the owner
        if request is self._owner:
            on_drop()
        self._pid = None
        with contextlib.suppress(Empty):
            while True:
                if isinstance(request := self._requests.get_nowait(), Request):
                    request.run()


_threads: dict[int, threading.Thread] = {}
"""Dropping a `Thread` runs a finaliser in Python, so the main thread must not be the one to."""


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Not for the main thread. The new one is a daemon, since the user's code may never return."""
    thread = threading.Thread(target=target, name=f"vppacc-{name}", daemon=True)
    thread.start()
    for key in list(_threads):
        if getrefcount(_threads.get(key)) == 2:  # the dict's reference, and the argument
            _threads.pop(key, None)
    _threads[id(thread)] = thread
    return thread

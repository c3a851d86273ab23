"""Keeping many requests in flight for a thread, which stops waiting when its read is cancelled."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from zarr.core.sync import cleanup_resources, sync

from vppacc._exiting import last_at_exit
from vppacc._threads.context import here
from vppacc._threads.interrupts import TICK_S

T = TypeVar("T")

_MOST_REQUESTS = 64
_MOST_BYTES = 64 << 20


class Request(NamedTuple):
    nbytes: int
    """About the most that its reply has."""
    send: Callable[[], Coroutine[Any, Any, list[Any]]]
    """Gives any number of results, and of further requests."""


def results_of(requests: Iterator[Request]) -> Iterator[Any]:
    """As they arrive. A reply counts against the bounds until the caller has taken it."""
    _keep_loop_until_work_has_stopped()
    loop = sync(_running_loop())
    further: deque[Request] = deque()
    sent: dict[Future[list[Any]], int] = {}
    arrived: SimpleQueue[Future[list[Any]]] = SimpleQueue()
    try:
        while True:
            while len(sent) < _MOST_REQUESTS and sum(sent.values()) < _MOST_BYTES:
                if not (request := further.popleft() if further else next(requests, None)):
                    break
                future = asyncio.run_coroutine_threadsafe(request.send(), loop)
                sent[future] = request.nbytes
                future.add_done_callback(arrived.put)
            if not sent:
                return
            del sent[future := _next_of(arrived)]
            try:
                outcomes = future.result()
            finally:
                del future  # or its error would keep this frame, and so the block's memory
            for outcome in outcomes:
                if isinstance(outcome, Request):
                    further.append(outcome)
                else:
                    yield outcome
    finally:
        if not loop.is_closed():  # a generator may be dropped as late as that
            for future in sent:
                future.cancel()


def result_of(send: Callable[[], Coroutine[Any, Any, T]]) -> T:
    async def listed() -> list[T]:
        return [await send()]

    results: list[T] = list(results_of(iter([Request(0, listed)])))
    return results[0]


@functools.cache
def _keep_loop_until_work_has_stopped() -> None:
    """zarr's exit handler may run before ours, and would close the loop under the readers."""

    def close_loop() -> None:
        time.sleep(TICK_S)  # in which the requests that have just been cancelled end
        cleanup_resources()

    atexit.unregister(cleanup_resources)
    last_at_exit(close_loop)


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _next_of(arrived: SimpleQueue[T]) -> T:
    while not here.is_unwanted():
        with contextlib.suppress(Empty):
            return arrived.get(timeout=TICK_S)
    raise CancelledError("The block is no longer wanted.")

"""Waiting for the scheduler, but not for one that has died or frozen.

Dask's blocking calls wait forever for a frozen scheduler, and fail in many ways for a dead one.
So requests run on the client's event loop, and the caller waits here, where both are noticed.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import dask
from dask.utils import parse_timedelta
from distributed import Client

_Answer = TypeVar("_Answer")

_POLL_S = 0.25


class Link:
    """A client's way to its scheduler. Every wait raises `ConnectionError` if that is lost."""

    def __init__(self, client: Client) -> None:
        if client.scheduler is None:
            raise ConnectionError("The client is closed. Connect a new one.")
        self._client = client
        self._loop: asyncio.AbstractEventLoop = cast(Any, client.loop).asyncio_loop
        self._name = f"The scheduler at {client.scheduler.address}"
        self._patience_s = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))

    @property
    def is_up(self) -> bool:
        return bool(self._client.status == "running")

    def check(self) -> None:
        if not self.is_up:
            raise self.lost()

    def lost(self) -> ConnectionError:
        return ConnectionError(f"{self._name} is gone. Start it again, and repeat the run.")

    def start(self, request: Callable[[], Awaitable[_Answer]]) -> Future[_Answer]:
        """Call `request` on the event loop, where the client's methods return awaitables."""

        async def send() -> _Answer:
            return await request()

        self.check()
        return asyncio.run_coroutine_threadsafe(send(), self._loop)

    def ask(self, request: Callable[[], Awaitable[_Answer]]) -> _Answer:
        """Start a request, and wait for its answer."""
        answered: queue.SimpleQueue[Future[_Answer]] = queue.SimpleQueue()
        self.start(request).add_done_callback(answered.put)
        answer = self.take(answered)
        try:
            return answer.result()
        except OSError as error:
            raise self.lost() from error

    def take(self, answers: queue.SimpleQueue[_Answer]) -> _Answer:
        """Wait for an answer, however long it takes, as long as the scheduler replies to pings."""
        ping: Future[Any] | None = None
        # Polls are counted, since a clock would also count the time that this process is suspended.
        unanswered_polls = 0
        while True:
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=_POLL_S)
            self.check()
            if ping is None or ping.done():
                ping, unanswered_polls = self.start(self._client.nthreads), 0
            else:
                unanswered_polls += 1
            if unanswered_polls * _POLL_S >= self._patience_s:
                raise ConnectionError(
                    f"{self._name} has not answered for {self._patience_s:g} s. If it is only "
                    "busy, raise Dask's setting distributed.comm.timeouts.connect."
                )

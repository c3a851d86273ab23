"""Waiting under asyncio, which is imported late because most programs do without it."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any


async def until_done(future: concurrent.futures.Future[Any]) -> None:
    """Wait for the future, and cancel it if the waiting task is cancelled.

    `asyncio.wrap_future` will not do. It takes the result outside the awaiting task, whose streams
    must be the ones noted, and it never ends if the work raised `StopIteration`.
    """
    import asyncio

    if not future.done():
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        try:
            await done.wait()
        except asyncio.CancelledError:
            future.cancel()
            raise
    if future.cancelled():
        raise asyncio.CancelledError


async def call_on_thread(
    call: Callable[[], object], cut_short: Callable[[BaseException], object]
) -> None:
    """Make a call that blocks. If the task is cancelled, `cut_short` makes that call end sooner.

    The threads are not the loop's own, which might all be waiting for what the call is to end.
    """
    import asyncio

    threads = concurrent.futures.ThreadPoolExecutor(2, "vppacc-async")
    calling = asyncio.wrap_future(threads.submit(call))
    try:
        await asyncio.shield(calling)
    except asyncio.CancelledError as cause:
        cutting = asyncio.wrap_future(threads.submit(cut_short, cause))
        await asyncio.shield(asyncio.gather(calling, cutting, return_exceptions=True))
        raise
    finally:
        threads.shutdown(wait=False)

"""Lending idle cores to one long task, such as decoding a block that nothing else follows."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from vppacc._threads.context import here

Item = TypeVar("Item")

_CORES = len(os.sched_getaffinity(0))
_busy: dict[object, int] = {}
"""The number of threads in each call of `share_out`."""
os.register_at_fork(after_in_child=_busy.clear)


def share_out(work: Callable[[Item], object], items: Iterator[Item], most_threads: int) -> None:
    """Call `work` for each item, on this thread and on one more for each core that is idle now.

    It returns, or raises an error of `work` or of `items`, only when all those calls have ended.
    """
    lock, has_ended = threading.Lock(), False

    def take_turns() -> None:
        nonlocal has_ended
        try:
            while not has_ended:
                with lock:
                    if (item := next(items, None)) is None:
                        return
                work(item)
        finally:
            has_ended = True

    helpers = max(0, min(most_threads, _CORES - sum(_busy.copy().values())) - 1)
    try:
        _busy[lock] = 1 + helpers
        if not helpers:
            return take_turns()
        inherited = here, "is_unwanted", here.is_unwanted
        with ThreadPoolExecutor(helpers, "vppacc-helper", setattr, inherited) as pool:
            futures = [pool.submit(take_turns) for _ in range(helpers)]
            take_turns()
        for future in futures:
            future.result()
    finally:
        _busy.pop(lock, None)

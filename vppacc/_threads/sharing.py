"""Lending idle cores to one long task, such as decoding a block that nothing else follows."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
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
    lock, is_unwanted = threading.Lock(), here.is_unwanted
    errors: list[BaseException] = []
    has_ended = False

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

    def help_out() -> None:
        here.is_unwanted = is_unwanted
        try:
            take_turns()
        except BaseException as error:
            errors.append(error)

    helpers: list[threading.Thread] = []
    try:
        _busy[lock] = count = max(1, min(most_threads, _CORES - sum(_busy.copy().values())))
        # An executor would refuse work once the main thread has ended, and so may Python a thread.
        with contextlib.suppress(RuntimeError):
            for _ in range(count - 1):
                (helper := threading.Thread(target=help_out, name="vppacc-helper")).start()
                helpers.append(helper)
        take_turns()
    finally:
        has_ended = True
        for helper in helpers:
            helper.join()
        _busy.pop(lock, None)
    if errors:
        del errors[1:]
        raise errors.pop()

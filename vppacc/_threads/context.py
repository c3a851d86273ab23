"""Where the calling thread is: in a body, on one of the runtime's own threads, or outside."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any


class _Here(threading.local):
    # The first two are of classes that are built on this module, so they have no type here.
    scope: Any = None
    """The innermost body. Bodies nest when a send body receives from another accelerator."""
    unit: Any = None
    """On a compute unit's thread, that unit."""
    works_for: object = None
    """On a thread that an engine needs in order to make progress, that engine."""
    is_unwanted: Callable[[], bool] = bool
    """On a reader's thread, whether its read has been cancelled. A long wait should ask."""


here = _Here()


class Stopwatch:
    """How long a thread has been in a body, not counting its waits for the pipeline."""

    __slots__ = ("outer", "since", "waited")

    def __init__(self) -> None:
        self.outer: Any = here.scope
        self.since = math.inf
        """When the body began, or last came back from the pipeline. Infinite while it is away."""
        self.waited = 0.0


def enclosing_scopes() -> list[Any]:
    """The bodies that this thread is in, innermost first."""
    scopes = []
    scope = here.scope
    while scope:
        scopes.append(scope)
        scope = scope.outer
    return scopes


@contextlib.contextmanager
def waiting_on_pipeline() -> Iterator[None]:
    """Around a body's wait for the runtime, in which it counts as neither busy nor blocked."""
    stopwatches: list[Stopwatch] = enclosing_scopes()
    start = perf_counter()
    for stopwatch in stopwatches:
        stopwatch.since = math.inf
    try:
        yield
    finally:
        end = perf_counter()
        for stopwatch in stopwatches:
            stopwatch.since = end
            stopwatch.waited += end - start

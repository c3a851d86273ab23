"""Where the calling thread is: in a body, in a kernel, or outside the pipeline."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration
    from vppacc._runtime.lane import ComputeUnit
    from vppacc._runtime.run import Run


class Post:
    """A thread's stay in code that may block for ever: a body, a callback, a write to a pipe.

    While it is there it holds its iteration. A run that is stopping may take that hold away.
    """

    __slots__ = ("iteration", "on_abandon", "outer", "run", "since", "stage", "thread", "waited")

    def __init__(self, run: Run, stage: str, on_abandon: Callable[[], None] | None = None) -> None:
        self.run = run
        self.stage = stage
        self.on_abandon = on_abandon
        self.outer = here.post
        self.thread = threading.current_thread()
        self.iteration: Iteration | None = None
        self.since = math.inf
        self.waited = 0.0

    def __enter__(self) -> Post:
        here.post = self
        self.run.posts.add(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        here.post = self.outer
        self.run.posts.discard(self)


class _Here(threading.local):
    post: Post | None = None
    """The innermost body. They nest when a send body receives from another accelerator."""
    unit: ComputeUnit | None = None
    works_for: object = None
    """On a compute unit, reader or writer: the accelerator's core."""


here = _Here()


def enclosing_posts() -> Iterator[Post]:
    post = here.post
    while post:
        yield post
        post = post.outer


@contextlib.contextmanager
def waiting_on_pipeline() -> Iterator[None]:
    """A body that waits for the runtime itself is neither busy nor blocked."""
    posts = list(enclosing_posts())
    start = perf_counter()
    for post in posts:
        post.since = math.inf
    try:
        yield
    finally:
        end = perf_counter()
        for post in posts:
            post.since = end
            post.waited += end - start

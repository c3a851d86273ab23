"""The loops that call the user's code: the send body, the sync callback and the receive body."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from vppacc._errors import UsageError
from vppacc._runtime import tying
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.meters import Meter
from vppacc._runtime.run import TICK_S, Run
from vppacc._runtime.scope import Post, enclosing_posts, waiting_on_pipeline
from vppacc._runtime.workers import start_thread
from vppacc._trace.ranges import ranged

NO_MORE_ITEMS = object()
"""From a send step: it did not call the body, so this was no iteration."""


def each(items: Iterator[Any], body: Callable[[Any], object]) -> Callable[[], object]:
    """`send_each` as a body for `send_while`."""

    def step() -> object:
        for item in items:
            body(item)
            return True
        return NO_MORE_ITEMS

    return step


def start(run: Run, stage: str, loop: Callable[[Post], None]) -> None:
    def main() -> None:
        run.core.lanes[0].activate()
        with Post(run, stage, run.end_sending if stage == "send" else None) as post:
            loop(post)

    run.threads[stage] = start_thread(stage, main)


@ranged(lambda post, iteration, *_: (post.stage, iteration.index))
def _call(post: Post, iteration: Iteration, body: Callable[[], object], meter: Meter) -> Any:
    """Call a body for the iteration that the caller holds, or raise `_Stopped`."""
    post.waited = 0.0
    begin = post.since = perf_counter()
    post.iteration = iteration
    try:
        result = body()
    except BaseException as error:
        if post.run.leave(post):
            iteration.fail(error, post.stage)
            iteration.release()
        raise _Stopped from None
    if not post.run.leave(post):
        raise _Stopped
    if result is not NO_MORE_ITEMS:
        meter.add(begin + post.waited, perf_counter(), iteration.index)
    return result


class _Stopped(Exception):
    """The body failed or was abandoned, and its hold on the iteration is gone."""


def send_all(body: Callable[[], object], post: Post) -> None:
    run = post.run
    more: object = True
    try:
        while more is True and (iteration := run.open_iteration()):
            try:
                more = _call(post, iteration, body, run.recorder.send)
            except _Stopped:
                run.recorder.iterations += 1
                break
            try:
                if more is not NO_MORE_ITEMS:
                    more = _close(iteration, more)
            except BaseException as error:
                iteration.fail(error, "send")
            iteration.release()
    finally:
        run.end_sending()


def _close(iteration: Iteration, more: object) -> bool:
    run = iteration.run
    run.recorder.iterations += 1
    if more is not True and not isinstance(more, bool | np.bool_):
        raise UsageError(
            f"The send body returned {more!r}. Return True for another iteration, or False."
        )
    if iteration.jobs:
        if iteration.moves_data:
            tying.settle_unused(iteration)
            if iteration.callback is not None and "sync" not in run.threads:
                start(run, "sync", sync_all)
        run.expect(iteration)
    return bool(more)


def sync_all(post: Post) -> None:
    run = post.run
    while iteration := run.to_sync.take(post, in_order=True):
        iteration.wait_for_transfers()
        try:
            if not iteration.doomed and iteration.callback is not None:
                _call(post, iteration, iteration.callback, run.recorder.sync)
        except _Stopped:
            continue
        iteration.release()


def receive_all(body: Callable[[], object] | None, in_order: bool, post: Post) -> None:
    while iteration := post.run.to_receive.take(post, in_order):
        _receive(post, iteration, body)


def _receive(post: Post, iteration: Iteration, body: Callable[[], object] | None) -> bool:
    """Whether the body was called and returned."""
    iteration.receiving = True
    if iteration.transfers:
        iteration.wait_for_transfers()
    if not iteration.doomed:
        try:
            if body is not None:
                _call(post, iteration, body, post.run.recorder.receive)
        except _Stopped:
            return False
        iteration.received = True
    iteration.release()
    return iteration.received


def receive_one(run: Run, body: Callable[[], object], in_order: bool) -> bool:
    """Receive on the caller's thread. If that is a send body, the two runs are chained."""
    sender = next((post for post in enclosing_posts() if post.stage == "send"), None)
    if sender:
        _chain(run, sender.run)
    raised: list[BaseException] = []
    received = False
    post = Post(run, "receive")
    try:
        # Any other body may wait here for ever, since the end of its run would not end this one.
        with waiting_on_pipeline() if sender else contextlib.nullcontext():
            iteration = _pull(post, in_order)
        if iteration:
            with post:
                received = _receive(post, iteration, partial(_noting_errors, body, raised))
    except BaseException as error:
        post.__exit__()
        run.recover(post, error)
        raise
    if iteration:
        run.last_pull = perf_counter()
        if raised:
            raise raised.pop()
        return received or receive_one(run, body, in_order)  # earlier ones may still be to come
    # Once the run is joined, only the one that it feeds has its error.
    for holder in (run, sender.run) if sender else (run,):
        if run.failure and (failure := holder.error) is not None:
            raise failure
    if run.failure:
        raise UsageError(f"The run of {run.core.name} failed with {run.failure}; see its join.")
    return False


def _noting_errors(body: Callable[[], object], raised: list[BaseException]) -> None:
    try:
        body()
    except BaseException as error:
        raised.append(error)
        raise


def _pull(post: Post, in_order: bool) -> Iteration | None:
    run = post.run
    while True:
        run.last_pull = perf_counter()
        try:
            return run.to_receive.take(post, in_order, TICK_S)
        except queue.Empty:
            run.abandon_blocked()  # this caller may never get as far as `join`


def _chain(producer: Run, consumer: Run) -> None:
    if producer in consumer.producers:
        return
    if producer in chained(consumer, upstream=False):
        raise UsageError("These accelerators would wait for each other. A chain cannot be a loop.")
    producer.consumers.add(consumer)
    consumer.producers.add(producer)
    if consumer.cutoff != float("inf"):
        producer.abort(consumer.error)
    elif (error := producer.error) is not None:
        consumer.inherit(error)
    elif producer.cutoff < 0 and not producer.failure:
        consumer.abort()


def chained(run: Run, upstream: bool = True, downstream: bool = True) -> set[Run]:
    """The run, and all that feed it or are fed by it, however indirectly."""
    found, todo = {run}, [run]
    while todo:
        link = todo.pop()
        neighbours = (link.producers if upstream else set()) | (
            link.consumers if downstream else set()
        )
        todo += neighbours - found
        found |= neighbours
    return found

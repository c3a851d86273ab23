"""Waiting for a run to end, without ever hanging: in `join`, after Ctrl-C, and at exit."""

from __future__ import annotations

import contextlib
import math
import warnings
from time import perf_counter

from vppacc._errors import UsageError
from vppacc._exiting import at_exit
from vppacc._runtime.bodies import chained
from vppacc._runtime.run import GRACE_S, TICK_S, Run, unjoined
from vppacc._runtime.scope import enclosing_posts


def join(run: Run, timeout: float | None) -> BaseException | None:
    """Wait for the end, and return the run's failure."""
    inside = {post.run for post in enclosing_posts()}
    if inside & chained(run, downstream=False):
        raise UsageError("This body would wait for its own run. Call join from outside it.")
    with run.lock:
        run.joiners += 1
    try:
        try:
            _wait(run, timeout, inside)
        except KeyboardInterrupt:
            run.abort()
            _wait(run, None, inside)
            _clear_up(run)
            raise
        _clear_up(run)
        return run.error
    finally:
        with run.lock:
            run.joiners -= 1
            if not run.joiners and run not in unjoined:
                run.error = None


def _wait(run: Run, timeout: float | None, inside: set[Run]) -> None:
    deadline = math.inf if timeout is None else perf_counter() + timeout
    while not run.ended.is_set():
        for link in chained(run):
            link.abandon_blocked()
        # Twice, since a chain may form, or a consumer move on, in the middle of one look.
        if _is_stranded(run, inside) and _is_stranded(run, inside):
            if run.stopping_since is None:
                raise UsageError(_why_stranded(run))
            run.abort()
        remaining = deadline - perf_counter()
        if not run.ended.wait(max(0, min(TICK_S, remaining))) and remaining <= 0:
            raise TimeoutError(f"The run is still going after {timeout} s. Join again, or cancel.")


def _why_stranded(run: Run) -> str:
    if "send" not in run.threads:
        return "Nothing is being sent, so join would wait for ever. Call send_while or send_each."
    return (
        "Nothing receives this run, so join would wait for ever. "
        "Call receive_all first; with no body, it drops the results."
    )


def _is_stranded(run: Run, inside: set[Run]) -> bool:
    """Whether waiting cannot help. The calling thread's own runs will do nothing meanwhile."""
    if "send" not in run.threads:
        return True
    if "receive" in run.threads or run.cutoff < 0:
        return False
    if run.last_pull is not None:
        if not run.to_receive.arrived:
            return False
        receiving = any(post.stage == "receive" for post in list(run.posts))
        if receiving or perf_counter() - run.last_pull < GRACE_S:
            return False
    if run.consumers:
        return not any(_may_pull(consumer, inside) for consumer in list(run.consumers))
    others = unjoined - inside - {run}
    return not any("send" in o.threads and o.sending and not o.sender_waits for o in others)


def _may_pull(consumer: Run, inside: set[Run]) -> bool:
    if consumer in inside or not consumer.sending:
        return False
    return not (consumer.sender_waits and _is_stranded(consumer, inside))


def _clear_up(run: Run) -> None:
    for thread in (*run.threads.values(), *run.readers.threads, *run.writers.threads):
        if thread not in run.abandoned:
            thread.join()
    with run.lock:
        unjoined.discard(run)
        run.producers.clear()
        vars(run).pop("program", None)  # the accelerator keeps its last run; not so in turn
    run.core.trim_caches()


@at_exit
def _stop_at_exit() -> None:
    """Daemon threads would be cut off in mid-write, and a failure would pass unseen."""
    runs = list(unjoined)
    for run in runs:
        run.abort()
    for run in runs:
        with contextlib.suppress(TimeoutError):
            _wait(run, 2 * GRACE_S, set())
    for run in runs:
        failure = "" if run.error is None else f" It had failed with {run.error!r}."
        warnings.warn(
            f"The program ends without joining the run of {run.core.name}, so its results may be "
            f"incomplete.{failure} Call join, or use the accelerator in a with block.",
            RuntimeWarning,
            stacklevel=1,
        )

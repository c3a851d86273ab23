"""Closing an accelerator, with or without an exception on its way out."""

from __future__ import annotations

from collections.abc import Callable

from vppacc._errors import add_note
from vppacc._runtime import joining
from vppacc._runtime.core import Core


def cancel_all(core: Core, cause: BaseException) -> None:
    """End everything early. The run's own failure, if it is another, becomes a note on `cause`."""
    _refuse_new_work(core)
    core.calls.cancel()
    if run := core.current_run():
        run.abort()
        failure = joining.join(run, None)
        if failure is not None and failure is not cause:
            add_note(cause, f"The run of {core.name} had failed too, with {failure!r}.")


def close(core: Core, join: Callable[[], None]) -> None:
    if core.closed or core.is_inherited():
        return
    _refuse_new_work(core)
    try:
        join()
        core.calls.wait_until_idle()
    except BaseException as error:
        cancel_all(core, error)
        core.calls.wait_until_idle()
        raise
    finally:
        core.release()


def _refuse_new_work(core: Core) -> None:
    if not core.is_inherited():  # whose lock may be held for ever
        with core.lock:
            core.closing = True

"""The package's one exit handler. Registered at import, it runs after any that a program adds."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable

_steps: list[Callable[[], None]] = []
_failures: list[str] = []
lost_work: dict[object, Callable[[], str]] = {}
"""Work that has failed or been cut off, and that nobody has asked about. A program that ends so
must not look like a success. Each entry is called at exit, and returns what to say."""
os.register_at_fork(after_in_child=_failures.clear)
os.register_at_fork(after_in_child=lost_work.clear)


def at_exit(step: Callable[[], None]) -> Callable[[], None]:
    _steps.append(step)
    return step


def last_at_exit(step: Callable[[], None]) -> None:
    """For ending something that work needs until the other steps have stopped that work."""
    _steps.insert(0, step)


def fail_exit(message: str) -> None:
    """From a step: say that work was lost, and have the process end with the status 1."""
    _failures.append(message)
    print(f"vppacc: {message}", file=sys.stderr, flush=True)


def _run_steps() -> None:
    while _steps:
        _steps.pop()()
    for message in dict.fromkeys([report() for report in list(lost_work.values())]):
        fail_exit(message)
    lost_work.clear()


@atexit.register
def _at_exit() -> None:
    """Python has chosen its status by now, and `os._exit` would lose what files still buffer.

    So `exit` becomes a handler of the C library's, which runs once Python has ended. Called from
    there, it runs the remaining handlers, and its own status is the one that counts.
    """
    _run_steps()
    if _failures:
        import ctypes  # late, since this module is part of every start

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


@functools.cache
def cover_forked_worker(pid: int) -> None:
    """A child that `multiprocessing` has forked runs that module's finalisers, and no `atexit`."""
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process() and processes.get_start_method(True) != "spawn":
        from multiprocessing import util

        util.Finalize(None, _at_workers_exit, exitpriority=-sys.maxsize)


def _at_workers_exit() -> None:
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        return  # Python waits for the others only later, and they may yet finish their work
    _run_steps()
    if _failures:
        sys.stdout.flush()
        os._exit(1)  # as `multiprocessing` is about to

"""The package's one exit handler. Registered at import, it runs after any that a program adds."""

import atexit
from collections.abc import Callable

_steps: list[Callable[[], None]] = []


def at_exit(step: Callable[[], None]) -> Callable[[], None]:
    _steps.append(step)
    return step


@atexit.register
def _run_steps() -> None:
    while _steps:
        _steps.pop()()

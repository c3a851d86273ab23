"""NVTX ranges, for a profiler such as Nsight Systems.

A range cannot be dated back, so it covers the host's call. For a copy or a kernel that is the
call which queues the work, and the profiler projects the range onto the device's own times.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A profiler attaches through this variable. Without one, NVTX would ignore every call.
_PROFILED = bool(os.environ.get("NVTX_INJECTION64_PATH") and importlib.util.find_spec("nvtx"))


def ranged(
    describe: Callable[..., tuple[str, int]],
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make each call a range. `describe` gives its stage and iteration, from the same arguments.

    With no profiler attached, the function is left as it is.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not _PROFILED:
            return function
        import nvtx

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            stage, index = describe(*args, **kwargs)
            with nvtx.annotate(stage, domain="vppacc", payload=index):
                return function(*args, **kwargs)

        return call

    return decorate

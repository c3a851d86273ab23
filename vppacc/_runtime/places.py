"""The rules about where each call may come from."""

from __future__ import annotations

from typing import overload

from vppacc._errors import UsageError
from vppacc._runtime.core import Core
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import ComputeUnit
from vppacc._runtime.scope import enclosing_posts, here

_PLACES = {"send": "send body", "sync": "sync callback", "receive": "receive body"}


def held_by(core: Core, stages: str, call: str) -> Iteration:
    """The iteration of the body that is making `call`, which must be of one of `stages`."""
    post = here.post
    while post and post.run.core is not core:
        post = post.outer
    if post is None or post.stage not in stages:
        places = " or ".join(_PLACES[stage] for stage in stages.split())
        raise UsageError(f"{call} works only in this accelerator's {places}. Call it there.")
    if (iteration := post.iteration) is None:
        raise post.run.abandonment()
    return iteration


@overload
def unit_of(core: Core) -> ComputeUnit | None: ...
@overload
def unit_of(core: Core, needed_for: str) -> ComputeUnit: ...
def unit_of(core: Core, needed_for: str | None = None) -> ComputeUnit | None:
    """The unit whose kernel or setup is running on this thread."""
    unit = here.unit
    if unit and unit.lane.core is core:
        return unit
    if needed_for:
        raise UsageError(f"self.{needed_for} belongs to a compute unit. Use it in kernel or setup.")
    return None


def require_outside(core: Core, call: str) -> None:
    """Refuse a call that would wait for the very thread that makes it."""
    in_body = any(post.run.core is core for post in enclosing_posts())
    if in_body or here.works_for is core or unit_of(core):
        raise UsageError(
            f"{call} cannot come from this accelerator's own bodies, callbacks or kernel: "
            "it would wait for itself. Call it from outside; to stop from inside, use cancel."
        )

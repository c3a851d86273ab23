"""Which routes a pool's file transfers may take on a device."""

from __future__ import annotations

from vppacc._files import gds
from vppacc._files.moving import Part
from vppacc._files.routes import PLAIN, Route, Routing
from vppacc._runtime.lane import Lane
from vppacc._runtime.meters import Recorder
from vppacc._runtime.pools import BufferPool, FileMode

_WORTH_GOING_DIRECT = 64 << 10
"""A smaller range is quicker through the page cache than waiting for the disk."""


def routing_for(pool: BufferPool, lane: Lane, nbytes: int) -> Routing:
    least = pool._least_route
    if pool._file_mode is not FileMode.p2p or (nbytes < _WORTH_GOING_DIRECT and not least):
        return PLAIN
    try_gds = lane.backend.kind == "cuda" and (least is Route.gds or gds.kernel_driver_is_loaded())
    return Routing(Route.gds if try_gds else Route.direct, least)


def count_routes(recorder: Recorder, parts: list[Part]) -> None:
    for part in parts:
        recorder.add_route(part.route.name, part.nbytes)

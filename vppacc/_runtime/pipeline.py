"""What the meters, the advice and a trace need to know about an accelerator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vppacc._trace.recording import follow_environment
from vppacc._trace.records import Subject

if TYPE_CHECKING:
    from vppacc._runtime.lane import Lane


class Pipeline(NamedTuple):
    subject: Subject
    links: int
    units: int
    depth: int
    cores: int | None
    """How many the kernels share, if they run on the host."""

    def width(self, stage: str) -> int:
        """In how many places at once the stage must work to be full."""
        return {"upload": self.links, "kernel": self.units, "download": self.links}.get(stage, 1)

    def note_memory(self, lane: Lane) -> None:
        """Under the core's lock: tell the open traces what the lane holds now."""
        self.subject.note_memory(lane.device.name, lane.charged)


def describe(name: str, lanes: Sequence[Lane], depth: int) -> Pipeline:
    """Introduce a new accelerator. The first one starts the trace that `VPPACC_TRACE` asks for."""
    follow_environment()
    devices = [lane.device for lane in lanes]
    streams = {}
    for lane in lanes:
        streams[id(lane.upload)] = streams[id(lane.download)] = lane.device.name
        for number, unit in enumerate(lane.units):
            streams[id(unit.stream)] = f"{lane.device} unit {number}"
    where = ", ".join(f"{device} ({device.model})" for device in devices)
    on_host = all(device.kind != "cuda" for device in devices)
    return Pipeline(
        subject=Subject(f"{name} on {where}", streams),
        links=len(lanes),
        units=sum(len(lane.units) for lane in lanes),
        depth=depth,
        cores=devices[0].processors if on_host else None,
    )

"""The line of advice in `stats()`: the first rule whose evidence is there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from vppacc._stats.snapshot import Stats

_FULL = 0.85
_BUSY = 0.6
_FEW_ITERATIONS = 4
_SHORT_ITERATION_S = 200e-6  # the runtime's own tens of microseconds are a large part of this
_SMALL_COPY = 1 << 20  # below this, a copy's latency is a large part of its time
_MOSTLY = 0.5

_BODIES = {"send": "send body", "sync": "sync callback", "receive": "receive body"}
_INSTEAD_OF_WAITING = {
    "send": "let file_buf do its reading, or fetch ahead on other threads",
    "sync": "let sync_output_to_file do its writing, and leave the rest to the receive body",
    "receive": "let file_buf do its writing, or hand its work to other threads",
}


class Layout(NamedTuple):
    """How much an accelerator can do at once."""

    links: int
    units: int
    depth: int
    cores: int | None
    """How many the kernels share, if they run on the host."""
    memory_limit: int | None = None

    def width(self, stage: str) -> int:
        """In how many places at once the stage must work to be full."""
        return {"upload": self.links, "kernel": self.units, "download": self.links}.get(stage, 1)


class Effort(NamedTuple):
    """What is known about a stage beyond its `StageStats`."""

    spans: int
    computing: float | None
    """The share of its busy time that its threads spent on a core, if that was sampled."""


def advise(
    stats: Stats, efforts: Mapping[str, Effort], layout: Layout, waited_for_memory: bool
) -> str:
    slowest = stats.bottleneck
    if slowest is None or not stats.jobs:
        return ""
    effort, utilization = efforts[slowest], stats.stages[slowest].utilization
    if slowest in ("upload", "download") and utilization >= _FULL:
        return _about_link(slowest, stats.stages[slowest].bytes / effort.spans)
    if min(stats.iterations, stats.jobs) < _FEW_ITERATIONS:
        return "So few iterations can hardly overlap: if there is more to do, send more of them."
    if (period := stats.seconds / stats.iterations) < _SHORT_ITERATION_S:
        return f"An iteration takes {period * 1e6:.0f} us, so overheads count: use larger batches."
    if limit := _about_limits(stats, slowest, layout.depth, waited_for_memory):
        return limit
    if utilization < _BUSY:
        return "No stage is full: the run waits for its caller, or for the accelerator it follows."
    if slowest == "kernel":
        return _about_kernel(stats, effort, layout)
    if slowest == "send" and _keeps_allocating(stats):
        return "Most iterations allocate memory: give pools a capacity, or keep fewer results."
    if slowest in _BODIES:
        return _about_body(slowest, effort)
    if slowest in ("read", "write"):
        return _about_storage(slowest, stats)
    return _about_link(slowest, stats.stages[slowest].bytes / effort.spans)


def _about_limits(stats: Stats, slowest: str, depth: int, waited_for_memory: bool) -> str | None:
    """Whether the slowest stage is kept waiting because too few iterations may be alive."""
    if stats.stages[slowest].utilization >= _FULL:
        return None
    if stats.overlap >= _MOSTLY * depth:
        return f"No stage is full, but the {depth} places mostly are: raise depth."
    if waited_for_memory:
        return "No stage is full, but the memory is: raise memory_limit, or use smaller batches."
    return None


def _keeps_allocating(stats: Stats) -> bool:
    return stats.system_allocations > _MOSTLY * stats.iterations and stats.peak_bytes > _SMALL_COPY


def _about_link(stage: str, mean_bytes: float) -> str:
    if mean_bytes < _SMALL_COPY:
        return f"The {stage}s average {mean_bytes / 1e3:,.0f} kB, too little: use larger batches."
    return f"The link limits the {stage}s: move fewer bytes, or add a device."


def _about_kernel(stats: Stats, effort: Effort, layout: Layout) -> str:
    computing = effort.computing or 0.0
    if layout.cores is None:
        if computing > _MOSTLY:
            return "The GPU waits for the kernel's Python: use larger batches, or fewer launches."
        return "The kernel is the limit: raise ncu if a job leaves the GPU room, or add a device."
    at_once = stats.stages["kernel"].seconds / stats.seconds
    cores_used = at_once * computing
    if layout.cores > 1 and at_once > 1.5 and 0.7 < cores_used < 1.15:
        return (
            f"{layout.units} units use one core between them, as if the kernel holds the GIL: "
            "give its loops to NumPy or a vpp.Kernel."
        )
    if layout.units >= layout.cores and cores_used > _MOSTLY * layout.cores:
        return "The kernel keeps the cores busy: make it cheaper, or use a GPU."
    return "Every unit is busy, and there are cores to spare: raise ncu."


def _about_body(stage: str, effort: Effort) -> str:
    body = _BODIES[stage]
    if effort.computing is None:
        return f"The {body} is the limit: do less in it."
    if effort.computing > _MOSTLY:
        return (
            f"The {body} computes on one thread, and its Python holds the GIL: "
            "move that work into the kernel."
        )
    return f"The {body} mostly waits: {_INSTEAD_OF_WAITING[stage]}."


def _about_storage(stage: str, stats: Stats) -> str:
    if not stats.stages[stage].bytes:
        return "Copying borrowed arrays is the limit: work in buffers from alloc_buf instead."
    verb = "Reading" if stage == "read" else "Writing"
    if "plain" in stats.routes:
        return f"{verb} is the limit: use faster storage, or try vpp.p2p for files not in memory."
    return f"{verb} is the limit: use faster storage, or {stage} fewer bytes."

"""The snapshot that `stats()` returns, and its table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class StageStats:
    """What one stage did. See `Stats.stages`.

    Attributes:
        seconds: Its busy time, added up over everything that works on it at once.
        bytes: What it moved.
        utilization: The share of the run in which it could have done no more, from 0 to 1.
        bytes_per_second: Its speed while any of it was at work.
    """

    seconds: float
    bytes: int
    utilization: float
    bytes_per_second: float


@dataclass(frozen=True)
class Stats:
    """A snapshot of a run, from `VPP_ACC.stats`. It prints as a table that names the slowest stage.

    Attributes:
        seconds: How long the run has lasted.
        iterations: How many times the send body was called, or how many calls were submitted.
        jobs: How many times the kernel has run.
        system_allocations: How many buffers no cache could serve. It stops growing once warm.
        peak_bytes: The most that counted against `memory_limit` on one device.
        stages: By name: send, read, upload, kernel, sync, download, write and receive.
        routes: The bytes of files that went by each route that ran: "gds", "direct" or "plain".
        advice: What is likeliest to make the run faster. The wording may change.
        units: How many compute units the accelerator has, on all its devices.
        memory_limit: The accelerator's, in bytes, or `None`.

    Example:
        >>> table = str(acc.stats())
        >>> link_speed = acc.stats().stages["upload"].bytes_per_second
    """

    seconds: float
    iterations: int
    jobs: int
    system_allocations: int
    peak_bytes: int
    stages: Mapping[str, StageStats]
    routes: Mapping[str, int]
    advice: str = ""
    units: int = 1
    memory_limit: int | None = None

    @property
    def bytes_to_device(self) -> int:
        """What crossed the link to the devices. On `cpu` nothing does."""
        return self.stages["upload"].bytes

    @property
    def bytes_to_host(self) -> int:
        """What crossed the link to the host."""
        return self.stages["download"].bytes

    @property
    def bytes_read(self) -> int:
        """What was read from files."""
        return self.stages["read"].bytes

    @property
    def bytes_written(self) -> int:
        """What was written to files."""
        return self.stages["write"].bytes

    @property
    def overlap(self) -> float:
        """The stages' busy time over the run's time: how much went on at once, on average."""
        busy = sum(stage.seconds for stage in self.stages.values())
        return busy / self.seconds if self.seconds else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The stage that was busy for most of the run, or `None` if none has run."""
        slowest = max(self.stages, key=lambda name: self.stages[name].utilization)
        return slowest if self.stages[slowest].seconds else None

    def __str__(self) -> str:
        lines = [
            f"{self.iterations:,} iterations and {self.jobs:,} jobs in {self.seconds:.3f} s",
            f"{'stage':<9}{'busy s':>9}{'busy':>7}{'MB':>12}{'GB/s':>9}",
        ]
        for name, stage in self.stages.items():
            line = f"{name:<9}{stage.seconds:>9.3f}{stage.utilization:>7.0%}"
            if stage.bytes:
                line += f"{stage.bytes / 1e6:>12,.1f}"
            if stage.bytes_per_second:
                line += f"{stage.bytes_per_second / 1e9:>9.2f}"
            lines.append(line)
        if self.routes:
            routes = (f"{route} {nbytes / 1e6:,.1f} MB" for route, nbytes in self.routes.items())
            lines.append(f"file routes: {', '.join(routes)}")
        lines.append(f"overlap: {self.overlap:.2f} seconds of work per second")
        lines.append(f"slowest stage: {self.bottleneck or 'none'}")
        if self.advice:
            lines.append(f"advice: {self.advice}")
        return "\n".join(lines)

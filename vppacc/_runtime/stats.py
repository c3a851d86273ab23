"""The snapshot that `stats()` returns, and its table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class StageStats:
    """What one stage did."""

    seconds: float
    """Its busy time, added up over everything that works on it at once."""
    bytes: int
    utilization: float
    """The share of the run in which it could have done no more, from 0 to 1."""
    bytes_per_second: float
    """Its speed while any of it was at work."""


@dataclass(frozen=True)
class Stats:
    """A snapshot of a run. It prints as a table that names the slowest stage."""

    seconds: float
    iterations: int
    jobs: int
    system_allocations: int
    peak_bytes: int
    stages: Mapping[str, StageStats]
    routes: Mapping[str, int]
    """The bytes of files that went by each route that ran: "gds", "direct" or "plain"."""
    advice: str = ""
    """What is likeliest to make the run faster. The wording may change."""

    @property
    def bytes_to_device(self) -> int:
        return self.stages["upload"].bytes

    @property
    def bytes_to_host(self) -> int:
        return self.stages["download"].bytes

    @property
    def bytes_read(self) -> int:
        return self.stages["read"].bytes

    @property
    def bytes_written(self) -> int:
        return self.stages["write"].bytes

    @property
    def overlap(self) -> float:
        """The stages' busy time over the run's time: how much went on at once, on average."""
        busy = sum(stage.seconds for stage in self.stages.values())
        return busy / self.seconds if self.seconds else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The stage that was busy for most of the run."""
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

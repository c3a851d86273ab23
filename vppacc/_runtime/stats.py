"""Measuring each stage of a run, and the snapshot that `stats()` returns."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

STAGES = ("send", "read", "upload", "kernel", "sync", "download", "write", "receive")


@dataclass(frozen=True)
class StageStats:
    """What one stage did."""

    seconds: float
    """Its busy time, added up over everything that works on it at once."""
    bytes: int
    utilization: float
    """The share of the run in which it could have done no more, from 0 to 1."""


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
            if stage.bytes and stage.seconds:
                line += f"{stage.bytes / 1e6:>12,.1f}{stage.bytes / stage.seconds / 1e9:>9.2f}"
            lines.append(line)
        if self.routes:
            routes = (f"{route} {nbytes / 1e6:,.1f} MB" for route, nbytes in self.routes.items())
            lines.append(f"file routes: {', '.join(routes)}")
        lines.append(f"slowest stage: {self.bottleneck or 'none'}")
        return "\n".join(lines)


class Meter:
    """Adds up the spans of one stage."""

    __slots__ = ("_covered", "_last_end", "_lock", "bytes", "count", "seconds", "stage")

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.count = self.bytes = 0
        self.seconds = self._covered = self._last_end = 0.0
        self._lock = threading.Lock()

    def add(self, start: float, end: float, index: int, nbytes: int = 0) -> None:
        """Count a span of iteration `index`."""
        with self._lock:
            self.count += 1
            self.bytes += nbytes
            self.seconds += end - start
            if end > self._last_end:
                self._covered += end - (start if start > self._last_end else self._last_end)
                self._last_end = end

    def add_bytes(self, nbytes: int) -> None:
        with self._lock:
            self.bytes += nbytes

    def snapshot(self, elapsed: float, units: int | None) -> StageStats:
        """A stage of several `units` is full when all are busy; any other, when it is at all."""
        busy = self.seconds / units if units else self._covered
        return StageStats(self.seconds, self.bytes, min(1.0, busy / elapsed) if elapsed else 0.0)


class Recorder:
    """The counters of one run, or of the submitted calls between two runs."""

    def __init__(self, units: int) -> None:
        self._units = units
        self._meters = [Meter(stage) for stage in STAGES]
        self.send, self.read, self.upload, self.kernel = self._meters[:4]
        self.sync, self.download, self.write, self.receive = self._meters[4:]
        self.iterations = self.system_allocations = self.peak_bytes = 0
        self.start = perf_counter()
        self.end: float | None = None
        self._routes: Counter[str] = Counter()
        self._routes_lock = threading.Lock()

    def add_route(self, route: str, nbytes: int) -> None:
        """Count bytes that were read or written by `route`: "gds", "direct" or "plain"."""
        with self._routes_lock:
            self._routes[route] += nbytes

    def snapshot(self) -> Stats:
        elapsed = (self.end or perf_counter()) - self.start
        stages = {
            meter.stage: meter.snapshot(elapsed, self._units if meter is self.kernel else None)
            for meter in self._meters
        }
        with self._routes_lock:
            routes = dict(+self._routes)
        return Stats(
            seconds=elapsed,
            iterations=self.iterations,
            jobs=self.kernel.count,
            system_allocations=self.system_allocations,
            peak_bytes=self.peak_bytes,
            stages=stages,
            routes=routes,
        )

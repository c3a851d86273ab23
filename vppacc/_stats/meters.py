"""Measuring each stage of a run."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections import Counter
from time import perf_counter, thread_time
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc._stats.advice import Effort, Layout, advise
from vppacc._stats.snapshot import StageStats, Stats
from vppacc._trace.records import STAGES, Subject, listeners

Times: TypeAlias = NDArray[np.float64]

_USER_STAGES = ("send", "kernel", "sync", "receive")
_WORTH_A_CLOCK_S = 200e-6  # reading a thread's processor time is a system call
_BATCH = 2048
_ALWAYS_TIMED = 8  # the first spans of a stage on a device, so that a short run is exact
_SHORT_SPAN_S = 500e-6  # timing a span on a GPU takes three calls, which is little beside this
_UNTIMED_PER_SAMPLE = 127
_KEPT_STRETCHES = 64  # a span that is reported late can still fill the gaps between this many


class _ThreadClock(threading.local):
    last: float | None = None


_clock = _ThreadClock()


class Meter:
    """Adds up the spans of one stage.

    `add` is on every iteration's path, so it takes no lock: it appends, which is atomic, and
    the sums are brought up to date a batch at a time.
    """

    def __init__(self, stage: str, subject: Subject) -> None:
        self.stage = stage
        self._subject = subject
        self._clocked_from = _WORTH_A_CLOCK_S if stage in _USER_STAGES else math.inf
        self._times: list[float] = []
        """Start, end, start, end and so on, of the spans that are not yet in the sums."""
        self._sizes: list[int] = []
        self._lock = threading.Lock()
        self._count = self._bytes = 0
        self._seconds = self._active = 0.0
        self._stretches: list[float] = []
        """Likewise, of the latest stretches in which the stage was at work without a break."""
        self._clocked = self._computed = 0.0
        self._guesses: list[float] = []
        """Seconds, bytes, seconds, bytes and so on, of the untimed spans that are not yet in."""
        self._timed = self._guessed = 0
        self._sample_s, self._sample_bytes = 0.0, 0
        """Of the last span that was timed on a device."""
        self._untimed_left = 0

    def add(
        self, start: float, end: float, index: int, nbytes: int = 0, stream: object = None
    ) -> None:
        """Count a span of iteration `index`, which ran on `stream` or else on this thread."""
        times = self._times
        times += start, end
        if nbytes:
            self._sizes.append(nbytes)
        if end - start > self._clocked_from:
            self._read_clock(end - start)
        if len(times) > _BATCH:
            self._add_up()
        if listeners:
            self._subject.note_span(self.stage, start, end, index, nbytes, stream)

    def guess(self, nbytes: int = 0) -> float | None:
        """The likely seconds of a span that is about to start on a device, or `None` to time it.

        Timing costs the host more than a short copy or kernel does. So while spans are short and no
        trace is on, only one in so many is timed, and the others are taken to be like it.
        """
        sample_bytes = self._sample_bytes
        if self._untimed_left <= 0 or nbytes > 2 * sample_bytes or listeners:
            self._untimed_left = 0
            return None
        self._untimed_left -= 1
        return self._sample_s * nbytes / sample_bytes if nbytes else self._sample_s

    def add_timed(self, start: float, end: float, index: int, nbytes: int, stream: object) -> None:
        """Count a span that was timed on a device."""
        self._timed += 1
        self._sample_s, self._sample_bytes = end - start, nbytes
        is_typical = self._timed >= _ALWAYS_TIMED and end - start < _SHORT_SPAN_S
        self._untimed_left = _UNTIMED_PER_SAMPLE if is_typical else 0
        self.add(start, end, index, nbytes, stream)

    def add_guess(self, seconds: float, nbytes: int = 0) -> None:
        """Count a span that was not timed."""
        guesses = self._guesses
        guesses += seconds, nbytes
        if len(guesses) > _BATCH:
            self._add_up()

    def note_host_time(self, seconds: float) -> None:
        """The host saw an untimed span take at most this long. If that is long, time the next."""
        if seconds > _SHORT_SPAN_S:
            self._untimed_left = 0

    def add_bytes(self, nbytes: int) -> None:
        """Count bytes that came with no span of their own."""
        with self._lock:
            self._bytes += nbytes
        if listeners:
            self._subject.note_copied(nbytes)

    def snapshot(self, elapsed: float, width: int) -> tuple[StageStats, Effort]:
        """A stage is full while it works in `width` places at once."""
        self._add_up()
        with self._lock:
            # Guessed spans are added up as if none overlapped, which can exceed the run's time.
            active = min(self._active, elapsed) if self._guessed else self._active
            utilization = min(1.0, min(active, self._seconds / width) / elapsed) if elapsed else 0.0
            speed = self._bytes / active if active else 0.0
            computing = self._computed / self._clocked if self._clocked else None
            stats = StageStats(self._seconds, self._bytes, utilization, speed)
            return stats, Effort(self._count, computing)

    def _read_clock(self, seconds: float) -> None:
        """Between spans a thread only waits, so what it has used since the last is this one's."""
        last, now = _clock.last, thread_time()
        _clock.last = now
        if last is not None:
            with self._lock:
                self._clocked += seconds
                self._computed += min(now - last, seconds)

    def _add_up(self) -> None:
        with self._lock:
            times, sizes, guesses = self._times.copy(), self._sizes.copy(), self._guesses.copy()
            seconds = active = sum(guesses[::2], 0.0)
            latest = self._stretches
            if times:
                known = np.array(latest)
                spans = np.fromiter(times, float, len(times))
                stretches = _union(np.concatenate([known, spans]))
                seconds += _length(spans)
                active += _length(stretches) - _length(known)
                latest = stretches[-2 * _KEPT_STRETCHES :].tolist()
            timed, sized, guessed = len(times), len(sizes), len(guesses)
            nbytes = sum(sizes) + int(sum(guesses[1::2]))
            # There is no call from here on, so Ctrl-C cannot leave the sums half changed.
            del self._times[:timed], self._sizes[:sized], self._guesses[:guessed]
            self._count += (timed + guessed) // 2
            self._guessed += guessed
            self._bytes += nbytes
            self._seconds += seconds
            self._active += active
            self._stretches = latest


def _length(times: Times) -> float:
    return float((times[1::2] - times[::2]).sum())


def _union(times: Times) -> Times:
    starts, ends = np.sort(times[::2], kind="stable"), np.sort(times[1::2], kind="stable")
    gaps = starts[1:] > ends[:-1]
    return np.column_stack([starts[np.r_[True, gaps]], ends[np.r_[gaps, True]]]).ravel()


class Recorder:
    """The counters of one run, or of the submitted calls between two runs."""

    def __init__(self, subject: Subject, layout: Layout) -> None:
        self._layout = layout
        self._meters = [Meter(stage, subject) for stage in STAGES]
        self.send, self.read, self.upload, self.kernel = self._meters[:4]
        self.sync, self.download, self.write, self.receive = self._meters[4:]
        self.iterations = self.system_allocations = self.peak_bytes = 0
        self.waited_for_memory = False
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
        stages, efforts = {}, {}
        for meter in self._meters:
            width = self._layout.width(meter.stage)
            stages[meter.stage], efforts[meter.stage] = meter.snapshot(elapsed, width)
        with self._routes_lock:
            routes = dict(+self._routes)
        stats = Stats(
            seconds=elapsed,
            iterations=self.iterations,
            jobs=efforts["kernel"].spans,
            system_allocations=self.system_allocations,
            peak_bytes=self.peak_bytes,
            stages=stages,
            routes=routes,
            units=self._layout.units,
            memory_limit=self._layout.memory_limit,
        )
        advice = advise(stats, efforts, self._layout, self.waited_for_memory)
        return dataclasses.replace(stats, advice=advice)

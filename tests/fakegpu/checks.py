"""The two mistakes that laziness alone can hide: a race, and a write to memory in flight."""

from __future__ import annotations

import zlib
from collections import defaultdict, deque
from collections.abc import Callable

from .memory import host_bytes
from .model import Op, Ranges, Stream, overlap

Report = Callable[[str], None]


class RaceDetector:
    """Reports operations that conflict and are not ordered."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._history: defaultdict[Stream, deque[Op]] = defaultdict(deque)

    def check(self, op: Op, oldest_pending: int) -> None:
        """Compare `op`, which has just run, with those that ran before it."""
        for stream, history in list(self._history.items()):
            while history and history[0].seen_at < oldest_pending:  # it can race no more
                history.popleft()
            if not history:
                del self._history[stream]
            for old in reversed(history):
                if old.precedes(op):
                    break
                if old.conflicts_with(op):
                    self._report(f"race: {op} is not ordered with {old}")
        self._history[op.stream].append(op)


class PinnedWatch:
    """Reports pinned memory that the host changes between a copy's call and its execution."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._watched: dict[Op, tuple[Ranges, int]] = {}

    def start(self, op: Op, ranges: Ranges) -> None:
        self._watched[op] = ranges, _checksum(ranges)

    def check(self, op: Op) -> None:
        if op in self._watched:
            ranges, checksum = self._watched.pop(op)
            if _checksum(ranges) != checksum:
                self._report(f"in flight: the host changed the pinned memory of {op}")

    def forget(self, op: Op) -> None:
        self._watched.pop(op, None)

    def excuse(self, written: Ranges) -> None:
        """Stop watching what a stream has written: that is the race detector's to judge."""
        for op in [op for op, (ranges, _) in self._watched.items() if overlap(ranges, written)]:
            del self._watched[op]

    def excuse_all(self) -> None:
        self._watched.clear()


def _checksum(ranges: Ranges) -> int:
    checksum = 0
    for start, end in ranges:
        checksum = zlib.crc32(host_bytes(start, end - start), checksum)
    return checksum

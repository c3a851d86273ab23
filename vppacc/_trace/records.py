"""What the runtime tells the traces that are open."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TypeAlias

STAGES = ("send", "read", "upload", "kernel", "sync", "download", "write", "receive")
MEMORY = "memory"
COPIED = "copied"
"""Bytes that count as downloaded but have no span of their own."""
EPOCH = perf_counter()
"""Time 0 of every trace, so that no span starts before it."""

Record: TypeAlias = tuple[float, float, "Subject", str, str, int, int]
"""The start and end in seconds, the accelerator, the kind (a stage, `MEMORY` or `COPIED`), the
name of the stream, thread or device, the iteration's index, and a number of bytes."""

listeners: list[Callable[[Record], None]] = []
"""One for each open trace. Hot paths test this before they call a `Subject`."""


class Subject:
    """One accelerator, as a trace sees it. `streams` gives each stream's name by its `id`."""

    def __init__(self, title: str, streams: Mapping[int, str]) -> None:
        self.title = title
        self._streams = streams

    def note_span(
        self, stage: str, start: float, end: float, index: int, nbytes: int, stream: object
    ) -> None:
        place = self._streams.get(id(stream)) or threading.current_thread().name
        _publish((start, end, self, stage, place, index, nbytes))

    def note_memory(self, device: str, nbytes: int) -> None:
        now = perf_counter()
        _publish((now, now, self, MEMORY, device, 0, nbytes))

    def note_copied(self, nbytes: int) -> None:
        now = perf_counter()
        _publish((now, now, self, COPIED, "host", 0, nbytes))


def _publish(record: Record) -> None:
    for listener in listeners.copy():  # another thread may close its trace meanwhile
        listener(record)

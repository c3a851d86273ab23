"""A log of CUDA calls, and the questions that a test can ask of it."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from .model import Clock, Op

By = Literal["streams", "thread", "host"]
_ALLOCATIONS = {"malloc", "hostAlloc", "hostRegister"}
_DEVICE_SYNCS = {"deviceSynchronize", "free", "freeHost", "hostUnregister", "ipcCloseMemHandle"}


@dataclass(frozen=True)
class Call:
    name: str
    args: tuple[Any, ...]
    thread: threading.Thread


def _joined(*clocks: Clock) -> Clock:
    result: Clock = {}
    for clock in clocks:
        for stream, count in clock.items():
            result[stream] = max(count, result.get(stream, 0))
    return result


class Recording:
    """What all threads did inside a `with gpu.record()` block, in the order of the calls."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.operations: list[Op] = []
        self._threads: dict[Op, threading.Thread] = {}
        self._clocks: dict[str, dict[Op, Clock]] = {"streams": {}, "thread": {}}
        self._waited: defaultdict[threading.Thread, Clock] = defaultdict(dict)

    @property
    def counts(self) -> Counter[str]:
        return Counter(call.name for call in self.calls)

    @property
    def uploads(self) -> list[Op]:
        return [op for op in self.operations if op.kind == "upload"]

    @property
    def kernels(self) -> list[Op]:
        return [op for op in self.operations if op.kind == "kernel"]

    @property
    def downloads(self) -> list[Op]:
        return [op for op in self.operations if op.kind == "download"]

    @property
    def allocations(self) -> list[Call]:
        return [call for call in self.calls if call.name in _ALLOCATIONS]

    @property
    def device_syncs(self) -> list[Call]:
        return [call for call in self.calls if call.name in _DEVICE_SYNCS]

    @property
    def default_stream_work(self) -> list[Op]:
        return [op for op in self.operations if op.stream.handle == 0]

    @property
    def pageable_copies(self) -> list[Op]:
        return [op for op in self.operations if op.pageable]

    @property
    def stalls(self) -> list[Call | Op]:
        """Everything that would hold up a pipeline on a real GPU."""
        calls = self.allocations + self.device_syncs
        return [*calls, *self.default_stream_work, *self.pageable_copies]

    def thread_of(self, op: Op) -> threading.Thread:
        """The thread that queued `op`."""
        return self._threads[op]

    def ordered(self, first: Op, second: Op, by: By = "streams") -> bool:
        """Whether `first` must end before `second` starts.

        `by="streams"` counts stream order and events alone. `"thread"` adds each wait that a thread
        made before it queued work itself. `"host"` adds every thread's waits, as the race check
        does, and so depends on timing.
        """
        if by == "host":
            return first.precedes(second)
        return first.number <= self._clocks[by][second].get(first.stream, 0)

    def concurrent(self, a: Op, b: Op, by: By = "streams") -> bool:
        """Whether a GPU would be free to run the two at once."""
        return not self.ordered(a, b, by) and not self.ordered(b, a, by)

    def waited(self, thread: threading.Thread, op: Op) -> bool:
        """Whether `thread` itself waited for `op`, or for work ordered after it."""
        return op.number <= self._waited[thread].get(op.stream, 0)

    def hand_offs(self) -> list[tuple[Op, Op]]:
        """The conflicting pairs that are in order only because some other thread waited.

        Each is either a deliberate hand-over between threads, or a missing wait that was lucky.
        """
        touching = [op for op in self.operations if op.reads or op.writes]
        return [
            (first, second)
            for index, second in enumerate(touching)
            for first in touching[:index]
            if first.precedes(second)
            and not self.ordered(first, second, "thread")
            and first.conflicts_with(second)
        ]

    def on_call(self, name: str, args: tuple[Any, ...]) -> None:
        self.calls.append(Call(name, args, threading.current_thread()))

    def on_enqueue(self, op: Op) -> None:
        thread = self._threads[op] = threading.current_thread()
        self.operations.append(op)
        for by, known in (("streams", {}), ("thread", self._waited[thread])):
            earlier = (self._clock(by, other) for other in op.after)
            self._clocks[by][op] = _joined(known, {op.stream: op.number}, *earlier)

    def on_wait(self, op: Op) -> None:
        thread = threading.current_thread()
        self._waited[thread] = _joined(self._waited[thread], self._clock("thread", op))

    def _clock(self, by: str, op: Op) -> Clock:
        return self._clocks[by].get(op, op.clock)  # `op` may be older than the recording

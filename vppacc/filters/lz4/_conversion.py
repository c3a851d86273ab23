"""The files of one `convert_many`: which wait, which are open, and how each ends."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

from vppacc.filters._output import PATH_TYPES, File, atomic_output, identity_of, probe
from vppacc.filters.lz4._format import FrameError


@dataclass(frozen=True)
class Outcome:
    """How one file fared."""

    source: File
    target: File
    bytes_read: int
    bytes_written: int
    error: OSError | FrameError | None = None


class Conversion:
    """One file on its way to another."""

    input: BinaryIO
    output: BinaryIO

    def __init__(self, source: File, target: File) -> None:
        self.source = source
        self.target = target
        self.bytes_read = 0
        self.bytes_written = 0
        self.endings = contextlib.ExitStack()

    def open(self, overwrite: bool, inputs: Iterable[File]) -> None:
        like = None
        if isinstance(self.source, PATH_TYPES):
            # Unbuffered, since a buffered file cannot be closed while a read of it is blocked.
            self.input = self.endings.enter_context(io.FileIO(self.source))
            status = os.fstat(self.input.fileno())
            like = status if stat.S_ISREG(status.st_mode) else None
        else:
            self.input = self.source
        output = atomic_output(self.target, overwrite=overwrite, inputs=inputs, like=like)
        self.output = self.endings.enter_context(output)

    def outcome(self, error: OSError | FrameError | None = None) -> Outcome:
        return Outcome(self.source, self.target, self.bytes_read, self.bytes_written, error)


class Queue:
    def __init__(self, pairs: Iterable[tuple[File, File]], overwrite: bool) -> None:
        self.waiting = deque(pairs)
        self.started: deque[Conversion] = deque()
        self._overwrite = overwrite
        # So that a target is checked against every source in one look-up.
        self._sources = {identity_of(source): source for source, _ in self.waiting}

    def start_next(self) -> Conversion:
        conversion = Conversion(*self.waiting.popleft())
        self.started.append(conversion)
        suspect = self._sources.get(identity_of(conversion.target), conversion.source)
        conversion.open(self._overwrite, inputs=[conversion.source, suspect])
        return conversion

    def next_may_overlap(self, current: Conversion) -> bool:
        """Only what can start over may be under way when another file fails."""
        if not self.waiting:
            return False
        return _can_start_over(current.source, current.target) and _can_start_over(*self.waiting[0])

    def finish_oldest(self) -> Outcome:
        self.started[0].endings.close()
        return self.started.popleft().outcome()

    def give_up(self, error: BaseException) -> None:
        """Discard the output of what has started, and let it wait again."""
        while self.started:
            conversion = self.started.pop()
            self.waiting.appendleft((conversion.source, conversion.target))
            conversion.endings.__exit__(type(error), error, error.__traceback__)


def _can_start_over(source: File, target: File) -> bool:
    """Whether giving up leaves no trace: no stream has been read, nothing written in place."""
    if not isinstance(source, PATH_TYPES) or not isinstance(target, PATH_TYPES):
        return False
    statuses = filter(None, (probe(source), probe(target)))
    # A link may be /dev/stdout, which is written in place even if it leads to a regular file.
    return all(stat.S_ISREG(status.st_mode) for status in statuses) and not os.path.islink(target)

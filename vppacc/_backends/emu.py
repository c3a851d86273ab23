"""An emulated device that makes mistakes show: two memories, poison, and work that runs late."""

from __future__ import annotations

import ctypes
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from vppacc._backends.cpu import CpuBackend
from vppacc._backends.interface import (
    Dim3,
    Event,
    Kind,
    Launcher,
    Properties,
    Stream,
    checked_event,
    current_stream,
)
from vppacc._errors import DeviceError

POISON = 0xA5
_EARLY_SHARE = 0.25  # of copies; running late hides a buffer that is reused too soon
_DELAYED_SHARE = 0.125
_LONGEST_DELAY_S = 200e-6

# One lock for all streams: a wait runs another stream's work, on any emulated device.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _fill_with_poison(address: int, nbytes: int) -> None:
    ctypes.memset(address, POISON, nbytes)


class _EmuEvent(Event):
    __slots__ = ("_passed_at", "_stream")

    def __init__(self, stream: _EmuStream) -> None:
        self._stream = stream
        self._passed_at: float | None = None

    def _reach(self) -> None:
        """Run the stream's work up to here."""
        if self._passed_at is not None:
            return
        stream = self._stream
        with _lock:
            try:
                stream._is_running = True
                while self._passed_at is None:
                    stream._work[0]()  # it stays queued meanwhile, so Ctrl-C cannot lose it
                    del stream._work[0]
            finally:
                stream._is_running = False

    def _stamp(self) -> None:
        self._passed_at = time.perf_counter()

    @property
    def done(self) -> bool:
        if self._passed_at is None and self._stream._is_early():  # or polling would never end
            self._reach()
        return self._passed_at is not None

    def synchronize(self) -> None:
        self._stream._dawdle()
        self._reach()

    def time(self) -> float:
        if self._passed_at is None:
            raise DeviceError("The event has not passed yet. Call its synchronize() first.")
        return self._passed_at


class _EmuStream(Stream):
    """Work stays queued until something waits for it."""

    def __init__(self, backend: EmuBackend) -> None:
        super().__init__(backend)
        self._work: deque[Callable[[], object]] = deque()
        self._is_running = False
        self._chance = random.Random(backend.seeds.random())

    def _dawdle(self) -> None:
        if self._chance.random() < _DELAYED_SHARE:
            time.sleep(self._chance.uniform(0, _LONGEST_DELAY_S))

    def _is_early(self) -> bool:
        return self._chance.random() < _EARLY_SHARE

    def _enqueue(self, work: Callable[[], object]) -> None:
        self._work.append(work)
        # A real copy does not make its caller wait for those that are under way, so nor does this.
        if self._is_early() and not self._is_running:
            self.record()._reach()

    def record(self) -> _EmuEvent:
        event = _EmuEvent(self)
        if self._work:
            self._work.append(event._stamp)
        else:
            event._stamp()
        return event

    def wait(self, event: Event) -> None:
        if isinstance(event, _EmuEvent):
            if event._passed_at is None:
                self._work.append(event._reach)
        else:
            checked_event(event).synchronize()  # now: a failure in the queue would block it

    def __enter__(self) -> Self:
        self.synchronize()  # NumPy kernels run at once, so what they follow must have run
        return super().__enter__()

    def _keep_current(self) -> None:
        self.synchronize()
        super()._keep_current()


class EmuBackend(CpuBackend):
    kind: Kind = "emu"
    unified = False

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.default_ncu = 2
        self.poison = _fill_with_poison
        self.seeds = random.Random(f"{os.environ.get('VPPACC_EMU_SEED', '0')}:{index}")
        # A WeakSet would run Python code when a stream is dropped, which can swallow a Ctrl-C.
        self._streams: set[weakref.ref[Stream]] = set()
        self._default_stream = self.create_stream()

    def properties(self) -> Properties:
        return super().properties()._replace(model="software emulation")

    def create_stream(self) -> Stream:
        stream = _EmuStream(self)
        self._streams.add(weakref.ref(stream, self._streams.discard))
        return stream

    def caller_stream(self) -> Stream:
        stream = current_stream()
        return stream if stream and stream._backend is self else self._default_stream

    def synchronize(self) -> None:
        for reference in self._streams.copy():
            if stream := reference():
                stream.synchronize()

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        assert isinstance(stream, _EmuStream)
        stream._enqueue(partial(ctypes.memmove, target, source, nbytes))

    def compile(self, source: str, name: str, options: Sequence[str]) -> Launcher:
        from vppacc._simt.checked import CheckedKernel  # not every program has a `Kernel`

        run = CheckedKernel(source, name, options)

        def launch(grid: Dim3, block: Dim3, args: tuple[Any, ...], shared_mem: int) -> None:
            if stream := current_stream():
                stream.synchronize()
            run(grid, block, args, shared_mem)

        return launch

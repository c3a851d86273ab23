"""What an accelerator keeps from run to run: its lanes, its budget and its shield.

While it is idle, an engine refers to nothing of the user's. Its threads therefore do not keep the
accelerator alive, and they end when that is dropped.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from vppacc._backends.host import HostArray, host_view, plain_array
from vppacc._backends.interface import DeviceArray, Event
from vppacc._errors import DeviceError, UsageError
from vppacc._exiting import cover_forked_worker
from vppacc._memory.device import Device
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.iteration import Budget, Iteration
from vppacc._runtime.lane import Lane, Transfer
from vppacc._runtime.pools import BufferPool, Direction, preallocate
from vppacc._runtime.storage import Resident
from vppacc._stats.advice import Layout
from vppacc._stats.meters import Recorder
from vppacc._stats.snapshot import Stats
from vppacc._threads.context import here
from vppacc._threads.interrupts import Shield, ThreadRef, join_threads, start_thread
from vppacc._trace.recording import follow_environment
from vppacc._trace.records import Subject
from vppacc._values.kinds import DEVICE_ARRAY, HOST_ARRAY, classify

_OTHER_STAGES = 4  # places for the iterations that are being sent, read, written and received


class Engine:
    def __init__(
        self,
        owner: object,
        devices: list[Device],
        ncu: int | None,
        depth: int | None,
        memory_limit: int | None,
    ) -> None:
        follow_environment()
        cover_forked_worker(os.getpid())
        self.name = type(owner).__name__
        self.lanes = [Lane(device, ncu) for device in devices]
        self.units = [unit for lane in self.lanes for unit in lane.units]
        self.depth = depth or 2 * len(self.units) + _OTHER_STAGES
        self.on_gpu = any(lane.backend.queues_kernels for lane in self.lanes)
        self.only_lane = self.lanes[0] if len(self.lanes) == 1 else None
        # Pinned memory suits every device, so it is best for data whose device is not known yet.
        self.staging_lane = min(self.lanes, key=lambda lane: (lane.backend.xp is np, lane.unified))

        where = ", ".join(f"{device} ({device.model})" for device in devices)
        streams = {key: name for lane in self.lanes for key, name in lane.stream_names().items()}
        self._subject = Subject(f"{self.name} on {where}", streams)
        cores = None if self.on_gpu else devices[0].processors
        self._layout = Layout(len(self.lanes), len(self.units), self.depth, cores, memory_limit)
        self.budget = Budget(self.lanes, self.depth, memory_limit, self._subject)
        self.budget.begin(recorder := self.new_recorder(), ())
        recorder.end = recorder.start

        self.on_stop: set[Callable[[], None]] = set()
        """How to end the other threads that outlast their work."""
        self._unit_threads: dict[object, ThreadRef] = {}
        self._residents: list[Resident] = []
        self._sized_pools: set[weakref.ref[BufferPool]] = set()
        self._turn = 0
        self.shield = Shield(owner, self._enlist, self.stop)

    def new_recorder(self) -> Recorder:
        return Recorder(self._subject, self._layout)

    def stats(self) -> Stats:
        self.budget.note_peak()
        return self.budget.recorder.snapshot()

    # Threads

    def start_thread(
        self, name: str, target: Callable[[], object], lane: Lane | None = None
    ) -> ThreadRef:
        """A thread for the user's bodies."""

        def main() -> None:
            # A thread with no device of its own would give the first GPU a context.
            (lane or self.lanes[0]).backend.activate()
            target()

        return start_thread(name, main)

    def start_worker(
        self, name: str, target: Callable[[], object], lane: Lane | None = None
    ) -> ThreadRef:
        """A thread that the pipeline depends on, and which therefore must never wait for it."""

        def main() -> None:
            self._enlist()
            target()

        return self.start_thread(name, main, lane)

    def _enlist(self) -> None:
        here.works_for = self

    def start_units(self) -> None:
        for lane in self.lanes:
            for unit in lane.units:
                if unit not in self._unit_threads:
                    name = f"{lane.device}-unit-{unit.number}"
                    serve = partial(unit.serve, lane.tasks)
                    self._unit_threads[unit] = self.start_worker(name, serve, lane)

    # Devices

    def least_busy(self, busy: Iterable[Lane]) -> Lane:
        """The lane that is named least often. Equals take turns, so that every link is used."""
        load = Counter(busy)
        lane = min(self.lanes[self._turn :] + self.lanes[: self._turn], key=load.__getitem__)
        self._turn = self.lanes.index(lane) + 1
        return lane

    def lane_on(self, device: Device) -> Lane:
        for lane in self.lanes:
            if lane.device is device:
                return lane
        raise UsageError(
            f"That buffer is on {device}, which this {self.name} does not use. "
            "Give chained accelerators the same devices."
        )

    def follow_caller(self) -> None:
        """Order later jobs after the GPU work that this thread has queued, such as a table's."""
        for lane in self.lanes:
            if lane.backend.queues_kernels:
                try:
                    queued = lane.backend.caller_stream().record()
                    for unit in lane.units:
                        unit.stream.wait(queued)
                except DeviceError:
                    if not _is_lost(lane):  # each job will report a lost device
                        raise

    def borrow(self, array: Any) -> tuple[Lane, DeviceArray, Event]:
        """A foreign device array's lane, our view of it, and the event that ends its writing."""
        for lane in self.lanes:
            if borrowed := lane.device._borrow(array):
                return lane, *borrowed
        raise UsageError(
            f"The array is on a device that this {self.name} does not use. "
            "Move it there, or to the host."
        )

    def usable_address(self, array: HostArray) -> int | None:
        """The array's address, if every device can use it where it is."""
        if not (array.flags.c_contiguous and array.flags.aligned):
            return None
        address = array.ctypes.data
        return address if all(lane.backend.is_pinned(address) for lane in self.lanes) else None

    # Memory that belongs to no iteration

    def preallocate(self, pool: BufferPool) -> None:
        """Add a pool to those for which the caches hold blocks ahead."""
        others = filter(None, (reference() for reference in self._sized_pools.copy()))
        preallocate([pool, *others], self.lanes, self.budget)
        self._sized_pools.add(weakref.ref(pool, self._sized_pools.discard))

    def resident_buf(self, value: Any, sender: Iteration | None, lasting: bool = True) -> Buffer:
        """One that is not `lasting` is freed when it is dropped, and has no host side."""
        kind, array = classify(value)
        if kind is DEVICE_ARRAY:
            lane, borrowed, written = self.borrow(array)
            written.synchronize()
            array = borrowed if lane.backend.xp is np else borrowed.get()
        elif kind is not HOST_ARRAY:
            array = plain_array(value)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        return Buffer(self.shield.call(self._make_resident, array, sender, lasting))

    def _make_resident(self, array: HostArray, sender: Iteration | None, lasting: bool) -> Resident:
        pool = BufferPool(Direction.input, None, array.dtype, 0)
        charge = self.budget.charge_resident(array.nbytes, sender)
        try:
            resident = Resident(pool, *self._upload_everywhere(array), charge)
        finally:
            del charge  # or a traceback would keep the bytes counted
        if lasting:
            self._residents.append(resident)
        else:
            resident.staging = None
        return resident

    def _upload_everywhere(self, array: HostArray) -> tuple[HostArray, dict[Device, DeviceArray]]:
        shape, dtype, nbytes = array.shape, array.dtype, array.nbytes
        staged = self.staging_lane.host_cache.take(nbytes)
        host = host_view(staged.address, shape, dtype, staged)
        host[...] = array
        copies: dict[Device, DeviceArray] = {}
        for lane in self.lanes:
            copies[lane.device] = host
            if not lane.unified:
                lease = lane.device_cache.take(nbytes)
                copy = lease.address, staged.address, nbytes, (lease, staged)
                Transfer(lane.upload, [copy], self.budget.recorder.upload, 0).wait()
                copies[lane.device] = lane.backend.view(lease.address, shape, dtype, lease)
        for side in (host, *copies.values()):
            if isinstance(side, np.ndarray):
                side.setflags(write=False)
        return host, copies

    # The end

    def trim_caches(self) -> None:
        for lane in self.lanes:
            for cache in (lane.device_cache, lane.host_cache):
                cache.trim(cache.idle_limit)

    def stop(self) -> None:
        """End the threads, once they have done what is queued, and free the resident buffers."""
        for stop in self.on_stop.copy():
            stop()
        with self.budget.lock:
            threads, self._unit_threads = self._unit_threads, {}
            residents, self._residents = self._residents, []
        for lane in self.lanes:
            for _ in threads.keys() & lane.units:
                lane.tasks.put(None)
        join_threads(threads.values())
        for resident in residents:
            resident.release()
        self.trim_caches()


def _is_lost(lane: Lane) -> bool:
    try:
        lane.backend.check()
    except DeviceError:
        return True
    return False

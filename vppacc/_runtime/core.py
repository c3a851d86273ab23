"""What an accelerator owns: its lanes, its limits, its resident buffers and its current run."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vppacc._backends.host import HostArray, host_view
from vppacc._backends.interface import DeviceArray, Event
from vppacc._errors import OutOfMemory, UsageError
from vppacc._memory.cache import size_class
from vppacc._memory.copying import is_on_gpu
from vppacc._memory.device import Device, DeviceBuffer
from vppacc._runtime.arrays import plain_array
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.calls import Calls
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Lane, Program
from vppacc._runtime.meters import Recorder
from vppacc._runtime.outbound import FETCHED_AHEAD
from vppacc._runtime.pipeline import describe
from vppacc._runtime.pools import BufferPool, Direction
from vppacc._runtime.run import Run, unjoined
from vppacc._runtime.storage import Resident
from vppacc._runtime.transfer import Copy, Transfer

_OTHER_STAGES = 4  # places for the iterations that are being sent, read, written and received

_pid = os.getpid()  # asking at each submit would be a system call


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Core:
    def __init__(
        self,
        name: str,
        devices: list[Device],
        ncu: int | None,
        depth: int | None,
        memory_limit: int | None,
    ) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.lanes = [Lane(d, ncu or d._backend.default_ncu, self) for d in devices]
        self.only_lane = self.lanes[0] if len(self.lanes) == 1 else None
        units = sum(len(lane.units) for lane in self.lanes)
        self.depth = depth or 2 * units + _OTHER_STAGES
        self.memory_limit = memory_limit
        self.pipeline = describe(name, self.lanes, self.depth)
        self.recorder = Recorder(self.pipeline)
        self.recorder.end = self.recorder.start
        self.run: Run | None = None
        """The current run, or the last."""
        self.calls = Calls(self)
        self.closing = self.closed = False
        self._calls_are_current = False
        self._pid = _pid
        self._turn = 0
        self._residents: list[Resident] = []
        self._sized_pools: weakref.WeakSet[BufferPool] = weakref.WeakSet()

    # Starting work

    def check_open(self) -> None:
        if self.closed:
            raise UsageError(f"This {self.name} is closed. Make a new one.")
        if self.is_inherited():
            raise UsageError(
                f"This {self.name} was made before the process forked, and its threads did not "
                "come along. Make it in the child, and start children with the 'spawn' method."
            )

    def check_accepting(self) -> None:
        """Under the lock, before new work: whoever closes waits only for what came before."""
        if self.closing:
            raise UsageError(f"This {self.name} is being closed. Make a new one.")

    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has its threads."""
        return self._pid != _pid

    def current_run(self) -> Run | None:
        return self.run if self.run in unjoined else None

    def open_run(self, program: Program) -> Run:
        """The run that is being put together, or a new one."""
        self.check_open()
        self.calls.wait_until_idle()
        if not self.current_run():
            self.follow_caller()
        with self.lock:
            if run := self.current_run():
                return run
            self.check_accepting()
            self._start_lanes()
            self._calls_are_current = False
            self.run = Run(self, program)
            return self.run

    def open_calls(self) -> Calls:
        if not self._calls_are_current or self.closed or self._pid != _pid:
            self.check_open()
            with self.lock:
                if self.current_run():
                    raise UsageError("submit and map work outside a run. Join the run first.")
                if not self._calls_are_current:
                    self.check_accepting()
                    self._start_lanes()
                    self.calls.recorder = self.new_recorder()
                    self.calls.followed = threading.local()
                    self._calls_are_current = True
        return self.calls

    def new_recorder(self) -> Recorder:
        self.recorder = Recorder(self.pipeline)
        for lane in self.lanes:
            lane.taken = lane.returned = 0  # an abandoned body may have left a charge
        self.recorder.peak_bytes = max(lane.charged for lane in self.lanes)
        return self.recorder

    def _start_lanes(self) -> None:
        for lane in self.lanes:
            lane.start()

    # Devices

    def follow_caller(self) -> None:
        for lane in self.lanes:
            lane.follow_caller()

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

    @staticmethod
    def is_on_host(array: Any) -> bool:
        return not isinstance(array, DeviceBuffer) and not is_on_gpu(array)

    def borrow(self, array: Any) -> tuple[Lane, DeviceArray, Event]:
        """A foreign device array's lane, our view of it, and the event that ends its writing."""
        for lane in self.lanes:
            if borrowed := lane.device._borrow(array):
                return lane, *borrowed
        raise UsageError(
            f"The array is on a device that this {self.name} does not use. "
            "Move it there, or to the host."
        )

    # Memory

    def fits(self, nbytes: int) -> bool:
        return self.memory_limit is None or nbytes <= self.memory_limit

    def over_limit(self, lane: Lane, nbytes: int, own: int) -> OutOfMemory:
        return OutOfMemory(
            f"{nbytes:,} more bytes do not fit on {lane.device} within memory_limit="
            f"{self.memory_limit:,}: this iteration holds {own:,}, resident buffers "
            f"{lane.resident:,} and other iterations {lane.charged - lane.resident - own:,}. "
            "Use smaller buffers, or raise the limit."
        )

    def preallocate(self, new: BufferPool) -> None:
        """Fill the caches for every pool with a capacity, at full depth."""
        new._room = size_class(new._capacity * new._dtype.itemsize)
        pools = [new, *self._sized_pools]
        depth = self.depth
        if self.memory_limit is not None:
            depth = min(depth, self.memory_limit // sum(pool._room for pool in pools) + 1)
        for lane in self.lanes:
            lane.device_cache.preallocate([pool._room for pool in pools] * depth)
            if not lane.unified:
                crossing = [p._room for p in pools if p._direction is not Direction.remote]
                small = [p for p in pools if p._downloads and p._room <= FETCHED_AHEAD]
                crossing += [FETCHED_AHEAD] * len(small)
                lane.host_cache.preallocate(crossing * depth)
        self._sized_pools.add(new)

    def resident_buf(self, array: ArrayLike, sender: Iteration | None) -> Buffer:
        self.check_open()
        array = self._to_host(array)
        pool = BufferPool(Direction.input, None, array.dtype, 0)
        charged: list[Lane] = []
        try:
            for lane in self.lanes:
                self._charge_resident(lane, array.nbytes, sender)
                charged.append(lane)
            resident = self._upload_resident(pool, array)
        except BaseException:
            with self.lock:
                for lane in charged:
                    lane.resident -= array.nbytes
            raise
        self._residents.append(resident)
        return Buffer(resident)

    def _to_host(self, array: Any) -> HostArray:
        if not self.is_on_host(array):
            lane, array, written = self.borrow(array)
            written.synchronize()
            array = array if lane.backend.xp is np else array.get()
        host = plain_array(array)
        return host.astype(host.dtype.newbyteorder("="), copy=False)

    def _charge_resident(self, lane: Lane, nbytes: int, sender: Iteration | None) -> None:
        if sender:
            sender.run.wait_for_room(sender, lane, nbytes)
        with self.lock:
            if not self.fits(lane.charged + nbytes):
                raise self.over_limit(lane, nbytes, 0)
            lane.resident += nbytes

    def _upload_resident(self, pool: BufferPool, array: Any) -> Resident:
        staged = self.calls.staging_lane.host_cache.take(array.nbytes)
        host = host_view(staged.address, array.shape, array.dtype, staged)
        host[...] = array
        copies: dict[Device, DeviceArray] = {}
        for lane in self.lanes:
            copies[lane.device] = host
            if not lane.unified:
                lease = lane.device_cache.take(array.nbytes)
                copy = Copy(lease.address, staged.address, array.nbytes, (lease, staged))
                Transfer(lane.upload, [copy], self.recorder.upload, 0).wait()
                copies[lane.device] = lane.backend.view(
                    lease.address, host.shape, host.dtype, lease
                )
        for side in (host, *copies.values()):
            if isinstance(side, np.ndarray):
                side.setflags(write=False)
        return Resident(pool, host, copies)

    def trim_caches(self) -> None:
        for lane in self.lanes:
            for cache in (lane.device_cache, lane.host_cache):
                cache.trim(cache.idle_limit)

    # The end

    def stop(self) -> None:
        """Let the threads end. The garbage collector calls this for an unclosed accelerator."""
        self.closed = True
        for lane in self.lanes:
            lane.stop()
        while self._residents:
            self._residents.pop().release()

    def release(self) -> None:
        self.stop()
        for lane in self.lanes:
            for thread in lane.threads:
                thread.join()
            lane.units.clear()
        self.trim_caches()

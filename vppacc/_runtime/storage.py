"""The memory behind a buffer: its host side, its device side, and the files tied to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vppacc._backends.host import HostArray, host_view, set_writable
from vppacc._backends.interface import DeviceArray, Shape
from vppacc._errors import UsageError
from vppacc._files.file import File
from vppacc._memory.device import Device
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.recycling import SMALL
from vppacc._runtime.transfer import Arrival, Copy

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration

BYTE = np.dtype(np.uint8)


class Tie(NamedTuple):
    """A range of a buffer and the range of a file that goes with it, in bytes."""

    start: int
    nbytes: int
    file: File | bytes
    """The file or, for a small input, what was read from it."""
    offset: int


class Storage:
    """One pool's buffer in one iteration. Class attributes are the defaults, which cost nothing."""

    fixed = False
    """Whether its size is final and charged. Until then `file_buf` may grow it."""
    used = False
    """Whether it has been given to a job."""
    handed_out = False
    """Whether the receive body has had its host side, and may have kept it."""
    transferred = False
    from_files = False
    follows_inputs = False
    """Whether it is the dummy output, as large as the iteration's largest input."""
    ties: Sequence[Tie] = ()
    cursor = 0
    """The end of the last range tied."""
    staging: HostArray | None = None
    """Contiguous host memory that the link can use. On `cpu` it is the device side too."""
    staging_address = 0
    borrowed: HostArray | None = None
    """The caller's own array, which `staging` either views or mirrors."""
    mirrored = False
    host_side_is_current = False
    """Whether it is an input that came by way of the host, so that a sync has nothing to copy."""
    device: DeviceArray = None
    device_address = 0
    arrival: Arrival | None = None
    fetched: HostArray | None = None
    """A small output's bytes, copied ahead of the sync callback."""

    def __init__(self, iteration: Iteration | None, pool: BufferPool, shape: Shape, nbytes: int):
        self.iteration = iteration
        self.pool = pool
        self.shape = shape
        self.nbytes = nbytes

    def owner(self) -> Iteration:
        if self.iteration is None:
            raise UsageError(
                "This Buffer's iteration has ended. To keep its data, keep get_buf's array."
            )
        return self.iteration

    def resize(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.shape = (nbytes // self.pool._dtype.itemsize,)

    def refresh_size(self) -> None:
        if self.follows_inputs and not self.fixed:
            inputs = (s.nbytes for s in self.owner().storages if s.pool._uploads or s.transferred)
            itemsize = self.pool._dtype.itemsize
            self.resize(-(-max(inputs, default=0) // itemsize) * itemsize)

    def fix(self, staged: bool = False) -> None:
        """Make the size final, once there is memory for it. A refusal changes nothing."""
        iteration = self.iteration or self.owner()
        if self.follows_inputs:
            self.refresh_size()
        if iteration.run.memory_limit is not None:
            iteration.wait_for_room(self.nbytes)
        if staged:
            self._allocate_staging(iteration)
        iteration.charge(self.nbytes)
        self.fixed = True

    def stage(self) -> HostArray:
        """The contiguous host side, allocated at its first need."""
        if self.staging is None:
            if self.fixed:
                self._allocate_staging(self.owner())
            else:
                self.fix(staged=True)
        assert self.staging is not None
        return self.staging

    def _allocate_staging(self, iteration: Iteration) -> None:
        pool, lane = self.pool, iteration.lane
        # A small array of a pool with large ones would keep a large block from them.
        recycled = lane.recycles and self.nbytes <= SMALL >= pool._room
        if recycled and (found := iteration.run.recycler.take(pool, self.shape)):
            self.staging, self.staging_address = found
            return
        lease = iteration.lease(lane.host_cache, self.nbytes, pool)
        self.staging = host_view(lease.address, self.shape, pool._dtype, lease)
        self.staging_address = lease.address
        if recycled:
            iteration.run.recycler.keep(pool, self.staging, lease.address)

    def place(self, iteration: Iteration) -> None:
        """Give it a device side, and freeze an input."""
        pool, lane = self.pool, iteration.lane
        if not self.fixed:
            self.fix(staged=lane.unified or pool._has_host_side)
        if self.device is not None:
            pass
        elif lane.unified:
            self.device = self.stage() if self.staging is None else self.staging
            self.device_address = self.staging_address
        else:
            if pool._uploads or pool._downloads:
                self.stage()  # now, because only the sender may wait for memory
            lease = iteration.lease(lane.device_cache, self.nbytes, pool)
            self.device = lane.backend.view(lease.address, self.shape, pool._dtype, lease)
            self.device_address = lease.address
        if pool._uploads and not pool._downloads:
            if self.staging is not None:
                self.host_side_is_current = True
                set_writable(self.staging, False)
            if self.device is not self.staging and type(self.device) is np.ndarray:
                set_writable(self.device, False)

    def device_array(self, device: Device) -> DeviceArray:
        return self.device

    def host(self) -> HostArray:
        """What the user sees of it."""
        iteration = self.owner()
        if not self.pool._has_host_side or (self.device is not None and self.staging is None):
            raise UsageError(
                f"This buffer of {self.pool!r} has no host side. Use an h2c pool of host "
                "arrays, or write it out with sync_output_to_file."
            )
        if self.ties and not iteration.receiving:
            raise UsageError(
                "A file's data is not on the host before the receive body. Use get_buf there."
            )
        return self.stage() if self.borrowed is None else self.borrowed

    def received(self) -> HostArray:
        """The host side, as the receive body's to keep and to change."""
        if self.staging is not None and self.borrowed is None and self.pool._has_host_side:
            array = self.staging
        else:
            array = self.host()
        self.handed_out = True
        if self.host_side_is_current and self.borrowed is None:
            array = array.view()
            array.setflags(write=True)
        return array

    def part_from_kept_array(self, iteration: Iteration) -> None:
        """Move to new host memory, so that further jobs and the caller leave each other alone."""
        kept = self.stage()
        self._allocate_staging(iteration)
        self.stage()[...] = kept
        if iteration.lane.unified:
            self.device, self.device_address = self.staging, self.staging_address
        if self.host_side_is_current:
            set_writable(self.staging, False)
        self.borrowed = None
        self.handed_out = self.mirrored = False

    def staged_bytes(self, start: int, nbytes: int) -> HostArray:
        """A range of `staging`, writable even once an input is frozen."""
        owner = self.stage()
        return host_view(self.staging_address + start, (nbytes,), BYTE, owner)

    def upload(self) -> Copy:
        memory = self.staging, self.device
        return Copy(self.device_address, self.staging_address, self.nbytes, memory)

    def download(self, start: int, nbytes: int) -> Copy:
        memory = self.stage(), self.device
        return Copy(self.staging_address + start, self.device_address + start, nbytes, memory)

    def release(self) -> None:
        """Let go of the memory. It returns to its cache once no array is over it."""
        self.iteration = self.staging = self.device = self.borrowed = None
        self.arrival = self.fetched = None
        self.ties = ()


class Resident(Storage):
    """A read-only array that stays on every device of an accelerator."""

    fixed = used = True

    def __init__(self, pool: BufferPool, staging: HostArray, copies: dict[Device, Any]) -> None:
        super().__init__(None, pool, staging.shape, staging.nbytes)
        self.staging = staging
        self._copies = copies

    def host(self) -> HostArray:
        if self.staging is None:
            raise UsageError("This resident buffer's accelerator is closed. Make a new one.")
        return self.staging

    def device_array(self, device: Device) -> DeviceArray:
        if device not in self._copies:
            self.host()
            raise UsageError(
                f"This resident buffer is not on {device}. Make it with this accelerator."
            )
        return self._copies[device]

    def release(self) -> None:
        super().release()
        self._copies.clear()

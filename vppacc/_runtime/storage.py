"""The memory behind a buffer: its host side, its device side, and the files that are tied to it."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import NamedTuple

import numpy as np

from vppacc._backends.bfloat16 import exportable
from vppacc._backends.host import HostArray, host_view, set_writable
from vppacc._backends.interface import DeviceArray, Shape
from vppacc._errors import UsageError
from vppacc._files.file import File
from vppacc._memory.device import Device
from vppacc._runtime.budget import Claim
from vppacc._runtime.lane import Arrival, Copy
from vppacc._runtime.loadable import Loadable
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.states import RECEIVING

BYTE = np.dtype(np.uint8)


class Phase(enum.Enum):
    """How far a buffer has come."""

    GROWING = enum.auto()
    """It has no memory yet, and `file_buf` may still add to it."""
    SIZED = enum.auto()
    """Its size is final, and counts against the memory limit."""
    PLACED = enum.auto()
    """A job has been given its device side."""


class Origin(enum.Enum):
    """Where a buffer came from."""

    POOL = enum.auto()
    FILES = enum.auto()
    ARRAY = enum.auto()
    """It is the caller's array, which the link or the kernel can use as it is."""
    MIRROR = enum.auto()
    """It is a copy of the caller's array, which is strided or not pinned."""
    CHAIN = enum.auto()
    """Another accelerator handed it over."""
    LOADED = enum.auto()
    """An argument of the user's fills it."""


GROWING, SIZED, PLACED = Phase
POOL, FILES, ARRAY, MIRROR, CHAIN, LOADED = Origin


class Tie(NamedTuple):
    """A range of a buffer and the range of a file that goes with it, in bytes."""

    start: int
    nbytes: int
    file: File | bytes
    """The file or, for a small input, what was read from it."""
    offset: int


class Storage:
    """One pool's buffer in one iteration."""

    # The fields that most buffers never set have their defaults here, which costs nothing.
    ties: Sequence[Tie] = ()
    """The empty ones first, then the others by their place in the buffer."""
    cursor = 0
    """The end of the range that was tied last."""
    size_rule: Callable[[], int] | None = None
    """For the dummy output, which is as large as the iteration's largest input: its bytes."""
    borrowed: HostArray | None = None
    """The caller's own array."""
    loadable: Loadable | None = None
    arrival: Arrival | None = None
    fetched: HostArray | None = None
    """A small output's bytes, which were copied ahead of the sync callback."""
    host_is_current = False
    """Whether it is an input that came by way of the host, so that a sync has nothing to copy."""
    _handed_out = _device_handed_out = False
    _device_is_callers = False

    def __init__(
        self, claim: Claim | None, pool: BufferPool, origin: Origin, shape: Shape, nbytes: int
    ) -> None:
        self.claim = claim
        """Its iteration, until that ends."""
        self.pool = pool
        self.origin = origin
        self.phase = GROWING
        self.shape = shape
        self.nbytes = nbytes
        self.staging: HostArray | None = None
        """Contiguous host memory that the link can use. On `cpu` it is the device side too."""
        self.device: DeviceArray = None
        self.staging_address = self.device_address = 0

    def owner(self) -> Claim:
        if self.claim is None:
            raise UsageError(
                "This Buffer's iteration has ended. To keep its data, keep get_buf's array."
            )
        return self.claim

    # Its size

    def grow_to(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            self.nbytes = nbytes
            self.shape = (nbytes // self.pool._dtype.itemsize,)

    def refresh_size(self) -> None:
        if self.size_rule and self.phase is GROWING:
            itemsize = self.pool._dtype.itemsize
            self.grow_to(-(-self.size_rule() // itemsize) * itemsize)

    def follow(self, size_rule: Callable[[], int] | None) -> None:
        """From now on, take the size from `size_rule`, or with `None` keep the present one."""
        self.refresh_size()
        self.size_rule = size_rule

    def place_among_ties(self, start: int, nbytes: int) -> int:
        """The index that a tie of this range would have. Raises if it overlaps another."""
        ties = self.ties
        if start >= self.nbytes or not nbytes:
            return len(ties) if nbytes else 0
        place = bisect.bisect(ties, start, key=lambda tie: tie.start if tie.nbytes else -1)
        for other in ties[max(place - 1, 0) : place + 1]:
            if other.nbytes and other.start < start + nbytes and start < other.start + other.nbytes:
                raise ValueError(
                    f"Items from {max(start, other.start) // self.pool._dtype.itemsize} on are "
                    "already tied to a file. Choose a buf_offset where the ranges do not overlap."
                )
        return place

    def tie(self, tie: Tie) -> None:
        ties = self.ties if isinstance(self.ties, list) else []
        ties.insert(self.place_among_ties(tie.start, tie.nbytes), tie)
        self.ties = ties
        self.cursor = tie.start + tie.nbytes
        self.grow_to(self.cursor)

    def fix_size(self, staged: bool) -> None:
        """Make the size final, once there is memory for it. A refusal changes nothing."""
        claim = self.claim or self.owner()
        budget = claim.budget
        if self.origin is FILES:
            self.refresh_size()
        if budget.limit is not None:
            budget.wait_for_room(claim, self.nbytes)
        if staged:
            self._allocate_staging(claim)
        claim.charge(self.nbytes)
        self.phase = SIZED

    # Its memory

    def borrow_from_host(self, array: HostArray, address: int | None) -> None:
        """`address` is the array's if it can be used where it is, else `None`."""
        self.borrowed = array
        if address is not None:
            self.staging, self.staging_address = exportable(array.view()), address
        if self.phase is GROWING:
            self.fix_size(staged=address is None)

    def borrow_from_device(self, array: DeviceArray, arrival: Arrival) -> None:
        self.fix_size(staged=False)
        self.device, self.device_address = array, self.owner().lane.backend.address(array)
        self.arrival, self._device_is_callers = arrival, True

    def stage(self) -> HostArray:
        """The contiguous host side, which is allocated at its first need."""
        if self.staging is None:
            if self.phase is GROWING:
                self.fix_size(staged=True)
            else:
                self._allocate_staging(self.owner())
        assert self.staging is not None
        return self.staging

    def _allocate_staging(self, claim: Claim) -> None:
        found = claim.budget.allocate(claim, self.pool, self.shape, self.nbytes, True)
        self.staging, self.staging_address = found
        if claim.lane.unified:
            self.device, self.device_address = found

    def allocate_device_side(self, claim: Claim) -> None:
        """A refusal leaves it as usable as it was."""
        pool, lane = self.pool, claim.lane
        if self.phase is GROWING:
            self.fix_size(staged=lane.unified or pool._has_host_side)
        if self.device is not None:
            return
        if self.staging is None and (lane.unified or pool._uploads or pool._downloads):
            self._allocate_staging(claim)  # now, because only the sender may wait for memory
        if lane.unified:
            self.device, self.device_address = self.staging, self.staging_address
        else:
            found = claim.budget.allocate(claim, pool, self.shape, self.nbytes, False)
            self.device, self.device_address = found

    def place(self) -> None:
        """It goes to its first job. From now on, neither side of an input may be written."""
        self.phase = PLACED
        if self.pool._is_input:
            if self.staging is not None:
                self.host_is_current = True
                set_writable(self.staging, False)
            if self.device is not self.staging and isinstance(self.device, np.ndarray):
                set_writable(self.device, False)

    def require_placed(self) -> None:
        if self.phase is not PLACED:
            raise UsageError("That buffer never reached the device. Pass it to compute first.")

    def leave_device(self) -> None:
        """Its iteration moves to another device, where a device side from earlier is of no use."""
        if self.device is not None and (self.phase is PLACED or self.arrival is not None):
            raise UsageError(
                f"This iteration already has data on {self.owner().lane.device}, and that buffer "
                "is on another device. Take it before the first compute, and all from one device."
            )
        self.device = None

    def note_read_to_device(self) -> None:
        """Some of a file's bytes went straight to the device, and so are not on the host."""
        self.host_is_current = False

    def device_array(self, device: Device) -> DeviceArray:
        return self.device

    def staged_bytes(self, start: int, nbytes: int) -> HostArray:
        """A range of `staging`, which can be written even once an input is read-only."""
        if self.device is not None and self.owner().lane.unified:  # perhaps a borrowed DeviceBuffer
            return host_view(self.device_address + start, (nbytes,), BYTE, self.device)
        owner = self.stage()
        return host_view(self.staging_address + start, (nbytes,), BYTE, owner)

    def upload(self) -> Copy:
        return self.device_address, self.staging_address, self.nbytes, (self.staging, self.device)

    def download(self, start: int, nbytes: int) -> Copy:
        memory = self.stage(), self.device
        return self.staging_address + start, self.device_address + start, nbytes, memory

    # What the user sees of it

    def host(self) -> HostArray:
        claim = self.owner()
        if not self.pool._has_host_side or (self.device is not None and self.staging is None):
            raise UsageError(
                f"This buffer of {self.pool!r} has no host side. Use an h2c pool of host "
                "arrays, or write it out with sync_output_to_file."
            )
        if self.ties and claim.state is not RECEIVING:
            raise UsageError(
                "A file's data is not on the host before the receive body. Use get_buf there."
            )
        return self.stage() if self.borrowed is None else self.borrowed

    def hand_out(self) -> HostArray:
        """The host side, as the receive body's to keep and to change."""
        array = self.staging
        if array is None or self.borrowed is not None or not self.pool._has_host_side:
            array = self.host()
        if self._device_handed_out and self.owner().lane.unified and self.borrowed is None:
            return array.copy()  # on `cpu` there is only one side, which the caller has already
        self._handed_out = True
        if self.host_is_current and self.borrowed is None:
            array = array.view()
            set_writable(array, True)
        return array

    def hand_out_device_side(self) -> tuple[DeviceArray, int]:
        """The device side and its address. If the caller has that already, they are a copy's."""
        claim = self.owner()
        self.require_placed()
        is_callers_on_host = self._handed_out or self.origin is ARRAY
        if self._device_is_callers or (claim.lane.unified and is_callers_on_host):
            return self._copy_device_side(claim)
        self._device_handed_out = self.pool._is_given_away = True
        return self.device, self.device_address

    def _copy_device_side(self, claim: Claim) -> tuple[DeviceArray, int]:
        """A new device side with the same bytes, after the caller's queued work on the old one."""
        backend = claim.lane.backend
        array, address = claim.budget.allocate(claim, self.pool, self.shape, self.nbytes, False)
        stream = backend.caller_stream()
        try:
            backend.copy(address, self.device_address, self.nbytes, stream)
        finally:
            stream.synchronize()
        return array, address

    # Its end

    def pass_on(self, heir: Claim) -> None:
        """Become a buffer of another accelerator's iteration, on the same device."""
        claim = self.owner()
        heir.budget.wait_for_room(heir, self.nbytes)
        self._handed_out |= self._device_handed_out and heir.lane.unified
        if self.staging is not None and (self._handed_out or self.borrowed is not None):
            self._part_from_callers_array(self.staging, heir)
        if self._device_handed_out and not heir.lane.unified:
            self.device, self.device_address = self._copy_device_side(heir)
            if self.pool._is_input and isinstance(self.device, np.ndarray):
                set_writable(self.device, False)
        self._device_handed_out = False
        heir.charge(self.nbytes)
        claim.refund(self.nbytes)
        self.claim, self.origin = heir, CHAIN
        self.arrival = self.fetched = None
        self.ties = ()

    def _part_from_callers_array(self, kept: HostArray, heir: Claim) -> None:
        """Move to new host memory, so that further jobs and the caller leave each other alone."""
        self._allocate_staging(heir)
        self.stage()[...] = kept
        if self.host_is_current:
            set_writable(self.staging, False)
        self.borrowed = None
        self._handed_out = False

    def release(self) -> None:
        """Let go of the memory. It returns to its cache once no array is over it."""
        self.claim = self.staging = self.device = self.borrowed = None
        self.arrival = self.fetched = self.size_rule = self.loadable = None
        self.ties = ()

    def become_spare(self) -> bool:
        """Keep its own memory for a later iteration, unless an array over that is still held.

        Each count of references includes this object's fields, and the argument.
        """
        backend = self.owner().lane.backend
        self.claim = self.arrival = None
        if self.device is None:
            return False
        if self.origin is not POOL:
            if self.origin is ARRAY and self.borrowed is not None and not backend.unified:
                self.staging = None  # it is a view of the caller's array
            elif self.origin is not MIRROR:
                return False
            self.borrowed = None
        if self.staging is self.device:
            return getrefcount(self.device) == 3
        self.fetched = None
        if self.staging is not None and getrefcount(self.staging) > 2:
            return False
        return getrefcount(self.device) == 2 and not backend.has_aliases(self.device)

    def revive(self, claim: Claim, shape: Shape) -> bool:
        """Take a spare into use as a new buffer, if it fits. Users can reshape arrays."""
        staging, device, dtype = self.staging, self.device, self.pool._dtype
        if device.shape != shape or device.dtype != dtype or self.shape != shape:
            return False
        if staging is not None:
            if staging is not device and (staging.shape != shape or staging.dtype != dtype):
                return False
            set_writable(staging, True)
        self.claim, self.phase = claim, SIZED
        self.host_is_current = self._handed_out = self._device_handed_out = False
        claim.charge(self.nbytes)
        return True


class Resident(Storage):
    """A read-only array that stays on every device of an accelerator."""

    refund: object = None
    """For a keyword of `map`: takes its bytes out of the budget when it is dropped."""

    def __init__(self, pool: BufferPool, host: HostArray, copies: dict[Device, DeviceArray]):
        super().__init__(None, pool, POOL, host.shape, host.nbytes)
        self.phase = PLACED
        self.staging = host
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

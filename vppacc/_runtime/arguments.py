"""A job's arguments, from the call that gives them to the kernel that takes them.

At the call, a `Slot` takes the place of each part that is not on the device yet. The sender then
reserves the slots' buffers and sends those on their way, and the unit fills the slots in just
before the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from vppacc._backends import bfloat16
from vppacc._backends.host import HostArray, set_writable
from vppacc._backends.interface import DeviceArray
from vppacc._errors import OutOfMemory, UsageError
from vppacc._memory.arguments import whole_number
from vppacc._memory.device import Device, DeviceBuffer
from vppacc._runtime import inputs
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.engine import Engine
from vppacc._runtime.future import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.lane import Arrival, ForeignWrite, Lane
from vppacc._runtime.pipeline import Pipeline
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.storage import BYTE, Loaded, Resident, Storage, borrow_from_host
from vppacc._values.kinds import (
    DEVICE_ARRAY,
    HOST_ARRAY,
    LOADABLE,
    OTHER,
    STORABLE,
    Kind,
    classify,
    declared_kind,
    is_container,
)
from vppacc._values.protocols import Loadable, Storable
from vppacc._values.trees import rebuild, replace

_SMALL = 64 << 10  # on `cpu`, NumPy allocates this much faster than our cache does


class Slot:
    """Stands for a part of the arguments. This plain kind stands for a buffer of the iteration."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> Storage | None:
        """On the sender's thread: the iteration's buffer that has to be on the device for it."""
        return self._buffer._storage

    def fill(self, acc: Any, device: Device) -> Any:
        """On the unit's thread: what the kernel gets."""
        return self._buffer._on(device)


class _Table(Slot):
    """A resident buffer."""

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> None:
        self._array = self._buffer._on(iteration.lane.device)

    def fill(self, acc: Any, device: Device) -> DeviceArray:
        return self._array


class Upload(Slot):
    """A host array. Whoever copies it puts the copy in `array`."""

    pool: BufferPool
    address: int | None = None
    """Where the array lies, if the device can use it there."""

    def __init__(self, array: HostArray) -> None:
        self.array = array

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> Storage:
        self.storage = borrow_from_host(iteration, self.pool, self.array, self.address)
        del self.array
        return self.storage

    def fill(self, acc: Any, device: Device) -> DeviceArray:
        return self.storage.device


class _Lent(Upload):
    """A host array of a `Loan`. A reader copies it, unless it is pinned and needs no copy."""

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> Storage:
        array = self.array
        self.pool = pipeline.pool_for(len(iteration.storages), array.dtype, array.nbytes)
        self.address = pipeline.engine.usable_address(array)
        return super().reserve(pipeline, iteration)


class _Packed(Slot):
    """A `Loadable`."""

    def __init__(self, loadable: Loadable, engine: Engine) -> None:
        name = type(loadable).__name__
        self._loadable = loadable = loadable.for_one_call()
        loadable.note_destination([lane.device for lane in engine.lanes], engine.budget.limit)
        self._nbytes = whole_number(loadable.nbytes, f"{name}.nbytes")
        self._unpacked_nbytes = whole_number(loadable.unpacked_nbytes, f"{name}.unpacked_nbytes")

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> Storage:
        pool = pipeline.pool_for(len(iteration.storages), BYTE, self._nbytes)
        try:
            iteration.wait_for_room(self._nbytes, self._unpacked_nbytes)
            storage = Loaded(iteration, pool, self._loadable, self._nbytes)
            iteration.storages[storage] = storage
            storage.allocate_device_side()
        except OutOfMemory as error:
            raise OutOfMemory(f"{error} {self._loadable.out_of_memory_advice}".strip()) from None
        iteration.charge_unpacked(self._unpacked_nbytes)
        if (cache := self._loadable.shared_cache) is not None:
            iteration.budget.charge_cache(cache, iteration)
        self._data = storage.device
        return storage

    def fill(self, acc: Any, device: Device) -> Any:
        return self._loadable.unpack(self._data, acc)


class Shared(Slot):
    """An array among the keywords of `map`. Each job gets a copy of its own, made on the device.

    Neither CuPy nor PyTorch knows of read-only arrays, so a kernel could change it for later jobs.
    """

    def __init__(self, source: Any) -> None:
        self.source = source

    def reserve(self, pipeline: Pipeline, iteration: Iteration) -> None:
        return None

    def fill(self, acc: Any, device: Device) -> DeviceArray:
        return _read_only(device._backend.duplicate(_filled(acc, device, self.source)))


def _filled(acc: Any, device: Device, leaf: Any) -> Any:
    return leaf.fill(acc, device) if isinstance(leaf, Slot) else leaf


def _read_only(array: DeviceArray) -> DeviceArray:
    if isinstance(array, np.ndarray):
        set_writable(array, False)
    return array


class Loan:
    """An argument whose host arrays are read later, which spares the caller their copy.

    The kernel gets the label, and a list of the arrays. The loan ends when the job begins, if the
    readers have copied all of it by then, and otherwise when the call ends.
    """

    def __init__(self, label: object, arrays: list[Any]) -> None:
        self.label = label
        self.arrays = arrays
        self.end: Future[None] | None = None
        """If arrays were lent: this ends when the lender may change them again."""


class Arguments:
    """What one job's kernel is to be called with."""

    args: Sequence[Any] = ()
    kwargs: dict[str, Any]
    slots: list[Slot]
    arrivals: Sequence[Arrival] = ()
    """What the job must follow."""
    storable: Storable | None = None
    _is_searched = staticmethod(is_container)

    def _add(self, slot: Slot) -> Slot:
        self.slots.append(slot)
        return slot

    def send(self, pipeline: Pipeline, iteration: Iteration) -> None:
        """On the sender's thread: wait for the slots' memory, and start their reads and uploads."""
        storages = [each for slot in self.slots if (each := slot.reserve(pipeline, iteration))]
        self.arrivals = [*self.arrivals, *inputs.send_to_device(pipeline, iteration, storages)]

    def fill_in(self, acc: Any, device: Device) -> None:
        """On the unit's thread. The slots stay, since the device may yet read what they hold."""
        fill, enters = partial(_filled, acc, device), self._is_searched
        self.args = [
            arg.fill(acc, device) if isinstance(arg, Slot) else replace(fill, arg, enters)
            for arg in self.args
        ]
        if self.kwargs:
            self.kwargs = replace(fill, self.kwargs, enters)

    def drop(self) -> None:
        """An error's traceback may lead here, and must then hold no memory."""
        self.args = self.arrivals = ()
        self.kwargs, self.slots, self.storable = {}, [], None


class RunArguments(Arguments):
    """Those of `compute`. Nothing is copied, and a refusal changes no buffer."""

    def __init__(
        self, run: Pipeline, iteration: Iteration, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.slots = []
        # Most calls pass only whole buffers of their own iteration, which need no slots.
        storages = [
            arg._storage
            for arg in args
            if type(arg) is Buffer and not arg._rows and arg._storage.iteration is iteration
        ]
        if len(storages) == len(args) and not kwargs:
            self.arrivals = inputs.send_to_device(run, iteration, storages)
            self.args, self.kwargs = [storage.device for storage in storages], kwargs
        else:
            capture = partial(self._capture, run.engine, iteration)
            self.args = [replace(capture, arg, self._is_searched) for arg in args]
            self.kwargs = replace(capture, kwargs, self._is_searched)
            self.send(run, iteration)

    @staticmethod
    def _is_searched(value: Any) -> bool:
        """Objects of the user's own classes are passed as they are, with whatever they hold."""
        return isinstance(value, tuple | list | dict)

    def _capture(self, engine: Engine, iteration: Iteration, leaf: Any) -> Any:
        if type(leaf) is Buffer:
            if isinstance(leaf._storage, Resident):
                return self._add(_Table(leaf))
            if leaf._storage.iteration is not iteration:
                raise UsageError(
                    "That Buffer belongs to another iteration. Make buffers anew in each call of "
                    "the send body, or use resident_buf."
                )
            return self._add(Slot(leaf))
        if (kind := declared_kind(leaf)) is LOADABLE:
            return self._add(_Packed(leaf, engine))
        if kind is STORABLE:
            raise TypeError("A Storable is for submit and map. In a run, use sync_output_to_file.")
        if kind is not OTHER and not isinstance(leaf, DeviceBuffer):
            raise TypeError(
                "compute takes Buffers, not bare arrays. Wrap the array with user_buf, "
                "or with resident_buf if every job needs it."
            )
        return leaf


class CallArguments(Arguments):
    """Those of `submit`, as they were at the call."""

    nbytes = 0
    """Of the host arrays that are copied at the call."""
    plain_nbytes = 0
    """Of those among them that are their own device side, and so get no buffer."""
    lane: Lane | None = None
    """The lane that a device array among them ties the call to."""
    loan: Loan | None = None
    is_lending = False
    """Whether the loan has arrays that are read after the call."""

    def __init__(self, engine: Engine, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._engine = engine
        self.slots = []
        self.args = captured = []
        for arg in args:
            if type(arg) is np.ndarray:
                captured.append(self._capture(arg))
            elif self.storable is None and isinstance(arg, Storable):
                self.storable = arg
            else:
                captured.append(rebuild(self._capture, arg))
        self.kwargs = rebuild(self._capture, kwargs) if kwargs else kwargs

    def uploads(self) -> list[Upload]:
        """The slots whose arrays the caller must copy before it returns."""
        return [slot for slot in self.slots if type(slot) is Upload]

    def _capture(self, leaf: Any) -> Any:
        if type(leaf) is Buffer:
            if not isinstance(leaf._storage, Resident):
                raise UsageError("submit takes NumPy arrays and resident buffers, not this Buffer.")
            return self._add(_Table(leaf))
        if type(leaf) is Shared:
            return self._add(Shared(self._capture(leaf.source)))
        if type(leaf) is Loan:
            return leaf.label, self._accept(leaf)
        return self._take(*classify(leaf))

    def _take(self, kind: Kind, value: Any) -> Any:
        if kind is HOST_ARRAY:
            return self._take_copy(value)
        if kind is DEVICE_ARRAY:
            return self._borrow(value)
        if kind is STORABLE:
            raise TypeError("A call takes one Storable, as a positional argument of its own.")
        return self._add(_Packed(value, self._engine)) if kind is LOADABLE else value

    def _take_copy(self, array: HostArray) -> Any:
        self.nbytes += (nbytes := array.nbytes)
        if nbytes <= _SMALL and self._engine.staging_lane.unified and _is_plain(array):
            self.plain_nbytes += nbytes
            return _read_only(array.copy())
        return self._add(Upload(array))

    def _borrow(self, array: Any) -> DeviceArray:
        lane, ours, written = self._engine.borrow(array)
        if self.lane not in (None, lane):
            raise UsageError("The arguments are on different devices. Put them on one.")
        self.lane = lane
        self.arrivals = [*self.arrivals, ForeignWrite(written)]
        return _read_only(ours)

    def _accept(self, loan: Loan) -> list[Any]:
        """Lend nothing on `cpu`, or beside a load: the lender would wait for the whole job."""
        self.loan, kinds, loan.arrays = loan, [*map(classify, loan.arrays)], []
        may_lend = not self._engine.staging_lane.unified and all(
            kind is DEVICE_ARRAY or (kind is HOST_ARRAY and array.dtype.isnative)
            for kind, array in kinds
        )
        captured = [
            self._add(_Lent(array)) if may_lend and kind is HOST_ARRAY else self._take(kind, array)
            for kind, array in kinds
        ]
        self.is_lending = may_lend or self.lane is not None
        return captured

    def end_loan_if_copied(self) -> None:
        lent = [slot for slot in self.slots if isinstance(slot, _Lent)]
        if self.lane is None and all(slot.address is None for slot in lent):
            for slot in lent:
                slot.storage.array = slot.storage.stage()  # so that the lender may close a mapping
            self.end_loan()

    def end_loan(self) -> None:
        if self.loan and self.loan.end:
            self.loan.end._end(None)


def _is_plain(array: HostArray) -> bool:
    """Whether NumPy's copy of it is fit for a kernel."""
    return array.dtype.isnative and array.dtype.isbuiltin != bfloat16.ADDED_DTYPE

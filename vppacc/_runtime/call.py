"""One submitted call: its arguments as they were at the call, and its job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vppacc._backends import pytorch
from vppacc._backends.bfloat16 import ADDED_DTYPE
from vppacc._backends.host import HostArray, from_dlpack, set_writable
from vppacc._backends.interface import DeviceArray
from vppacc._errors import UsageError
from vppacc._runtime import inputs
from vppacc._runtime.arrays import (
    CONTAINERS,
    SCALARS,
    copy_if_buffer,
    is_foreign_array,
    is_on_host,
    map_fields,
    map_leaves,
    plain_array,
)
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.future import Future
from vppacc._runtime.lane import ForeignWrite, Lane
from vppacc._runtime.loadable import Loadable, Packed
from vppacc._runtime.pipeline import Pipeline
from vppacc._runtime.pools import BufferPool
from vppacc._runtime.storage import Resident
from vppacc._runtime.unit import Job, Program

NOT_RUN = object()
"""A call's result until the kernel has returned."""


class Interest:
    """Whether anyone still wants the results of a `map`."""

    lost = False


class Loan:
    """An argument whose host arrays are not copied at the call.

    The sender's thread copies them instead, or uploads them from where they are if they are pinned.
    The kernel gets the label, and a list of the arrays.
    """

    end: Future[None] | None = None
    """Once it has been submitted: this ends when the lender may change the arrays again."""

    def __init__(self, label: object, arrays: list[Any]) -> None:
        self.label = label
        self.arrays = arrays


class Argument:
    """A host array among a call's arguments, which has to reach the device."""

    __slots__ = ("address", "array", "buffer", "is_lent", "pool")

    pool: BufferPool
    address: int | None
    """Where its copy lies, if the device can use that as it is."""
    buffer: Buffer

    def __init__(self, array: HostArray) -> None:
        self.array = array
        self.is_lent = False
        """Whether it is uploaded from the caller's own memory."""


class Call(Job):
    """One call, from its caller's hands to its end."""

    index: int
    lane: Lane | None = None
    """The lane that a device array among the arguments ties it to."""
    arrays: Sequence[Argument] = ()
    is_bound = True
    """Whether the arguments are already what the kernel takes, on whichever device."""
    loan: Loan | None = None
    lent: list[Any]
    """The loan's arrays. The same list is among the arguments."""
    error: BaseException | None = None

    def __init__(
        self,
        calls: Pipeline,
        program: Program,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        interest: Interest,
    ) -> None:
        self._calls = calls
        self.program = program
        self.interest = interest
        self.future = Future(calls.engine, True)
        self.nbytes = 0
        """The bytes of its host arrays."""
        self.result: Any = NOT_RUN
        self.args = list(map(self._capture, args))
        self.kwargs = map_leaves(self._capture, kwargs) if kwargs else kwargs

    def _capture(self, arg: Any) -> Any:
        if type(arg) is np.ndarray:
            self.nbytes += (nbytes := arg.nbytes)
            dtype = arg.dtype
            is_plain = dtype.isnative and not dtype.hasobject and dtype.isbuiltin != ADDED_DTYPE
            if is_plain and nbytes <= self._calls.engine.largest_plain_copy:
                copy = arg.copy()
                set_writable(copy, False)
                return copy
            self.is_bound = False
            self.arrays = [*self.arrays, argument := Argument(arg)]
            return argument
        if type(arg) in SCALARS:
            return arg
        if type(arg) is Loan:
            return arg.label, self._accept(arg)
        if isinstance(arg, np.ndarray):
            return self._capture(plain_array(arg))
        if isinstance(arg, CONTAINERS):
            return map_leaves(self._capture, arg)
        if type(arg) is Buffer:
            if not isinstance(arg._storage, Resident):
                raise UsageError("submit takes NumPy arrays and resident buffers, not this Buffer.")
            self.is_bound = False
            return arg
        if isinstance(arg, Loadable):
            self.is_bound = False
            self.packed = [*self.packed, packed := Packed(arg)]
            return packed
        if is_foreign_array(arg):
            arg = pytorch.values_of(arg)
            return self._capture(from_dlpack(arg)) if is_on_host(arg) else self._borrow(arg)
        return map_fields(copy_if_buffer, arg)

    def _accept(self, loan: Loan) -> list[Any]:
        """Only device arrays are seen to now, since they must follow this thread's stream."""
        self.loan, self.is_bound = loan, False
        self.lent, loan.arrays = loan.arrays, []
        self._on_host = []
        for position, array in enumerate(self.lent):
            if type(array) is np.ndarray or (is_on_host(array) and not isinstance(array, Loadable)):
                self._on_host.append(position)
            else:
                self.lent[position] = self._capture(array)
        return self.lent

    def capture_loan(self) -> bool:
        """On the sender's thread. Returns whether the job will read the lender's own memory."""
        engine, lent, self.lent = self._calls.engine, self.lent, []
        for position in self._on_host:
            lent[position] = argument = self._capture(lent[position])
            # On `cpu` the kernel would get the lender's memory, and hand it out as its own.
            is_for_the_link = type(argument) is Argument and not engine.staging_lane.unified
            if is_for_the_link and argument.array.dtype.isnative:
                argument.address = engine.usable_address(argument.array)
                argument.is_lent = argument.address is not None
        return bool(self.arrivals) or any(argument.is_lent for argument in self.arrays)

    def _borrow(self, array: Any) -> DeviceArray:
        lane, ours, written = self._calls.engine.borrow(array)
        if self.lane not in (None, lane):
            raise UsageError("The arguments are on different devices. Put them on one.")
        self.lane = lane
        self.arrivals = [*self.arrivals, ForeignWrite(written)]
        if isinstance(ours, np.ndarray):
            set_writable(ours, False)
        return ours

    def bind(self) -> None:
        """On the sender's thread: make buffers of the arrays, and send them to the device."""
        iteration, storages = self.iteration, []
        for argument in self.arrays:
            buffer = iteration.borrow_from_host(argument.pool, argument.array, argument.address)
            argument.buffer = buffer
            del argument.array
            storages.append(buffer._storage)
        storages += [self._calls.make_room_to_load(iteration, packed) for packed in self.packed]
        self.arrivals = [*self.arrivals, *inputs.send_to_device(self._calls, iteration, storages)]
        self.args, self.kwargs = map_leaves(self._device_side, (self.args, self.kwargs))

    def _device_side(self, leaf: Any) -> Any:
        if type(leaf) is Argument:
            leaf = leaf.buffer
        return leaf._on(self.iteration.lane.device) if type(leaf) is Buffer else leaf

    def give_up_upload(self, memory: object) -> bool:
        buffers, memory_of = self.iteration.buffers, self.iteration.lane.backend.memory_of
        for pool, buffer in buffers.items():
            if memory_of(buffer._storage.device) is memory:
                buffer._storage.pool._is_given_away = True
                buffers.pop(pool)._storage.release()
                return True
        return False

    def begin(self) -> bool:
        if not (self.iteration.doomed or self.interest.lost) and self.future._begin():
            return True
        self.end(NOT_RUN, None)
        return False

    def end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self._calls.fail(self.iteration, error, "kernel")
        self.result = result
        self.args = self.arrivals = self.arrays = self.packed = ()
        del self.kwargs
        self._calls.end_task(self.iteration)

"""What device buffers and pinned buffers have in common: slices, copies and array protocols.

The two public classes are in `device`, beside the `Device` that makes them.
"""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from vppacc._backends.host import ALIGNMENT, HostArray, host_view
from vppacc._backends.interface import Backend, DeviceArray, Event, Shape, Stream, native_dtype
from vppacc._errors import DeviceError, UsageError
from vppacc._memory import copying
from vppacc._memory.allocation import Allocation
from vppacc._memory.arguments import ShapeLike, plain_dtype, whole_shape

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class BufferDevice(Protocol):
    """What a buffer needs of its `Device`."""

    _backend: Backend

    def _wrap_gpu_array(
        self, array: Any, written: bool, stream: Stream | None = None
    ) -> BaseBuffer[Any]: ...


DeviceT = TypeVar("DeviceT", bound=BufferDevice)


class BaseBuffer(Generic[DeviceT]):
    """A contiguous, typed range of an allocation."""

    __slots__ = ("__weakref__", "_allocation", "_device", "_dtype", "_lent", "_ptr", "_shape")
    __iter__ = None

    ALIGNMENT = ALIGNMENT
    """A new buffer's `ptr` is a multiple of this, on every device."""

    def __init__(
        self, device: DeviceT, allocation: Allocation, ptr: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self._allocation: Allocation | None = allocation
        self._device = device
        self._ptr = ptr
        self._shape = shape
        self._dtype = dtype

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<{type(self).__name__} {self._shape} of {self._dtype} on {self._device}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A buffer cannot be pickled. Send export_ipc() or to_numpy() instead.")

    @property
    def device(self) -> DeviceT:
        """The device that holds this memory, or that the pinned memory serves."""
        return self._device

    @property
    def shape(self) -> Shape:
        """The number of items along each dimension."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the items."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return math.prod(self._shape) * self._dtype.itemsize

    @property
    def ptr(self) -> int:
        """The address, for other libraries. Keep the buffer until they have queued their work."""
        self._live_allocation().expose()
        return self._ptr

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A buffer of shape () has no length.")
        return self._shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """Return a buffer over the rows `[a:b]`. It shares this memory, and keeps it alive."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("A buffer takes only slices such as [a:b]. Index its `array` instead.")
        start, stop, _ = rows.indices(len(self))
        row = self._shape[1:]
        ptr = self._ptr + start * math.prod(row) * self._dtype.itemsize
        return type(self)(
            self._device, self._live_allocation(), ptr, (max(0, stop - start), *row), self._dtype
        )

    def view(self, dtype: DTypeLike, shape: ShapeLike | None = None) -> Self:
        """Return a buffer over the same bytes, with another dtype or shape.

        Args:
            dtype: The type of the new items.
            shape: The new shape. By default the result has one dimension.

        Raises:
            ValueError: The bytes do not fill that shape exactly, or are not aligned for `dtype`.
        """
        dtype = plain_dtype(dtype)
        shape = (self.nbytes // dtype.itemsize,) if shape is None else whole_shape(shape)
        if math.prod(shape) * dtype.itemsize != self.nbytes:
            raise ValueError(f"{self.nbytes:,} bytes are not {shape} items of {dtype}. Slice them.")
        # On a GPU, a misaligned access is a fault that only a new process recovers from.
        if self._ptr % dtype.alignment and self.nbytes:
            raise ValueError(
                f"This slice is not aligned for {dtype}. "
                f"Start it at a multiple of {dtype.alignment} bytes."
            )
        return type(self)(self._device, self._live_allocation(), self._ptr, shape, dtype)

    # Copies

    @overload
    def copy_from(self, source: Any, *, stream: None = None) -> None: ...
    @overload
    def copy_from(self, source: Any, *, stream: Stream) -> Event: ...
    def copy_from(self, source: Any, *, stream: Stream | None = None) -> Event | None:
        """Fill this buffer with a copy of `source`.

        Args:
            source: Bytes, or a buffer or an array of any device, with as many bytes as this
                buffer. An array may be strided.
            stream: Queue the copy on this stream, and leave both ends unchanged until it has
                ended. Either may be dropped at once. Without a stream, the copy follows the
                caller's current streams and both buffers' queued copies, and the call waits.

        Returns:
            With a `stream`, the event that marks the end of the copy. Otherwise `None`.

        Raises:
            TypeError: The dtypes differ, and neither is bytes.
            ValueError: The sizes differ, the two overlap, this buffer is read-only, or `stream`
                belongs to a device that cannot make the copy.
        """
        target = self._side(written=True)
        return _copy(target, self._other_side(source, written=False, stream=stream), stream)

    @overload
    def copy_to(self, target: Any, *, stream: None = None) -> None: ...
    @overload
    def copy_to(self, target: Any, *, stream: Stream) -> Event: ...
    def copy_to(self, target: Any, *, stream: Stream | None = None) -> Event | None:
        """Copy this buffer into `target`.

        Args:
            target: A `bytearray`, or a buffer or a contiguous array of any device, with as many
                bytes as this buffer.
            stream: Queue the copy on this stream, and leave both ends unchanged until it has
                ended. Either may be dropped at once. Without a stream, the copy follows the
                caller's current streams and both buffers' queued copies, and the call waits.

        Returns:
            With a `stream`, the event that marks the end of the copy. Otherwise `None`.

        Raises:
            TypeError: The dtypes differ, and neither is bytes.
            ValueError: The sizes differ, the two overlap, `target` is strided or read-only, or
                `stream` belongs to a device that cannot make the copy.
        """
        other = self._other_side(target, written=True, stream=stream)
        return _copy(other, self._side(written=False), stream)

    def to_numpy(self) -> HostArray:
        """Wait for the buffer's queued copies, and return its contents in a new NumPy array."""
        array = np.empty(self._shape, self._dtype)
        self.copy_to(array)
        return array

    def _side(self, written: bool) -> copying.Side:
        """Describe this buffer as the target of a copy if `written`, else as the source."""
        allocation = self._live_allocation()
        if written and not allocation.writable:
            raise ValueError("The target borrows a read-only array. Pass a writable one.")
        owner, gpu = allocation.owner, self._gpu()
        return copying.Side(self._ptr, self.nbytes, self._dtype, owner, allocation, gpu)

    def _other_side(self, other: Any, written: bool, stream: Stream | None) -> copying.Side:
        if not isinstance(other, BaseBuffer):
            if not copying.is_on_gpu(other):
                return copying.host_side(copying.host_array(other), written)
            other = self._device._wrap_gpu_array(other, written, stream)
        return other._side(written)  # type: ignore[no-any-return]

    def _gpu(self) -> Backend | None:
        """Return the back end if this is a GPU's memory, which the host cannot touch."""
        return None

    # Other libraries

    @property
    def array(self) -> DeviceArray:
        """The same memory as an array: CuPy's for a GPU's memory, else NumPy's.

        The buffer's queued copies come first: on a GPU the caller's current stream waits for
        them, and elsewhere the caller does. The array stays valid after `close`.

        Raises:
            TypeError: The buffer is on a GPU, and its dtype has the other byte order.
        """
        allocation = self._live_allocation()
        allocation.expose()
        if gpu := self._gpu():
            allocation.precede(gpu.caller_stream())
        else:
            allocation.wait()
        return self._as_array()

    def _as_array(self) -> DeviceArray:
        allocation = self._live_allocation()
        if gpu := self._gpu():
            return gpu.view(self._ptr, self._shape, native_dtype(self._dtype), allocation)
        array = host_view(self._ptr, self._shape, self._dtype, allocation)
        array.setflags(write=allocation.writable)
        return array

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # Records go through `__array__`, since this interface turns their padding into fields.
        if self._gpu() or self._dtype.names:
            raise AttributeError("Only plain items in host memory have __array_interface__.")
        array = self.array  # NumPy keeps this alive, so its view stays valid after `close`
        return {**array.__array_interface__, "data": array}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if self._gpu():
            raise TypeError("The buffer is on a GPU. Use to_numpy() for a copy, or `array`.")
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, self._device._backend.index) if self._gpu() else (_DLPACK_CPU, 0)

    def __dlpack__(self, **options: Any) -> Any:
        return self._device._backend.call(partial(self.array.__dlpack__, **options))

    # Closing

    @property
    def closed(self) -> bool:
        """Whether `close` has been called. Using a closed buffer raises `UsageError`."""
        return self._allocation is None

    def close(self) -> None:
        """Wait for the buffer's queued copies, and drop its reference to the memory.

        Slices and arrays over it stay valid. Closing it again does nothing.
        """
        if self._allocation:
            holds = self._allocation.holds
            # There is nothing to wait for if the device is lost, or in a forked child.
            with contextlib.suppress(DeviceError, UsageError):
                self._live_allocation().wait()
            self._allocation = None
            holds.poll()

    def __enter__(self) -> Self:
        self._live_allocation()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _live_allocation(self) -> Allocation:
        """Return the allocation, or raise `UsageError` if it is closed or came through a fork."""
        if (allocation := self._allocation) is None:
            raise UsageError("This buffer is closed. Use it inside its `with` block.")
        allocation.check_process()
        return allocation


def _copy(target: copying.Side, source: copying.Side, stream: Stream | None) -> Event | None:
    if stream is not None:
        return copying.copy_later(target, source, stream)
    copying.copy_now(target, source)
    return None

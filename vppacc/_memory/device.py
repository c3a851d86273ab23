"""A device: a back end's primitives, with the caches that stand on them."""

from __future__ import annotations

import math
import os
import threading
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from vppacc._backends import discovery
from vppacc._backends.interface import Backend, DeviceArray, Event, Kind, Space, Stream
from vppacc._backends.machine import total_memory
from vppacc._errors import OutOfMemory, UsageError
from vppacc._memory.allocation import Allocation, open_block
from vppacc._memory.arguments import ShapeLike, plain_dtype, whole_number, whole_shape
from vppacc._memory.buffers import BaseBuffer
from vppacc._memory.cache import Cache, MemoryStats, new_cache, size_class
from vppacc._memory.copying import host_array, is_on_gpu
from vppacc._memory.handle import Contents, IpcHandle
from vppacc._memory.holds import Holds
from vppacc._memory.ledger import IpcError

_IDLE_SHARE = 4  # a cache keeps at most a quarter of its memory idle


class Device:
    """A GPU, the CPU or an emulated device. `get_device` gives the one object for each."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._properties = backend.properties()
        self._holds = holds = Holds(backend)
        device_limit, host_limit = self.total_memory // _IDLE_SHARE, total_memory() // _IDLE_SHARE
        self._device_cache = self._host_cache = new_cache(
            backend, Space.DEVICE, device_limit, holds
        )
        if not backend.unified:
            self._host_cache = new_cache(backend, Space.HOST, host_limit, holds)

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.model}>"

    def __str__(self) -> str:
        return self.name

    @property
    def kind(self) -> Kind:
        """`"cuda"`, `"cpu"` or `"emu"`."""
        return self._backend.kind

    @property
    def index(self) -> int:
        return self._backend.index

    @property
    def name(self) -> str:
        """What `get_device` takes to give this device, such as `"cuda:0"`."""
        return self._backend.name

    @property
    def model(self) -> str:
        """The maker's name for it."""
        return self._properties.model

    @property
    def processors(self) -> int:
        """A GPU's multiprocessors, or the cores that this process may use."""
        return self._properties.processors

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        return self._properties.compute_capability

    @property
    def unified_memory(self) -> bool:
        """Whether kernels work on host memory itself, so that nothing is copied."""
        return self._backend.unified

    @property
    def total_memory(self) -> int:
        return self._properties.total_memory

    @property
    def free_memory(self) -> int:
        return self._backend.free_memory()

    # Streams

    def create_stream(self) -> Stream:
        """A new stream, which is ordered against no other."""
        return self._backend.create_stream()

    def foreign_stream(self, stream: object) -> Stream:
        """Use another library's stream on this GPU, or its pointer, without owning it."""
        if not isinstance(stream, Stream):
            return self._backend.foreign_stream(stream)
        if stream._backend is not self._backend:
            raise ValueError(f"The stream is on {stream._backend.name}. Use one of {self}.")
        return stream

    def synchronize(self) -> None:
        """Block until all of this process's work on the device has ended."""
        self._backend.synchronize()
        self._holds.settle()

    # Buffers

    def allocate(self, shape: ShapeLike, dtype: DTypeLike = np.uint8) -> DeviceBuffer:
        """Device memory, with whatever was in it before."""
        dimensions, dtype = whole_shape(shape), plain_dtype(dtype)
        allocation = self._allocate(math.prod(dimensions) * dtype.itemsize, pinned=False)
        return DeviceBuffer(self, allocation, allocation.address, dimensions, dtype)

    def allocate_pinned(self, shape: ShapeLike, dtype: DTypeLike = np.uint8) -> PinnedBuffer:
        """Host memory that this device copies at full speed, and while the caller goes on."""
        dimensions, dtype = whole_shape(shape), plain_dtype(dtype)
        allocation = self._allocate(math.prod(dimensions) * dtype.itemsize, pinned=True)
        return PinnedBuffer(self, allocation, allocation.address, dimensions, dtype)

    def upload(self, data: Any, *, stream: Stream | None = None) -> DeviceBuffer:
        """A new buffer with a copy of an array, bytes or any device's buffer."""
        if not isinstance(data, BaseBuffer):
            data = (
                self._wrap_gpu_array(data, written=False, stream=stream)
                if is_on_gpu(data)
                else host_array(data)
            )
        buffer = self.allocate(data.shape, data.dtype)
        buffer.copy_from(data, stream=stream)
        return buffer

    def borrow(self, array: Any) -> DeviceBuffer:
        """A buffer over a contiguous array on this device, which it keeps alive.

        It is ordered after the caller's current stream. Host arrays count as `cpu`'s and `emu`'s.
        """
        if isinstance(array, DeviceBuffer):
            if array.device is self:
                return array.view(array.dtype, array.shape)
        elif is_on_gpu(array):
            if borrowed := self._backend.borrow(array):
                return self._wrap(*borrowed)
        elif self._backend.xp is np:
            return self._wrap(host_array(array), None)
        raise UsageError(f"The array is not on {self}. Move it there, or copy it with upload.")

    def foreign_buffer(
        self, ptr: SupportsIndex, nbytes: SupportsIndex, owner: object = None
    ) -> DeviceBuffer:
        """Bytes at an address on this device, taken on trust. It keeps `owner` alive."""
        nbytes = whole_number(nbytes, "nbytes")
        allocation = Allocation(self._holds, whole_number(ptr, "ptr", 1), nbytes, (owner,))
        return DeviceBuffer(self, allocation, allocation.address, (nbytes,), np.dtype(np.uint8))

    def open_ipc(self, handle: IpcHandle) -> DeviceBuffer:
        """The memory that `export_ipc` named, to read and write. Close it to let it be reused."""
        if not isinstance(handle, IpcHandle):
            raise TypeError(f"A {type(handle).__name__} is no handle. Make one with IpcHandle.")
        ticket, origin, offset, shape, dtype = handle._contents
        # Another process may number its GPUs otherwise.
        is_ours = ticket.pid == os.getpid()
        if origin.partition(":")[0] != self.kind or (is_ours and origin != self.name):
            raise IpcError(f"The buffer is on {origin}, not {self}. Use get_device(handle.device).")
        opened = open_block(self._backend, ticket)
        allocation = Allocation(self._holds, opened.address, opened.nbytes, opened)
        return DeviceBuffer(self, allocation, opened.address + offset, shape, dtype)

    def _allocate(self, nbytes: int, pinned: bool) -> Allocation:
        if nbytes > (total := total_memory() if pinned else self.total_memory):
            raise OutOfMemory(
                f"{nbytes:,} bytes were asked for, and there are {total:,} in all. "
                "Use smaller buffers."
            )
        self._holds.tidy()
        lease = self._cache(pinned).take(nbytes, 0, self._shares(pinned))
        return Allocation(self._holds, lease.address, nbytes, lease)

    def _wrap(self, array: DeviceArray, arrival: Event | None) -> DeviceBuffer:
        if not array.flags.c_contiguous:
            raise ValueError("The array is strided. Pass a contiguous one.")
        allocation = Allocation(self._holds, self._backend.address(array), array.nbytes, array)
        allocation.arrival = arrival
        allocation.writable = not isinstance(array, np.ndarray) or array.flags.writeable
        return DeviceBuffer(self, allocation, allocation.address, array.shape, array.dtype)

    @staticmethod
    def _wrap_gpu_array(array: Any, written: bool, stream: Stream | None = None) -> DeviceBuffer:
        """Wrap another library's array, on any GPU, as the source or the target of a copy.

        A source may be strided. `stream` is the one that will make the copy, if it is queued.
        """
        gpu = open_device("cuda", discovery.gpu_index_of(array))
        if not (borrowed := gpu._backend.borrow(array)):
            raise UsageError("The array is in no CUDA memory. Move it to the host first.")
        view, arrival = borrowed
        if not written and not view.flags.c_contiguous:
            view, arrival = gpu._compact(view, stream)
        return gpu._wrap(view, arrival)

    def _compact(self, strided: DeviceArray, after: Stream | None) -> tuple[DeviceArray, Event]:
        """Queue a contiguous copy of a CuPy array, and return it with the event that ends it.

        The copy runs on the caller's current stream, behind the work queued on `after`. The
        source is held until then, since its library would reuse the memory as soon as it is
        dropped.
        """
        current = self._backend.caller_stream()
        if isinstance(after, Stream):  # anything else is refused by the copy that follows
            current.wait(after.record())
        try:
            contiguous = self._backend.call(strided.copy)
            end = current.record()
            self._holds.until_done(end, strided)
        except BaseException:
            self._backend.quiesce()  # nothing holds the source, so the copy must end here
            raise
        return contiguous, end

    def _borrow(self, array: object) -> tuple[DeviceArray, Event] | None:
        """A buffer or a GPU's array, and the event after which it is written; if it lies here."""
        if isinstance(array, DeviceBuffer):
            return array._lend() if array.device is self else None
        return self._backend.borrow(array)

    # Accounts

    def memory_stats(self, *, pinned: bool = False) -> MemoryStats:
        """The accounts of this device's memory, or of the pinned host memory that serves it."""
        self._holds.settle()
        return self._cache(pinned).stats()

    def preallocate(self, nbytes: int, count: int = 1, *, pinned: bool = False) -> None:
        """Cache blocks for `count` buffers of that size, raising the cache's limit if need be."""
        nbytes, count = whole_number(nbytes, "nbytes"), whole_number(count, "count")
        held = [self._allocate(nbytes, pinned) for _ in range(count)]
        cache = self._cache(pinned)
        cache.limit(max(cache.idle_limit, len(held) * size_class(nbytes)))

    def set_cache_limit(self, nbytes: int, *, pinned: bool = False) -> None:
        """Keep at most this many idle bytes. At first it is a quarter of the memory."""
        self._cache(pinned).limit(whole_number(nbytes, "nbytes"))

    def trim(self) -> None:
        """Give all idle device and pinned memory back to the system."""
        self._holds.settle(wait=True)
        self._device_cache.trim()
        self._host_cache.trim()

    def _cache(self, pinned: bool) -> Cache:
        return self._host_cache if pinned else self._device_cache

    def _shares(self, pinned: bool) -> bool:
        """Whether users' buffers need the shared space, so that any of them can be exported."""
        return not pinned and self._backend.shareable is Space.SHARED


class PinnedBuffer(BaseBuffer[Device]):
    """Host memory that a device copies at full speed, from `Device.allocate_pinned`."""

    __slots__ = ()


class DeviceBuffer(BaseBuffer[Device]):
    """Memory on a device, from `Device.allocate`, `upload`, `borrow` or `open_ipc`.

    It is freed once it, its slices and the arrays over them are all dropped or closed, and no
    stream or process still uses it.
    """

    __slots__ = ()

    def export_ipc(self) -> IpcHandle:
        """Wait for the device, and return a handle that is good while this memory is held."""
        allocation = self._open()
        ticket = allocation.export()
        allocation.wait()
        self._device._backend.synchronize()
        offset = self._ptr - allocation.address
        return IpcHandle(
            Contents(ticket, self._device.name, offset, self._shape, self._dtype).pack()
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._gpu():
            raise AttributeError("Only a buffer on a GPU has __cuda_array_interface__.")
        self._lent = self._open()  # the consumer keeps this object, which may then be closed
        self._lent.wait()  # and may ignore the stream
        return dict(self._device._backend.call(getattr, self.array, "__cuda_array_interface__"))

    def _gpu(self) -> Backend | None:
        backend = self._device._backend
        return None if backend.xp is np else backend

    def _lend(self) -> tuple[DeviceArray, Event]:
        """For the runtime, which holds the array until its work on it has ended."""
        stream = self._device._backend.caller_stream()
        self._open().precede(stream)
        return self._as_array(), stream.record()


_devices: dict[tuple[str, int], Device] = {}
_lock = threading.Lock()


def _forget_devices() -> None:
    """A forked child starts afresh: another thread may have been inside a cache."""
    global _lock
    _lock = threading.Lock()
    _devices.clear()


os.register_at_fork(after_in_child=_forget_devices)


def open_device(kind: str, index: int) -> Device:
    with _lock:
        if (kind, index) not in _devices:
            _devices[kind, index] = Device(discovery.open_backend(kind, index))
        return _devices[kind, index]

"""A device: a back end's primitives, with the caches that stand on them."""

from __future__ import annotations

from vppacc._backends.interface import Backend, Kind, Space
from vppacc._backends.machine import total_memory
from vppacc._memory.cache import MemoryStats, new_cache
from vppacc._memory.holds import Holds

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

    def memory_stats(self, *, pinned: bool = False) -> MemoryStats:
        """The accounts of this device's memory, or of the pinned host memory that serves it."""
        return (self._host_cache if pinned else self._device_cache).stats()

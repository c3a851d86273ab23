"""The host's own memory: allocating it within what the machine has, and viewing it as arrays."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from vppacc._backends.interface import Shape
from vppacc._errors import OutOfMemory

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 256  # what cudaMalloc gives, so that kernels may assume the same everywhere
_HUGE_PAGE = 2 << 20
_WORTH_CHECKING = 64 << 20  # asking what is free costs more than a small allocation does

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.free.argtypes = [ctypes.c_void_p]
_libc.free.restype = None


class _Window(ctypes.c_ubyte * (1 << 47)):  # type: ignore[misc]
    """The memory from an address on. As an array's base, it lives as long as any view does."""

    __slots__ = ("owner",)


def host_view(address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> HostArray:
    """A contiguous array over host memory. It and all its views keep `owner` alive."""
    window = _Window.from_address(address)
    window.owner = owner
    return np.ndarray(shape, dtype, window)


def _meminfo(*fields: str) -> int:
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(line[1]) << 10 for line in lines if line[0].rstrip(":") in fields)


@functools.cache
def total_memory() -> int:
    """The machine's memory, or the limit of this process's control group if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    group = Path("/sys/fs/cgroup")
    membership = Path("/proc/self/cgroup")
    if membership.exists():
        group /= membership.read_text().rpartition("0::/")[2].strip()
    for limit in (folder / "memory.max" for folder in (group, *group.parents)):
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


class Heap:
    """Counts the host memory that the library holds.

    Linux grants more than it has and kills the process when the pages are touched, so a size
    that cannot be had must be refused here.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._held = 0

    def available(self) -> int:
        return max(0, min(_meminfo("MemAvailable", "SwapFree"), total_memory() - self._held))

    def require(self, nbytes: int) -> None:
        """Raise `OutOfMemory` unless the machine has that much to spare."""
        doubtful = nbytes >= _WORTH_CHECKING or self._held + nbytes > total_memory()
        if doubtful and nbytes > (available := self.available()):
            raise OutOfMemory(
                f"{nbytes:,} bytes of host memory were asked for, and {available:,} are free. "
                "Use smaller buffers, or keep fewer results."
            )

    def add(self, address: int, nbytes: int) -> None:
        self._sizes[address] = nbytes
        self._held += nbytes

    def remove(self, address: int) -> None:
        nbytes = self._sizes.pop(address)
        self._held -= nbytes

    def allocate(self, nbytes: int) -> int:
        self.require(nbytes)
        alignment = next((n for n in (_HUGE_PAGE, mmap.PAGESIZE) if nbytes >= n), ALIGNMENT)
        pointer = ctypes.c_void_p()
        if _libc.posix_memalign(ctypes.byref(pointer), alignment, nbytes) or not pointer.value:
            raise OutOfMemory(f"The system refused {nbytes:,} bytes. Use smaller buffers.")
        if alignment == _HUGE_PAGE:
            _libc.madvise(pointer, nbytes, mmap.MADV_HUGEPAGE)
        self.add(pointer.value, nbytes)
        return pointer.value

    def free(self, address: int) -> None:
        self.remove(address)
        _libc.free(address)


heap = Heap()

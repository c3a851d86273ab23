"""A stand-in on the host for an IPC stream or file on a device.

The shadow is as large as the original but holds only its metadata; the rest is pages that are never
touched, and cost nothing. pyarrow reads it without a copy, and so works out for every type where
each buffer lies. The same offsets then apply on the device.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import numpy as np
import pyarrow as pa

import vppacc as vpp

_MAP_NORESERVE = 0x4000  # a GPU may have more memory than its host
_HEAD_BYTES = 72
_ALIGNMENT = 8  # that of the widest item that a column's `values` have


class NotInPlace(ValueError):
    """The data may be sound, but a kernel cannot use it where it lies."""


def _first_aligned(data: vpp.DeviceBuffer) -> int:
    """Return the offset of the first byte whose address suits every type of item."""
    # `ptr` would tell too, but on a GPU, asking for it makes the memory slower to reuse.
    for offset in range(_ALIGNMENT):
        with contextlib.suppress(ValueError):
            data[offset : offset + _ALIGNMENT].view(np.int64)
            return offset
    return 0  # the buffer is too short to hold any data


class Shadow:
    def __init__(self, buffer: vpp.DeviceBuffer) -> None:
        self.data = buffer.view(np.uint8)
        self.nbytes = len(self.data)
        self._first_aligned = _first_aligned(self.data)
        self._pages = mmap.mmap(-1, self.nbytes or 1, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        # Whatever pyarrow makes or exports from the shadow keeps the device's memory alive too.
        self.stream = pa.foreign_buffer(self._address, self.nbytes, (self._pages, self.data))
        self.head = self._copy(slice(0, min(self.nbytes, _HEAD_BYTES)))
        """Enough of the first bytes to tell the format, and where a file's stream starts."""

    def fetch(self, position: int, size: int) -> bytes:
        """Copy bytes from the device to the same place in the shadow, and return them."""
        if position < 0 or not 0 <= size <= self.nbytes - position:
            raise ValueError("its metadata runs past the end of the buffer")
        place = slice(position, position + size)
        return self.head[place] if place.stop <= len(self.head) else self._copy(place)

    def _copy(self, place: slice) -> bytes:
        self.data[place].copy_to(memoryview(self._pages)[place])
        return self._pages[place]

    def offset_of(self, address: int) -> int | None:
        offset = address - self._address
        return offset if 0 <= offset <= self.nbytes else None

    def start_of(self, buffer: pa.Buffer) -> int:
        """Return where a buffer that pyarrow found in the shadow starts, or raise `NotInPlace`."""
        if (offset := self.offset_of(buffer.address)) is None:
            raise NotInPlace("pyarrow had to copy its buffers")
        return offset

    def skew_of(self, buffer: pa.Buffer | None) -> int:
        """Return how many bytes a buffer starts after an address that suits every type of item."""
        if buffer is None or not buffer.size:
            return 0
        return (self.start_of(buffer) - self._first_aligned) % _ALIGNMENT

    def on_device(self, buffer: pa.Buffer | None) -> vpp.DeviceBuffer | None:
        """Return the real bytes of a buffer that pyarrow found in the shadow."""
        if buffer is None:
            return None
        start = self.start_of(buffer) if buffer.size else 0
        return self.data[start : start + buffer.size]

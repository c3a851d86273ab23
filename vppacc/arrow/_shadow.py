"""A stand-in on the host for an IPC stream or file on a device.

The shadow is as large as the original but holds only its metadata; the rest is pages that are never
touched, and cost nothing. pyarrow reads it without a copy, and so works out for every type where
each buffer lies. The same offsets then apply on the device.
"""

from __future__ import annotations

import ctypes
import mmap

import numpy as np
import pyarrow as pa

import vppacc as vpp

_MAP_NORESERVE = 0x4000  # a GPU may have more memory than its host
_HEAD_BYTES = 72
_WIDEST_ITEM = np.dtype(np.int64)


class NotInPlace(ValueError):
    """The data may be sound, but a kernel cannot use it where it lies."""


class Shadow:
    def __init__(self, buffer: vpp.DeviceBuffer) -> None:
        self.data = buffer.view(np.uint8)
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        self._pages = mmap.mmap(-1, len(self.data) or 1, flags)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        # Whatever pyarrow makes or exports from the shadow keeps the device's memory alive too.
        self.stream = pa.foreign_buffer(self._address, len(self.data), (self._pages, self.data))
        self.head = self.fetch(0, min(len(self), _HEAD_BYTES))
        """Enough of the first bytes to tell the format, and where a file's stream starts."""

    def __len__(self) -> int:
        return len(self.data)

    def fetch(self, position: int, size: int) -> bytes:
        """Copy bytes from the device to the same place in the shadow, and return them."""
        if position < 0 or not 0 <= size <= len(self) - position:
            raise ValueError("its metadata runs past the end of the buffer")
        place = slice(position, position + size)
        self.data[place].copy_to(memoryview(self._pages)[place])
        return self._pages[place]

    def offset_of(self, address: int) -> int | None:
        offset = address - self._address
        return offset if 0 <= offset <= len(self.data) else None

    def on_device(self, buffer: pa.Buffer | None) -> vpp.DeviceBuffer | None:
        """The real bytes of a buffer that pyarrow found in the shadow."""
        if buffer is None:
            return None
        if not buffer.size:
            return self.data[:0]
        if (offset := self.offset_of(buffer.address)) is None:
            raise NotInPlace("pyarrow had to copy its buffers")
        if not self._is_aligned(offset):
            raise NotInPlace("its buffers are not aligned")
        return self.data[offset : offset + buffer.size]

    def _is_aligned(self, offset: int) -> bool:
        # `ptr` would tell too, but on a GPU, asking for it makes the memory slower to reuse.
        start = offset % _WIDEST_ITEM.itemsize
        try:
            self.data[start : start + _WIDEST_ITEM.itemsize].view(_WIDEST_ITEM)
        except ValueError:
            return False
        return True

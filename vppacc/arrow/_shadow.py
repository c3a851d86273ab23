"""A stand-in on the host for an IPC stream on a device.

The shadow is as large as the stream but holds only its metadata; the rest is pages that are never
touched, and cost nothing. pyarrow reads it without a copy, and so works out for every type where
each buffer lies. The same offsets then apply on the device.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

import vppacc as vpp

_MAP_NORESERVE = 0x4000  # a GPU may have more memory than its host
_WORD = 4
_CONTINUATION = -1
_FILE_MAGIC = b"ARROW1\0\0"


class Shadow:
    def __init__(self, buffer: vpp.DeviceBuffer) -> None:
        self.data = buffer.view(np.uint8)
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        self._pages = mmap.mmap(-1, len(self.data) or 1, flags)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        # Whatever pyarrow makes or exports from the shadow keeps the device's memory alive too.
        self.stream = pa.foreign_buffer(self._address, len(self.data), (self._pages, self.data))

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
            raise ValueError("its buffers are not usable where they lie")
        return self.data[offset : offset + buffer.size]

    def fetch_metadata(self) -> pa.Buffer:
        """Copy each message's header from the device, and return the part that is the stream."""
        start = self._skip_file_magic()
        return self.stream[start : max(self._message_ends(start), default=start)]

    def _skip_file_magic(self) -> int:
        """A file is a stream between a padded mark and a footer."""
        position = 0
        if self._fetch(0, len(_FILE_MAGIC)) == _FILE_MAGIC:
            position = len(_FILE_MAGIC)
            while not self._fetch_word(position):
                position += _WORD
        return position

    def _message_ends(self, position: int) -> Iterator[int]:
        reader = pa.BufferReader(self.stream)
        while position < len(self.data):
            reader.seek(position)
            if (size := self._fetch_word(position)) == _CONTINUATION:
                position += _WORD
                size = self._fetch_word(position)
            if not size:
                return
            self._fetch(position + _WORD, size)
            pa.ipc.read_message(reader)  # which steps over the body
            position = reader.tell()
            yield position

    def _fetch_word(self, position: int) -> int:
        return int.from_bytes(self._fetch(position, _WORD), "little", signed=True)

    def _fetch(self, position: int, size: int) -> bytes:
        if not 0 <= size <= len(self.data) - position:
            raise ValueError("a message runs past the end of the buffer")
        place = slice(position, position + size)
        self.data[place].copy_to(memoryview(self._pages)[place])
        return self._pages[place]

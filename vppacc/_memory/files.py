"""Binary file objects over a buffer."""

from __future__ import annotations

import errno
import io
import operator
from typing import Any, SupportsIndex

import numpy as np

from vppacc._memory.arguments import whole_number
from vppacc._memory.buffers import BaseBuffer
from vppacc._memory.copying import host_array, is_on_gpu
from vppacc._memory.device import DeviceBuffer

_FIRST_LOOK = 256  # for a line's end; each further look is twice as long


def _as_bytes(data: Any) -> Any:
    array = host_array(data)
    if not array.flags.c_contiguous:
        raise BufferError("The data is strided. Pass a contiguous array.")
    return array.reshape(-1).view(np.uint8)


class _BufferFile(io.BufferedIOBase):
    def __init__(self, buffer: DeviceBuffer) -> None:
        if not isinstance(buffer, BaseBuffer):
            raise TypeError(f"A {type(buffer).__name__} is no buffer. Use Device.upload first.")
        self._bytes = buffer.view(np.uint8)
        self._position = 0

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file.")

    def seekable(self) -> bool:
        self._check_open()
        return True

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: SupportsIndex, whence: int = io.SEEK_SET, /) -> int:
        origins = {io.SEEK_CUR: self.tell(), io.SEEK_END: len(self._bytes)}
        if whence == io.SEEK_SET:
            position = whole_number(offset, "A position")
        elif whence in origins:
            position = max(0, origins[whence] + operator.index(offset))
        else:
            raise ValueError(f"whence is {whence!r}. Use 0, 1 or 2.")
        if position != self._position:
            self.flush()
            self._position = position
        return position

    def close(self) -> None:
        """The buffer itself stays open."""
        try:
            super().close()
        finally:
            self.__dict__.pop("_bytes", None)


class BufferReader(_BufferFile):
    """Reads a buffer as a binary file."""

    def readable(self) -> bool:
        self._check_open()
        return True

    def read_slice(self, size: SupportsIndex | None = -1, /) -> DeviceBuffer:
        """The next `size` bytes, or all that are left, where they lie: nothing is copied."""
        start = self.tell()
        size = -1 if size is None else operator.index(size)
        piece = self._bytes[start : None if size < 0 else start + size]
        self._position += len(piece)
        return piece

    def read(self, size: SupportsIndex | None = -1, /) -> bytes:
        return self.read_slice(size).to_numpy().tobytes()

    def read1(self, size: SupportsIndex | None = -1, /) -> bytes:
        return self.read(size)

    def readinto(self, target: Any, /) -> int:
        self._check_open()
        if is_on_gpu(target):
            if not isinstance(target, BaseBuffer):
                target = self._bytes.device._wrap_gpu_array(target, written=True)
            room = target.view(np.uint8)
        else:
            room = _as_bytes(target)
            if not room.flags.writeable:
                raise TypeError("The target is read-only. Pass a bytearray or an array.")
        piece = self.read_slice(len(room))
        piece.copy_to(room[: len(piece)])
        return len(piece)

    def readline(self, size: SupportsIndex | None = -1, /) -> bytes:
        start = self.tell()
        rest = self.read_slice(size)
        line = bytearray()
        while len(line) < len(rest) and not line.endswith(b"\n"):
            more = rest[len(line) : 2 * len(line) + _FIRST_LOOK].to_numpy().tobytes()
            text, newline, _ = more.partition(b"\n")
            line += text + newline
        self._position = start + len(line)
        return bytes(line)


class BufferWriter(_BufferFile):
    """Writes a buffer as a binary file that cannot grow.

    Writes that are smaller than `buffer_size` gather in pinned memory until `flush` or `close`.
    """

    _gathered = 0  # the bytes just before the position that are yet to be copied

    def __init__(self, buffer: DeviceBuffer, buffer_size: SupportsIndex = 0) -> None:
        super().__init__(buffer)
        buffer._side(written=True)  # refuses a read-only one now, not at the first flush
        self._room = min(whole_number(buffer_size, "buffer_size"), buffer.nbytes)
        if self._room:
            self._pinned = buffer.device.allocate_pinned(self._room)

    def writable(self) -> bool:
        self._check_open()
        return True

    def write(self, data: Any, /) -> int:
        """Write bytes, an array or another buffer. One that does not fit writes nothing."""
        start = self.tell()
        if not isinstance(data, BaseBuffer) and is_on_gpu(data):
            data = self._bytes.device._wrap_gpu_array(data, written=False)
        on_host = not isinstance(data, BaseBuffer)
        source = _as_bytes(data) if on_host else data.view(np.uint8)
        size = len(source)
        if size and start + size > len(self._bytes):
            raise OSError(
                errno.ENOSPC,
                f"{size:,} bytes at {start:,} do not fit in a buffer of {len(self._bytes):,}. "
                "Allocate a larger one.",
            )
        gathers = on_host and size < self._room
        if not gathers or self._gathered + size > self._room:
            self.flush()
        if gathers:
            self._pinned._as_array()[self._gathered : self._gathered + size] = source
            self._gathered += size
        else:
            self._bytes[start : start + size].copy_from(source)
        self._position += size
        return size

    def flush(self) -> None:
        self._check_open()
        if self._gathered:
            end = self._position
            self._bytes[end - self._gathered : end].copy_from(self._pinned[: self._gathered])
            self._gathered = 0

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.__dict__.pop("_pinned", None)

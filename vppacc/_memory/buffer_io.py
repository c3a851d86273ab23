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

_FIRST_LOOK = 256  # bytes that `readline` fetches first; each further fetch is twice as long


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
        """Return `True`."""
        self._check_open()
        return True

    def tell(self) -> int:
        """Return the position, in bytes from the start of the buffer."""
        self._check_open()
        return self._position

    def seek(self, offset: SupportsIndex, whence: int = io.SEEK_SET, /) -> int:
        """Move to a position, which may be past the end, and return it.

        Args:
            offset: A distance in bytes.
            whence: Where it is from: 0 is the start, 1 the current position, and 2 the end.
        """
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
        """Flush and close the file. The buffer itself stays open."""
        try:
            super().close()
        finally:
            self.__dict__.pop("_bytes", None)


class BufferReader(_BufferFile):
    """A seekable binary file that reads a buffer's bytes.

    Args:
        buffer: The buffer to read. Its memory is kept alive until the reader is closed.

    Example:
        >>> with vpp.BufferReader(vpp.get_device().upload(b"head, body")) as reader:
        ...     reader.read(6), reader.read_slice().nbytes
        (b'head, ', 4)
    """

    def readable(self) -> bool:
        """Return `True`."""
        self._check_open()
        return True

    def read_slice(self, size: SupportsIndex | None = -1, /) -> DeviceBuffer:
        """Return the next bytes as a buffer over the same memory. Nothing is copied.

        Args:
            size: The most bytes to take. `None` or a negative number takes all that are left.
        """
        start = self.tell()
        size = -1 if size is None else operator.index(size)
        piece = self._bytes[start : None if size < 0 else start + size]
        self._position += len(piece)
        return piece

    def read(self, size: SupportsIndex | None = -1, /) -> bytes:
        """Copy up to `size` bytes to the host; by default, all that are left."""
        return self.read_slice(size).to_numpy().tobytes()

    def read1(self, size: SupportsIndex | None = -1, /) -> bytes:
        """Do the same as `read`."""
        return self.read(size)

    def readinto(self, target: Any, /) -> int:
        """Fill `target` as far as the remaining bytes go, and return how many were copied.

        Args:
            target: A `bytearray`, or a writable, contiguous array or buffer of any device.
        """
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
        """Copy the bytes up to and including the next newline, but at most `size`, to the host."""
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
    """A seekable binary file that writes into a buffer, and cannot grow beyond it.

    Args:
        buffer: The buffer to write. Its memory is kept alive until the writer is closed.
        buffer_size: Writes from the host of fewer bytes than this gather in pinned memory, until
            that is full or until `flush`, `seek` or `close`. With 0, each is copied at once.

    Raises:
        ValueError: The buffer is read-only.

    Example:
        >>> buffer = vpp.get_device().allocate(4)
        >>> with vpp.BufferWriter(buffer, buffer_size=4096) as writer:
        ...     writer.write(b"ab") + writer.write(b"cd")
        4
        >>> buffer.to_numpy().tobytes()
        b'abcd'
    """

    _gathered = 0  # the bytes just before the position that are yet to be copied

    def __init__(self, buffer: DeviceBuffer, buffer_size: SupportsIndex = 0) -> None:
        super().__init__(buffer)
        buffer._side(written=True)  # refuses a read-only one now, not at the first flush
        self._room = min(whole_number(buffer_size, "buffer_size"), buffer.nbytes)
        if self._room:
            self._pinned = buffer.device.allocate_pinned(self._room)

    def writable(self) -> bool:
        """Return `True`."""
        self._check_open()
        return True

    def write(self, data: Any, /) -> int:
        """Write bytes, or an array or a buffer of any device, and return the number of bytes.

        Raises:
            OSError: The data does not fit (`ENOSPC`). Nothing has been written.
            BufferError: `data` is a strided host array.
        """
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
        """Copy the gathered writes into the buffer, and wait for that."""
        self._check_open()
        if self._gathered:
            end = self._position
            self._bytes[end - self._gathered : end].copy_from(self._pinned[: self._gathered])
            self._gathered = 0

    def close(self) -> None:
        """Flush and close the file. The buffer itself stays open."""
        try:
            super().close()
        finally:
            self.__dict__.pop("_pinned", None)

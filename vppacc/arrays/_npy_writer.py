"""Writing a new `.npy` file, block by block."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import mmap
import os
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Shape, strides_of


class NpyWriter:
    """Takes slice assignments that cover the array once, in C order."""

    def __init__(self, file: BinaryIO, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._file = file
        self._shape = shape
        self._strides = strides_of(shape, dtype.itemsize)
        header = _header(shape, dtype)
        self._offset = len(header)
        self._size = len(header) + math.prod(shape) * dtype.itemsize
        self._is_new_file = _is_new_file(file)
        with self._naming_the_file():
            if self._is_new_file:
                # Writing is quicker so, and a full disk shows now. Under a memory map, it would
                # kill the process.
                os.posix_fallocate(file.fileno(), 0, self._size)
            self._append(memoryview(header))

    def __setitem__(self, slices: tuple[slice, ...], items: NDArray[Any]) -> None:
        if not items.nbytes:
            return
        with self._naming_the_file():
            if items.shape[1:] == self._shape[1:]:
                self._append(np.ascontiguousarray(items).reshape(-1).view(np.uint8).data)
            else:
                self._write_tile(slices, items)

    def _append(self, data: memoryview) -> None:
        while data:
            data = data[self._file.write(data) :]

    def _write_tile(self, slices: tuple[slice, ...], items: NDArray[Any]) -> None:
        """Through a memory map, since a tile may be thousands of short stretches of the file."""
        if not self._is_new_file:
            raise OSError(errno.ESPIPE, "Tiles cannot be written in order. Cut only the rows")
        corner = zip(slices, self._strides, strict=False)
        offset = self._offset + sum(axis.start * stride for axis, stride in corner)
        with mmap.mmap(self._file.fileno(), self._size) as mapped:
            np.ndarray(items.shape, items.dtype, mapped, offset, self._strides)[...] = items

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self._file.name
            raise


def _is_new_file(file: BinaryIO) -> bool:
    """A pipe, a device or a redirected standard output can only be appended to."""
    status, flags = os.fstat(file.fileno()), fcntl.fcntl(file, fcntl.F_GETFL)
    is_empty = stat.S_ISREG(status.st_mode) and not status.st_size
    return is_empty and flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR


def _header(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    """NumPy's public writers refuse a field's name that is not Latin-1, so it is escaped here."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, length_bytes = (1, 2) if len(text) < 65_000 else (2, 4)
    magic = np.lib.format.magic(version, 0)
    text += b" " * (-(len(magic) + length_bytes + len(text) + 1) % 64) + b"\n"
    return magic + len(text).to_bytes(length_bytes, "little") + text

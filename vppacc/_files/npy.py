"""NumPy's `.npy` format: a header, and then the items as they lie in memory."""

from __future__ import annotations

import errno
import fcntl
import io
import math
import mmap
import os
import stat
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from vppacc._files.inspecting import naming
from vppacc._files.streams import read_up_to, write_all

_LONGEST_HEADER = 1 << 20  # NumPy's own limit refuses records of a few hundred fields
_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
"""For each, the bytes that give the header's length, and the encoding of its text."""

MAGIC = npy_format.MAGIC_PREFIX


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_transposed: bool
    """Whether its items are in Fortran's order, and that is not C's order too."""

    @property
    def nbytes(self) -> int:
        """Those of the array."""
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: BinaryIO) -> Header:
    """From a file or a stream whose `MAGIC` has been read. Raises `ValueError` for damage."""
    try:
        length_bytes, encoding = _VERSIONS[bytes(read_up_to(file, 2))]
        length = int.from_bytes(read_up_to(file, length_bytes), "little")
        if len(text := read_up_to(file, min(length, _LONGEST_HEADER))) < length:
            raise ValueError(f"It claims {length:,} bytes.")
        # NumPy has no public reader of version 3. With its text escaped, that is version 2.
        escaped = str(text, encoding).encode("latin-1", "backslashreplace")
        header = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        shape, is_fortran, dtype = npy_format.read_array_header_2_0(header, len(escaped))
        if min(shape, default=0) < 0:
            raise ValueError(f"The shape is {shape}.")
    except (OSError, Warning):
        raise
    except Exception as error:  # NumPy lets through whatever Python's own parser raises
        cause = "The .npy header is cut short, damaged or of an unknown version"
        raise ValueError(cause) from error
    shape = (*shape, *dtype.shape)  # an item that is itself an array adds axes
    has_two_axes = 0 not in shape and sum(length > 1 for length in shape) > 1
    return Header(shape, dtype.base, is_fortran and has_two_axes)


def header_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """For a flat array of numbers it has one size, so that a later one can replace the first.

    NumPy's public writers refuse a field's name that is not Latin-1, so it is escaped here.
    """
    description = npy_format.dtype_to_descr(dtype)
    text = f"{{'descr': {description!a}, 'fortran_order': False, 'shape': {shape}, }}".encode()
    version, length_bytes = (1, 2) if len(text) < 65_000 else (2, 4)
    magic = npy_format.magic(version, 0)
    text += b" " * (-(len(magic) + length_bytes + len(text) + 1) % 64) + b"\n"
    return magic + len(text).to_bytes(length_bytes, "little") + text


class Writer:
    """Takes slice assignments that cover the array once: in order, unless the file is new."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._file = file
        self._shape = shape
        header = header_for(shape, dtype)
        self._offset = len(header)
        self._size = len(header) + math.prod(shape) * dtype.itemsize
        self._is_new_file = is_new_file(file)
        if self._is_new_file:
            # Writing is quicker so, and a full disk shows now. Under a memory map, it would kill
            # the process.
            with naming(file):
                os.posix_fallocate(file.fileno(), 0, self._size)
        write_all(file, header)

    def __setitem__(self, slices: tuple[slice, ...], items: NDArray[Any]) -> None:
        if not items.nbytes:
            return
        if items.shape[1:] == self._shape[1:]:
            if self._is_new_file and slices:
                self._file.seek(self._offset + slices[0].start * (items.nbytes // len(items)))
            write_all(self._file, np.ascontiguousarray(items).reshape(-1).view(np.uint8).data)
            return
        with naming(self._file):
            if not self._is_new_file:
                raise OSError(errno.ESPIPE, "Tiles cannot be written in order. Cut only the rows")
            # Through a memory map, since a tile may be thousands of short stretches of the file.
            with mmap.mmap(self._file.fileno(), self._size) as mapped:
                np.ndarray(self._shape, items.dtype, mapped, self._offset)[slices] = items


def is_new_file(file: BinaryIO) -> bool:
    """A pipe, a device or a redirected standard output can only be appended to."""
    status, flags = os.fstat(file.fileno()), fcntl.fcntl(file, fcntl.F_GETFL)
    is_empty = stat.S_ISREG(status.st_mode) and not status.st_size
    return is_empty and flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR

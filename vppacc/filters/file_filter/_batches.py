"""Turning files into buffers of about one size: small ones packed, large ones cut in pieces."""

from __future__ import annotations

import errno
import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

import vppacc as vpp
from vppacc.filters._output import PATH_TYPES, File, Path, name_of
from vppacc.filters._streams import is_plain, read_into


class Batcher:
    """Makes the input buffers of one run. Take each from `batches` in a send body of its own."""

    def __init__(
        self, acc: vpp.VPP_ACC, dtype: np.dtype[Any], mode: vpp.FileMode, batch_size: int
    ) -> None:
        self._acc = acc
        self._dtype = dtype
        self._batch_items = max(1, batch_size // dtype.itemsize)
        bits = f"u{dtype.itemsize}"
        self._file_pool = acc.create_bufpool(vpp.input, mode, dtype=bits)
        self._stream_pool = acc.create_bufpool(vpp.input, dtype=bits)

    def batches(self, files: Iterable[File]) -> Iterator[vpp.Buffer]:
        packed, items = None, 0
        for file in files:
            count = self._items_to_pack(file) if isinstance(file, PATH_TYPES) else None
            if packed is not None and (count is None or items + count > self._batch_items):
                yield packed
                packed, items = None, 0
            if count:
                packed = self._acc.file_buf(self._file_pool, file, count)
                items += count
            elif count is None:
                yield from self._pieces(file)
        if packed is not None:
            yield packed

    def _items_to_pack(self, path: Path) -> int | None:
        """`None` unless this is a regular file that fits in a batch."""
        status = os.stat(path)
        if not _has_true_size(status):
            return 0 if stat.S_ISREG(status.st_mode) and _is_empty(path) else None
        count = self._whole_items(status.st_size, path)
        return count if count <= self._batch_items else None

    def _pieces(self, file: File) -> Iterator[vpp.Buffer]:
        if isinstance(file, PATH_TYPES):
            # Opened once, so that all pieces are of one file even if another takes its name.
            with open(file, "rb", buffering=0) as opened:
                yield from self._pieces(opened)
        elif is_plain(file) and _has_true_size(os.fstat(file.fileno())):
            yield from self._ranges(file)
        else:
            yield from self._stream(file)

    def _ranges(self, file: BinaryIO) -> Iterator[vpp.Buffer]:
        start = file.tell()
        items = self._whole_items(max(0, file.seek(0, os.SEEK_END) - start), file)
        for first in range(0, items, self._batch_items):
            count = min(self._batch_items, items - first)
            yield self._acc.file_buf(self._file_pool, file, count, first, header_bytes=start)

    def _stream(self, file: BinaryIO) -> Iterator[vpp.Buffer]:
        nbytes, count = 0, self._batch_items
        while count == self._batch_items:
            buffer = self._acc.alloc_buf(self._stream_pool, self._batch_items)
            filled = read_into(file, buffer.host.data.cast("B"))
            nbytes += filled
            self._whole_items(nbytes, file)
            count = filled // self._dtype.itemsize
            yield buffer[:count]

    def _whole_items(self, nbytes: int, file: File) -> int:
        items, left_over = divmod(nbytes, self._dtype.itemsize)
        if left_over:
            cause = f"{nbytes:,} bytes are not a whole number of {self._dtype} items"
            raise OSError(errno.EINVAL, f"{cause}. Check the dtype", name_of(file))
        return items


def _has_true_size(status: os.stat_result) -> bool:
    """Files in /proc claim to be empty, and those in /sys to fill a page."""
    doubtful = not status.st_blocks and status.st_size in (0, mmap.PAGESIZE)
    return stat.S_ISREG(status.st_mode) and not doubtful


def _is_empty(path: Path) -> bool:
    with open(path, "rb", buffering=0) as file:
        return not read_into(file, memoryview(bytearray(mmap.PAGESIZE)))

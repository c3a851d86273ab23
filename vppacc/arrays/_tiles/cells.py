"""Decoded boxes of an array that several blocks share, and making a block of them.

Whichever reader first needs a cell reads it. So a reader waits only for a read that is under way,
which itself waits for no block, and nothing depends on an earlier block being read at all.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays import _h5py_lock
from vppacc.arrays._boxes import Box, selection_of, shape_of, slices_of
from vppacc.arrays._source import Reading, Source

_WORTH_MAPPING = 4 << 20


class Cell:
    def __init__(self, box: Box, itemsize: int, read: Callable[[], NDArray[Any] | None]) -> None:
        self.box = box
        self.nbytes = math.prod(map(len, box)) * itemsize
        self.has_failed = False
        self._itemsize = itemsize
        self._unread = [read]
        self._items: NDArray[Any] | None = None
        self._lock = threading.Lock()
        self._stays_here = False
        """Whether it is read by the thread that submits, since no other may use its source."""

    @classmethod
    def plan(cls, source: Source, box: Box, is_whole_job: bool) -> Cell:
        """On the thread that submits a block."""
        reading, itemsize = source.plan(selection_of(box), unpacker=None), source.dtype.itemsize
        cell = cls(box, itemsize, partial(_load, reading, box, itemsize))
        # Under h5py's lock, a reader could not plan another read if this one failed.
        if reading.needs_this_thread(is_whole_job) or _h5py_lock.is_held_here():
            cell._read_here()
        return cell

    def part(self, box: Box, may_read: bool = True) -> NDArray[Any] | None:
        """A view, or `None` if it cannot be had. Only the call that reads it gets the error."""
        with self._lock:
            if self._unread and may_read:
                try:
                    self._items = self._unread.pop()()
                finally:
                    self.has_failed = self._items is None
        return None if self._items is None else self._items[slices_of(box, self.box)]

    def trimmed(self, box: Box) -> Cell:
        """A part of it, which no longer holds the rest once it has been read."""
        cell = Cell(box, self._itemsize, partial(self._copy, box))
        if self._stays_here:
            cell._read_here()
        return cell

    def _read_here(self) -> None:
        self._stays_here = True
        self.part(self.box)

    def _copy(self, box: Box) -> NDArray[Any] | None:
        return None if (items := self.part(box)) is None else items.copy("K")


def _load(reading: Reading, box: Box, itemsize: int) -> NDArray[Any]:
    reading.load(memory := _memory_for(reading.nbytes))
    return _items_in(memory, box, itemsize, reading.is_transposed)


def _memory_for(nbytes: int) -> NDArray[np.uint8]:
    """Any reader may make a cell, and the C library would keep each thread's peak for it."""
    if nbytes < _WORTH_MAPPING:
        return np.empty(nbytes, np.uint8)
    mapped = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may lack huge pages
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapped, np.uint8)


def _items_in(memory: Any, box: Box, itemsize: int, is_transposed: bool = False) -> NDArray[Any]:
    shape = shape_of(box)
    return np.ndarray(shape, f"V{itemsize}", memory, order="F" if is_transposed else "C")


class Cells:
    """Those that later blocks will need. It is the blocks' `Loadable.shared_cache`."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._cells: dict[Hashable, Cell] = {}
        self._held = 0

    def get(self, key: Hashable) -> Cell | None:
        return self._cells.get(key)

    def put(self, key: Hashable, cell: Cell | None) -> None:
        """`None` drops one. If blocks were skipped, the oldest cells may have to go too."""
        cells = self._cells  # another thread may clear it meanwhile
        if old := cells.pop(key, None):
            self._held -= old.nbytes
        if cell:
            cells[key] = cell
            self._held += cell.nbytes
        while cells and self._held > self.nbytes:
            self._held -= cells.pop(next(iter(cells))).nbytes

    def clear(self) -> None:
        self._cells, self._held = {}, 0

    def give_way(self) -> None:
        self.nbytes = 0
        self.clear()


class CellReading(Reading):
    """A block, as parts of cells. A part whose cell cannot be had is read by itself.

    Args:
        parts: In the order in which they are asked for.
        trimmed: The cells that this block leaves smaller for later ones.
    """

    def __init__(
        self,
        source: Source,
        box: Box,
        cells: Cells,
        parts: list[tuple[Cell, Box]],
        trimmed: list[Cell],
    ) -> None:
        self.cells = cells
        self.nbytes = math.prod(map(len, box)) * source.dtype.itemsize
        self._source, self._box, self._parts, self._trimmed = source, box, parts, trimmed

    def load(self, memory: NDArray[np.uint8]) -> None:
        block = _items_in(memory, self._box, self._source.dtype.itemsize)
        while self._parts:  # each is let go at once, since the block lives until its call ends
            cell, box = self._parts.pop(0)
            block[slices_of(box, self._box)] = self._fetch(cell, box)
        while self._trimmed:
            with contextlib.suppress(Exception):  # those that need it will find out
                (cell := self._trimmed.pop()).part(cell.box, may_read=self.cells.nbytes > 0)

    def drop(self) -> None:
        """An error's traceback may lead here, and must then hold no cells."""
        self._parts, self._trimmed = [], []

    def _fetch(self, cell: Cell, box: Box) -> NDArray[Any]:
        source, selection = self._source, selection_of(box)
        try:
            if (items := cell.part(box, may_read=self.cells.nbytes > 0)) is not None:
                return items
        except Exception:
            # A block must not fail for a chunk that it does not need.
            chunks = source.chunks or ()
            if selection.count_chunks(chunks) == selection_of(cell.box).count_chunks(chunks):
                raise
        return _items_in(source.bytes_in(box), box, source.dtype.itemsize)

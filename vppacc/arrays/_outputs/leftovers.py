"""Keeping the parts of chunks that a block has only begun, until later blocks complete them."""

from __future__ import annotations

import itertools
import math
import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from vppacc._files.inspecting import naming
from vppacc.arrays._boxes import Box, rounded_out, shape_of, shares_of, slices_of
from vppacc.arrays._selection import Shape

_SHARE = 32 << 20  # what is complete may be a whole layer of chunks, so it is given in shares


@dataclass
class _Begun:
    missing: int
    """In items."""
    memory: NDArray[Any] | None
    offset: int = 0
    """In the file, if it is not in memory."""


class Leftovers:
    """Blocks come from a regular grid. So those that share one chunk share a whole box of chunks.

    Args:
        cell: The shape of a chunk.
        room: The most bytes that it keeps in memory. The rest goes to a nameless file.
        folder: Where that file is made. `None` stands for `TMPDIR`.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], cell: Shape, room: int, folder: str | None
    ) -> None:
        self._shape, self._dtype, self._cell = shape, dtype, cell
        self._room, self._folder = room, folder
        self._begun: dict[Box, _Begun] = {}
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        """By their size, the offsets of the file's parts that can be used again."""

    def completed_by(self, place: Box, items: NDArray[Any]) -> Iterator[tuple[Box, NDArray[Any]]]:
        """The boxes of whole chunks that these items complete, each with its items."""
        for part in itertools.product(*map(_split, place, self._cell, self._shape)):
            whole, own = rounded_out(part, self._cell, self._shape), items[slices_of(part, place)]
            if whole == part:
                yield whole, own
                continue
            begun = self._begun.get(whole) or self._begin(whole)
            self._items_of(whole, begun)[slices_of(part, whole)] = own
            begun.missing -= own.size
            if not begun.missing:
                for share in shares_of(whole, self._cell, _SHARE // self._dtype.itemsize):
                    yield share, self._items_of(whole, begun)[slices_of(share, whole)]
                self._end(whole)

    def _begin(self, box: Box) -> _Begun:
        count = math.prod(shape := shape_of(box))
        if (nbytes := count * self._dtype.itemsize) <= self._room:
            self._room -= nbytes
            begun = _Begun(count, np.zeros(shape, self._dtype))
        else:
            begun = _Begun(count, None, self._reserve(self._pages_for(box)))
        return self._begun.setdefault(box, begun)

    def _end(self, box: Box) -> None:
        if (begun := self._begun.pop(box)).memory is None:
            self._free[self._pages_for(box)].append(begun.offset)
        else:
            self._room += begun.memory.nbytes

    def _pages_for(self, box: Box) -> int:
        nbytes = math.prod(shape_of(box)) * self._dtype.itemsize
        return nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY

    def _reserve(self, nbytes: int) -> int:
        if self._free[nbytes]:
            return self._free[nbytes].pop()
        if not self._file:
            self._file = file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            file.name = f"unfinished chunks in {self._folder or tempfile.gettempdir()}"
        offset, self._file_size = self._file_size, self._file_size + nbytes
        with naming(self._file):  # under a memory map, a full disk would kill the process
            os.posix_fallocate(self._file.fileno(), offset, nbytes)
        return offset

    def _items_of(self, box: Box, begun: _Begun) -> NDArray[Any]:
        """Each use has a mapping of its own, so that only the pages that it touches are held."""
        if begun.memory is not None:
            return begun.memory
        assert self._file
        mapped = mmap.mmap(self._file.fileno(), self._pages_for(box), offset=begun.offset)
        return np.ndarray(shape_of(box), self._dtype, mapped)

    def close(self) -> None:
        self._begun.clear()
        if self._file:
            self._file.close()


def _split(axis: range, size: int, length: int) -> list[range]:
    """Its whole chunks, and the parts of chunks before and after those."""
    start = axis.start + -axis.start % size
    stop = length if axis.stop == length else axis.stop - axis.stop % size
    edges = sorted({axis.start, axis.stop, *(edge for edge in (start, stop) if edge in axis)})
    return [*itertools.starmap(range, itertools.pairwise(edges))]

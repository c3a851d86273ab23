"""The files of a Zarr array in a local folder, and whether they are still those of a moment ago."""

from __future__ import annotations

import bisect
import math
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc._files.versions import version_of
from vppacc.arrays._selection import Shape, strides_of

_LOOKED_AT_IN_TURN = 32
_STAMP = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns")


def file_shape(array: Any) -> Shape | None:
    """That of the items in one file, a shard or else a chunk. A rectilinear grid has none."""
    try:
        return tuple(array.shards or array.chunks)
    except NotImplementedError:
        return None


def keys_of(metadata: Any, files: NDArray[np.int64]) -> list[str]:
    """`encode_chunk_key` for many rows of coordinates, which would take microseconds for each."""
    # Both of Zarr's encodings only join the numbers. A plugin's may do anything.
    if metadata.zarr_format == 3 and metadata.chunk_key_encoding.name not in ("default", "v2"):
        return [metadata.encode_chunk_key(tuple(file)) for file in files.tolist()]
    pattern: str = metadata.encode_chunk_key((1,) * files.shape[1]).replace("1", "%d") + "\0"
    return (pattern * len(files) % tuple(files.ravel().tolist())).split("\0")[:-1]


def stamp_of_file(array: Any, folder: str, coordinates: Shape) -> object:
    """It is `None` for a chunk or a shard that was never written."""
    return version_of(f"{folder}/{array.metadata.encode_chunk_key(coordinates)}")


class Snapshot:
    """The stamps of an array's files. Of more than `most`, it has an evenly spread part.

    Each method returns whether one of the files that it looks at has changed.
    """

    def __init__(self, array: Any, folder: str, most: int) -> None:
        self.folder = folder
        self._shape: Shape = array.shape  # an append changes the array's own
        if (sizes := file_shape(array)) is None:
            self._grid = tuple(map(len, array.write_chunk_sizes))
        else:
            self._grid = tuple(-(-n // max(s, 1)) for n, s in zip(self._shape, sizes, strict=True))
        self._sizes = sizes
        count = math.prod(self._grid)
        step = max(1, -(-count // most))
        numbers = range((count - 1) % step, count, step)
        self._files = _coordinates_of(numbers, self._grid)
        """A row for each, in C order."""
        self._numbers = numbers
        self._keys = keys_of(array.metadata, self._files)
        self._stamps = _stamps_of(folder, self._keys)
        self._next = 0

    def sizes_and_times(self) -> list[object]:
        """Those parts of the stamps that are the same on every machine."""
        return [stamp and stamp[2:] for stamp in self._stamps]

    def any_changed(self) -> bool:
        return self._changed(range(len(self._keys)))

    def some_changed(self) -> bool:
        """A few more at each call, for a view of which we do not know what it reads when."""
        first = self._next % max(1, len(self._keys))
        self._next = stop = min(first + _LOOKED_AT_IN_TURN, len(self._keys))
        return self._changed(range(len(self._keys) - stop, len(self._keys) - first))

    def changed_in(self, tile: tuple[range, ...]) -> bool:
        """Only those that begin in the tile, since work in place rewrites those of earlier ones.

        In bands too, the tile in which a file begins is the first to touch it.
        """
        if self._sizes is None:
            return False
        axes = [*zip(tile, self._sizes, strict=False)]
        starts = [-(-axis.start // size) for axis, size in axes]
        stops = [-(-axis.stop // size) for axis, size in axes]
        first = bisect.bisect_left(self._numbers, self._number_of(starts))
        stop = bisect.bisect_right(self._numbers, self._number_of([n - 1 for n in stops]))
        files = self._files[first:stop]
        is_inside = ((starts <= files) & (files < stops)).all(axis=1)
        return self._changed((first + np.flatnonzero(is_inside)).tolist())

    def _number_of(self, file: list[int]) -> int:
        return sum(map(operator.mul, file, strides_of(self._grid, 1)))

    def _changed(self, rows: Sequence[int]) -> bool:
        stamps = _stamps_of(self.folder, [self._keys[row] for row in rows])
        pairs = zip(rows, stamps, strict=True)
        if not (found := [self._files[row] for row, stamp in pairs if stamp != self._stamps[row]]):
            return False
        # An append fills up the last files along the axis that grows.
        try:
            shape = sys.modules["zarr"].open_array(self.folder, mode="r").shape
        except (OSError, ValueError):
            return True
        grown = [n for n, (a, b) in enumerate(zip(self._shape, shape, strict=False)) if a < b]
        return not all(any(file[n] == self._grid[n] - 1 for n in grown) for file in found)


def sizes_of(folder: str, keys: list[str]) -> list[int]:
    """A file that is missing has 0 bytes."""
    return [stamp[2] if stamp else 0 for stamp in _stamps_of(folder, keys)]


def _coordinates_of(numbers: range, grid: Shape) -> NDArray[np.int64]:
    """The numbers stay Python's if the grid passes 64 bits."""
    rest = np.array(numbers, np.int64 if numbers.stop <= sys.maxsize else object)
    files = np.empty((len(numbers), len(grid)), np.int64)
    for axis in reversed(range(len(grid))):
        rest, files[:, axis] = rest // grid[axis], rest % grid[axis]
    return files


def _stamps_of(folder: str, keys: list[str]) -> list[Any]:
    """As `stamp_of_file`, with little but the system call for each, and no walk to the folder."""
    stamps: list[Any] = [None] * len(keys)
    try:
        descriptor = os.open(folder, os.O_PATH)
    except OSError:
        return stamps
    try:
        for row, key in enumerate(keys):
            try:  # noqa: SIM105, since `suppress` would take as long as the call
                stamps[row] = _STAMP(os.stat(key, dir_fd=descriptor))
            except OSError:
                pass
    finally:
        os.close(descriptor)
    return stamps

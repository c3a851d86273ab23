"""The files of a Zarr array in a local folder, and whether they are still those of a moment ago."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc._files.versions import version_of
from vppacc.arrays._selection import Shape, coordinates_in

_MOST_WATCHED = 10_000  # so that a job's start does not grow with its array
_LOOKED_AT_IN_TURN = 32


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
    """The stamps of an array's files. Of very many, it has an evenly spread part.

    Each method returns whether one of the files that it looks at has changed.
    """

    def __init__(self, array: Any, folder: str) -> None:
        self.folder = folder
        self._array = array
        self._shape: Shape = array.shape  # an append changes the array's own
        if (sizes := file_shape(array)) is None:
            self._grid = tuple(map(len, array.write_chunk_sizes))
        else:
            self._grid = tuple(-(-n // max(s, 1)) for n, s in zip(self._shape, sizes, strict=True))
        self._sizes = sizes
        count = math.prod(self._grid)
        numbers = range(count - 1, -1, -max(1, -(-count // _MOST_WATCHED)))
        self._files = [coordinates_in(self._grid, number) for number in numbers]
        self._stamps = {file: stamp_of_file(array, folder, file) for file in self._files}
        self._next = 0

    def any_changed(self) -> bool:
        return self._changed(self._files)

    def some_changed(self) -> bool:
        """A few more at each call, for a view of which we do not know what it reads when."""
        first = self._next % max(1, len(self._files))
        self._next = min(first + _LOOKED_AT_IN_TURN, len(self._files))
        return self._changed(self._files[first : first + _LOOKED_AT_IN_TURN])

    def changed_in(self, tile: tuple[range, ...]) -> bool:
        """Only those that begin in the tile, since work in place rewrites those of earlier ones."""
        if self._sizes is None:
            return False
        axes = zip(tile, self._sizes, strict=False)
        begun = (range(-(-axis.start // size), -(-axis.stop // size)) for axis, size in axes)
        return self._changed(file for file in itertools.product(*begun) if file in self._stamps)

    def _changed(self, files: Iterable[Shape]) -> bool:
        array, stamps = self._array, self._stamps
        found = [f for f in files if stamp_of_file(array, self.folder, f) != stamps[f]]
        if not found:
            return False
        # An append fills up the last files along the axis that grows.
        try:
            shape = sys.modules["zarr"].open_array(self.folder, mode="r").shape
        except (OSError, ValueError):
            return True
        grown = [n for n, (a, b) in enumerate(zip(self._shape, shape, strict=False)) if a < b]
        return not all(any(file[n] == self._grid[n] - 1 for n in grown) for file in found)

"""Writing encoded chunks into the folder of a Zarr array. Each file appears whole or not at all."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from vppacc._files.inspecting import absolute
from vppacc._files.streams import write_all
from vppacc._threads.sharing import share_out
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._chunked.sink import Sink
from vppacc.arrays._folders import keys_of
from vppacc.arrays._selection import Shape
from vppacc.arrays._zarr.encoding import encoding_of
from vppacc.arrays._zarr.shards import Sharding

TEMPORARY = ".partial"
"""The end of the name of a file that is being written, by us or by zarr."""

_WORTH_A_THREAD = 4 << 20


class FolderSink(Sink):
    def __init__(self, array: zarr.Array[Any]) -> None:
        if type(array.store) is not zarr.storage.LocalStore:
            raise LeftToLibrary
        self.encoding, self._sharding = encoding_of(array)
        self._folder = absolute(os.path.join(array.store.root, array.path))
        self._metadata, self._chunk_counts = array.metadata, _counts(array.shape, array.chunks)
        self._shards: dict[Shape, _Shard] = {}

    def write(self, chunks: Integers, stored: Sequence[NDArray[np.uint8]]) -> None:
        if not self._sharding:
            files = zip(keys_of(self._metadata, chunks), stored, strict=True)
            share_out(self._write_file, files, sum(map(len, stored)) // _WORTH_A_THREAD)
            return
        for coordinates, numbers, rows in self._sharding.split(chunks):
            shard = self._shards.get(coordinates) or self._begin(coordinates, self._sharding)
            if shard.add(rows, [stored[number] for number in numbers]):
                del self._shards[coordinates]

    def _write_file(self, chunk: tuple[str, NDArray[np.uint8]]) -> None:
        file = _NewFile(self._folder, chunk[0])
        try:
            file.write(0, [chunk[1]])
            file.publish()
        except BaseException:
            file.discard()
            raise

    def _begin(self, coordinates: Shape, sharding: Sharding) -> _Shard:
        axes = zip(coordinates, sharding.grid, self._chunk_counts, strict=True)
        count = math.prod(min(size, total - number * size) for number, size, total in axes)
        file = _NewFile(self._folder, self._metadata.encode_chunk_key(coordinates))
        shard = self._shards[coordinates] = _Shard(file, sharding, count)
        return shard

    def close(self) -> None:
        while self._shards:
            self._shards.popitem()[1].file.discard()


class _Shard:
    """Its chunks are appended as they come, so it may be far larger than a block."""

    def __init__(self, file: _NewFile, sharding: Sharding, count: int) -> None:
        self.file, self._sharding, self._missing = file, sharding, count
        self._index = sharding.empty_index()
        self._end = sharding.index_bytes if sharding.is_at_start else 0

    def add(self, rows: Integers, stored: Sequence[NDArray[np.uint8]]) -> bool:
        """Returns whether that has completed it."""
        sizes = np.array([*map(len, stored)])
        self._index[rows] = np.column_stack([self._end + sizes.cumsum() - sizes, sizes])
        self.file.write(self._end, stored)
        self._end += int(sizes.sum())
        self._missing -= len(rows)
        if not self._missing:
            offset = 0 if self._sharding.is_at_start else self._end
            self.file.write(offset, [self._sharding.encode(self._index)])
            self.file.publish()
        return not self._missing


class _NewFile:
    """It is open only while it is written, since a job may have thousands of shards under way."""

    def __init__(self, folder: str, key: str) -> None:
        self._folder, self._key, self._path = folder, key, f"{folder}/{key}"
        self._temporary = f"{self._path}.{os.urandom(8).hex()}{TEMPORARY}"
        self._mode = "xb"

    def write(self, offset: int, parts: Iterable[Any]) -> None:
        with self._open() as file:
            self._mode, file.name = "r+b", self._path
            file.seek(offset)
            for part in parts:
                write_all(file, part)

    def _open(self) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return open(self._temporary, self._mode, buffering=0)
        # If the array's own folder has gone, `makedirs` would go on as if nothing had happened.
        folder = self._folder
        for name in self._key.split("/")[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder := f"{folder}/{name}")
        return open(self._temporary, self._mode, buffering=0)

    def publish(self) -> None:
        os.replace(self._temporary, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)


def _counts(shape: Shape, chunks: Shape) -> Shape:
    return tuple(-(-length // size) for length, size in zip(shape, chunks, strict=True))

"""Finding the chunks of a Zarr array in its store."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc._files.routes import PLAIN, Routing
from vppacc._files.versions import KnownFile, Version
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import InFile, InFolder, Located, entries_of, opened
from vppacc.arrays._folders import keys_of
from vppacc.arrays._selection import Shape
from vppacc.arrays._zarr.shards import Indexes, Sharding, written_entries


class Store(ABC):
    @abstractmethod
    def locate(self, chunks: Integers, sharding: Sharding | None) -> Iterator[Located]:
        """As `ChunkedSource.locate`. Several threads call it at once."""


class Folder(Store):
    def __init__(self, path: str, metadata: Any, routing: Routing) -> None:
        self._path, self._metadata, self._routing = path, metadata, routing
        self._indexes = Indexes()

    def locate(self, chunks: Integers, sharding: Sharding | None) -> Iterator[Located]:
        if sharding:
            for shard, numbers, rows in sharding.split(chunks):
                if file := self._file_of(shard):
                    index = self._index_of(file, sharding, numbers[0])
                    entries = written_entries(numbers, index[rows], file.version.size)
                    yield Located(InFile(file), entries)
        elif self._routing == PLAIN:
            yield InFolder(self._path, keys_of(self._metadata, chunks)).locate()
        else:
            for number, chunk in enumerate(chunks.tolist()):
                if file := self._file_of(tuple(chunk)):
                    yield Located(InFile(file), entries_of(number, 0, file.version.size))

    def _file_of(self, coordinates: Shape) -> KnownFile | None:
        """That of a chunk or a shard, unless it was never written."""
        path = os.path.join(self._path, self._metadata.encode_chunk_key(coordinates))
        try:
            return KnownFile(path, path, Version.of(os.stat(path)), routing=self._routing)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _index_of(self, file: KnownFile, sharding: Sharding, number: int) -> NDArray[np.uint64]:
        if (index := self._indexes.get(file)) is None:
            data = bytearray(min(sharding.index_bytes, file.version.size))
            with opened(file) as shard:
                offset = 0 if sharding.is_at_start else file.version.size - len(data)
                shard.read(memoryview(data), offset)
            self._indexes.keep(file, index := sharding.parse(data, number))
        return index

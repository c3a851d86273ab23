"""Zarr's shards: files that each hold many chunks, and an index of them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import Damage, Entries, entries_within
from vppacc.arrays._selection import Shape

_ABSENT = 2**64 - 1
_CHECKSUM_BYTES = 4
_KEPT_BYTES = 64 << 20
_BYTES_OF_A_KEY = 1 << 10


class Sharding:
    """That of one array. `grid` is the number of chunks along each axis of a shard."""

    def __init__(self, grid: Shape, has_checksum: bool, is_at_start: bool) -> None:
        self.grid = grid
        self._has_checksum = has_checksum
        self.is_at_start = is_at_start
        """Whether the index is the start of a shard, and not its end."""
        self.chunk_count = math.prod(grid)
        self.index_bytes = 16 * self.chunk_count + _CHECKSUM_BYTES * has_checksum

    def split(self, chunks: Integers) -> Iterator[tuple[Shape, Integers, Integers]]:
        """For each shard: its coordinates, its chunks' numbers, and their rows in its index."""
        shards, inner = np.divmod(chunks, self.grid)
        rows = np.ravel_multi_index(tuple(inner.T), self.grid)
        order = np.lexsort(shards.T[::-1])
        ends = np.flatnonzero(np.diff(shards[order], axis=0).any(axis=1)) + 1
        for numbers in np.split(order, ends):
            yield tuple(shards[numbers[0]].tolist()), numbers, rows[numbers]

    def parse(self, index: Any, number: int) -> NDArray[np.uint64]:
        """A row for each chunk, from the bytes of an index. Damage is laid at chunk `number`."""
        if len(index := bytes(index)) != self.index_bytes:
            raise Damage(number, "its shard is cut short")
        table, checksum = index[:-_CHECKSUM_BYTES], index[-_CHECKSUM_BYTES:]
        if self._has_checksum and google_crc32c.value(table) != int.from_bytes(checksum, "little"):
            raise Damage(number, "the checksum of its shard's index does not match")
        return np.frombuffer(index, "<u8", 2 * self.chunk_count).reshape(-1, 2)

    def empty_index(self) -> NDArray[np.uint64]:
        return np.full((self.chunk_count, 2), _ABSENT, "<u8")

    def encode(self, index: NDArray[np.uint64]) -> bytes:
        table = index.tobytes()
        checksum: bytes = google_crc32c.value(table).to_bytes(_CHECKSUM_BYTES, "little")
        return table + checksum * self._has_checksum


class Indexes:
    """Those of the shards of one array that have been read, until they fill their room."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, NDArray[np.uint64]] = {}

    def get(self, shard: Hashable) -> NDArray[np.uint64] | None:
        return self._kept.get(shard)

    def keep(self, shard: Hashable, index: NDArray[np.uint64]) -> None:
        if len(self._kept) * (index.nbytes + _BYTES_OF_A_KEY) > _KEPT_BYTES:
            self._kept = {}
        self._kept[shard] = index


def written_entries(numbers: Integers, rows: NDArray[np.uint64], shard_bytes: int) -> Entries:
    """For the chunks that have these rows of an index."""
    is_written = (rows != _ABSENT).any(axis=1)
    return entries_within(shard_bytes, numbers[is_written], *rows[is_written].T)

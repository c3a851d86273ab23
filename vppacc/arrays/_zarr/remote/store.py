"""Fetching the chunks of a remote array with few requests, and many of them at once."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vppacc.arrays._changes import changed
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import Damage, Entries, InMemory, Located, entries_of
from vppacc.arrays._selection import Shape
from vppacc.arrays._zarr.remote.client import MOST_TRIES, Client
from vppacc.arrays._zarr.remote.failures import RangesIgnored, Replaced
from vppacc.arrays._zarr.remote.replies import KeptReplies, Reply
from vppacc.arrays._zarr.remote.requests import Request, result_of, results_of
from vppacc.arrays._zarr.shards import Sharding, written_entries
from vppacc.arrays._zarr.stores import Store

_LARGEST_GAP = 256 << 10  # reading through this costs about as much as another request
_LONGEST_RANGE = 8 << 20  # a longer one arrives sooner over several connections
_LARGEST_WHOLE_SHARD = 2 * _LONGEST_RANGE  # before its compression
_INDEX_BYTES = 64 << 20


class _Wanted(NamedTuple):
    """Some chunks of one shard."""

    key: str
    sharding: Sharding
    numbers: Integers
    rows: Integers
    tries: int = 0

    def entries_in(self, index: Any, shard_bytes: int) -> Entries:
        table = self.sharding.parse(index, self.numbers[0])
        return written_entries(self.numbers, table[self.rows], shard_bytes)

    @property
    def index_part(self) -> slice:
        nbytes = self.sharding.index_bytes
        return slice(0, nbytes) if self.sharding.is_at_start else slice(-nbytes, None)


class Remote(Store):
    """Its coroutines give chunks, further requests, and `None` for an object that is missing."""

    def __init__(self, client: Client, array: Any, chunk_bytes: int) -> None:
        self._client, self._array, self._chunk_bytes = client, array, chunk_bytes
        self._indexes = KeptReplies(_INDEX_BYTES)

    def locate(self, chunks: Integers, sharding: Sharding | None) -> Iterator[Located]:
        is_any_missing = False
        for located in results_of(self._requests_for(chunks, sharding)):
            if located:
                yield located
            else:
                is_any_missing = True
        if is_any_missing:
            result_of(partial(self._client.require_array, self._array))

    def _requests_for(self, chunks: Integers, sharding: Sharding | None) -> Iterator[Request]:
        if not sharding:
            for number, chunk in enumerate(chunks):
                key = self._key_of(tuple(chunk.tolist()))
                yield Request(self._chunk_bytes, partial(self._chunk, key, number))
            return
        nbytes = self._bytes_of_shard(sharding)
        for shard, numbers, rows in sharding.split(chunks):
            wanted = _Wanted(self._key_of(shard), sharding, numbers, rows)
            if len(rows) == sharding.chunk_count and nbytes <= _LARGEST_WHOLE_SHARD:
                yield Request(nbytes, partial(self._whole_shard, wanted, self._client.get))
            else:
                yield Request(sharding.index_bytes, partial(self._index, wanted))

    def _key_of(self, coordinates: Shape) -> str:
        key: str = self._array.metadata.encode_chunk_key(coordinates)
        return posixpath.join(self._array.path, key)

    def _bytes_of_shard(self, sharding: Sharding) -> int:
        return sharding.chunk_count * self._chunk_bytes + sharding.index_bytes

    async def _chunk(self, key: str, number: int) -> list[Any]:
        reply = await self._client.get(key)
        return [reply and Located(InMemory(reply.data), entries_of(number, 0, len(reply.data)))]

    async def _whole_shard(self, wanted: _Wanted, fetch: Any) -> list[Any]:
        if not (reply := await fetch(wanted.key)):
            return [None]
        entries = wanted.entries_in(reply.data[wanted.index_part], len(reply.data))
        return [Located(InMemory(reply.data), entries)]

    async def _index(self, wanted: _Wanted) -> list[Any]:
        key, is_old = wanted.key, bool(self._indexes.get(wanted.key))
        try:
            fetch = partial(self._client.get_part, key, wanted.index_part)
            if not (index := await self._indexes.get_or_fetch(key, fetch)):
                return [None]
        except RangesIgnored:
            return [self._download(wanted)]
        try:
            entries = wanted.entries_in(index.data, index.version.size)
        except Damage:
            self._indexes.forget(key, index)  # the shard may be mended
            raise
        # No reply would show that the chunks have been written since their index was read.
        if is_old and not len(entries) and await self._client.version_of(key) != index.version:
            return [self._again(wanted, index)]
        return [
            Request(part.stop - part.start, partial(self._range, wanted, index, part, inside))
            for part, inside in _merged(entries)
        ]

    async def _range(
        self, wanted: _Wanted, index: Reply, part: slice, inside: Entries
    ) -> list[Any]:
        try:
            reply = await self._client.get_part(wanted.key, part, index.version)
        except (Replaced, RangesIgnored):
            is_inside = np.isin(wanted.numbers, inside["number"])
            left = wanted._replace(numbers=wanted.numbers[is_inside], rows=wanted.rows[is_inside])
            return [self._again(left, index)]
        return [reply and Located(InMemory(reply.data), inside)]

    def _download(self, wanted: _Wanted) -> Request:
        send = partial(self._whole_shard, wanted, self._client.download)
        return Request(self._bytes_of_shard(wanted.sharding), send)

    def _again(self, wanted: _Wanted, old_index: Reply) -> Request:
        self._indexes.forget(wanted.key, old_index)
        if wanted.tries == MOST_TRIES:
            raise changed(self._client.name_of(wanted.key))
        send = partial(self._index, wanted._replace(tries=wanted.tries + 1))
        return Request(wanted.sharding.index_bytes, send)


def _merged(entries: Entries) -> Iterator[tuple[slice, Entries]]:
    """The parts of a shard to ask for, each with its chunks, and their offsets within it."""
    if not len(entries):
        return
    if not entries["size"].all():
        raise Damage(entries["number"][entries["size"].argmin()], "it has no bytes")
    starts = entries["offset"]
    stops = np.maximum.accumulate(starts + entries["size"])
    is_far = starts[1:] - stops[:-1] > _LARGEST_GAP
    is_long = np.diff((starts - starts[0]) // _LONGEST_RANGE) > 0
    for inside in np.split(entries, np.flatnonzero(is_far | is_long) + 1):
        start, stop = int(inside["offset"][0]), int((inside["offset"] + inside["size"]).max())
        inside["offset"] -= start
        yield slice(start, stop), inside

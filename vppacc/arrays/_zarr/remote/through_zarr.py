"""Letting zarr itself read a remote store, for its metadata and for codecs that we lack.

Its own stores put credentials in errors, misread a server that ignores ranges, and would read a
shard by the index of the one that it has replaced. So it gets a store over our client.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from vppacc.arrays._changes import changed
from vppacc.arrays._zarr.remote.by_fsspec import FsspecClient, HttpClient
from vppacc.arrays._zarr.remote.client import MOST_TRIES, Client
from vppacc.arrays._zarr.remote.failures import RangesIgnored, Replaced
from vppacc.arrays._zarr.remote.replies import Reply, Version
from vppacc.arrays._zarr.remote.requests import result_of


class RemoteStore(Store):
    """For one read. It raises `Replaced` unless all the parts of an object are of one version."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, client: Client) -> None:
        super().__init__(read_only=True)
        self.client = client
        self.is_any_missing = self.has_ended = False
        self._versions: dict[str, Version | None] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self.client.store == other.client.store

    def __repr__(self) -> str:
        return self.client.name_of("")

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if self.has_ended:  # after a failure, zarr would go on with all the other chunks
            raise asyncio.CancelledError
        reply = await (
            self._part(key, _slice_for(byte_range)) if byte_range else self.client.get(key)
        )
        self.is_any_missing |= reply is None
        return prototype.buffer.from_bytes(reply.data) if reply else None

    async def _part(self, key: str, part: slice) -> Reply | None:
        try:
            reply = await self.client.get_part(key, part, self._versions.get(key))
        except RangesIgnored:
            whole = await self.client.download(key)
            reply = whole and whole._replace(data=whole.data[part])
        version = reply.version if reply else None
        if self._versions.setdefault(key, version) != version:
            raise Replaced
        return reply

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self.client.version_of(key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await self.client.names_in(prefix):
            yield name

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"{self} was opened only to read arrays. Open it with zarr instead.")

    set = delete = list = list_prefix = _refuse


def client_for(store: Any) -> Client | None:
    """It is `None` for a store that is not remote, and for a class that may do anything."""
    if type(store) is RemoteStore:
        return store.client
    if type(store) is zarr.storage.ObjectStore:
        from vppacc.arrays._zarr.remote.by_obstore import ObstoreClient  # obstore is optional

        return ObstoreClient(store)
    # zarr wraps the file systems that are not asynchronous, such as those for folders and memory.
    if type(store) is not zarr.storage.FsspecStore or hasattr(store.fs, "sync_fs"):
        return None
    return HttpClient(store) if "http" in store.fs.protocol else FsspecClient(store)


def read_through_zarr(client: Client, array: Any, key: tuple[Any, ...]) -> Any:
    """`array.oindex[key]`."""
    return result_of(partial(_read, client, array, key))


async def _read(client: Client, array: Any, key: tuple[Any, ...]) -> Any:
    for _ in range(MOST_TRIES):
        path = zarr.storage.StorePath(store := RemoteStore(client), array.path)
        ours = zarr.AsyncArray(array.metadata, path, getattr(array, "config", None))
        try:
            items = await (ours.get_orthogonal_selection(key) if key else ours.getitem(...))
            if store.is_any_missing:
                await client.require_array(array)
            return items
        except Exception as error:
            if not isinstance(first := _first_of(error), Replaced):
                raise first from None
        finally:
            store.has_ended = True
    raise changed(client.name_of(array.path))


def _first_of(error: Exception) -> Exception:
    """Newer versions of zarr gather the failures within a shard in a group."""
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _slice_for(request: ByteRequest) -> slice:
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )

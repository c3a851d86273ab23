"""Requests through obstore, which retries them as its store is configured to."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import obstore
from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

import vppacc as vpp
from vppacc.arrays._zarr.remote.client import Client
from vppacc.arrays._zarr.remote.failures import RangesIgnored, without_credentials
from vppacc.arrays._zarr.remote.replies import Reply, Version

_SCHEMES = {AzureStore: "az", GCSStore: "gs", S3Store: "s3"}
_first_process = functools.cache(os.getpid)


class ObstoreClient(Client):
    def __init__(self, store: Any) -> None:
        super().__init__(store, _name_of(store.store))
        _first_process()

    def _require_usable(self) -> None:
        if _first_process() != os.getpid():
            raise vpp.UsageError(
                "This process was forked from one that had opened a remote array, and obstore's "
                "threads do not survive that. Start processes with 'spawn' or 'forkserver'."
            )

    async def _get(self, key: str, part: slice | None, is_first: bool) -> Reply:
        options: Any = {"range": await self._range_for(key, part)} if part else {}
        try:
            result = await obstore.get_async(self.store.store, key, options=options)
        except obstore.exceptions.BaseError as error:
            if re.search("RangeNotSupported|NotPartial", str(error)):  # of HTTP, and of the others
                raise RangesIgnored from None
            raise
        version, self._is_plain = _version_of(result.meta), not result.meta["e_tag"]
        return Reply(memoryview(await result.bytes_async()), version)

    async def _range_for(self, key: str, part: slice) -> object:
        if part.stop is not None:
            return part.start, part.stop
        if part.start >= 0:
            return {"offset": part.start}
        if isinstance(self.store.store, AzureStore):  # which cannot count from the end
            return {"offset": max(0, (await self._head(key)).size + part.start)}
        return {"suffix": -part.start}

    async def _head(self, key: str) -> Version:
        return _version_of(await obstore.head_async(self.store.store, key))


def _version_of(meta: Any) -> Version:
    return Version(meta["size"], meta["e_tag"] or meta["last_modified"])


def _name_of(store: Any) -> str:
    if isinstance(store, HTTPStore):
        return without_credentials(store.url)
    if scheme := _SCHEMES.get(type(store)):
        bucket = store.config.get("bucket") or store.config.get("container_name")
        return f"{scheme}://{bucket}/{store.prefix or ''}"
    return str(store)

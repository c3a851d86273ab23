"""Requests through the file system of a store that the user opened with fsspec."""

from __future__ import annotations

import asyncio
import os
import posixpath
import random
import re
from typing import Any

import vppacc as vpp
from vppacc.arrays._zarr.remote.client import Client
from vppacc.arrays._zarr.remote.failures import RangesIgnored, status_of, without_credentials
from vppacc.arrays._zarr.remote.replies import Reply, Version

_STAMPS = "ETag", "etag", "generation", "mtime"
_PAUSES_S = 0.1, 0.2, 0.4, 0.8, 1.6
_PARTIAL, _NOT_FOUND, _TOO_MANY_REQUESTS = 206, 404, 429


class FsspecClient(Client):
    """For a file system such as s3fs, which retries by itself."""

    def __init__(self, store: Any) -> None:
        super().__init__(store, without_credentials(store.fs.unstrip_protocol(store.path)))

    def _require_usable(self) -> None:
        if self.store.fs._pid != os.getpid():
            raise vpp.UsageError(
                "This process was forked after its remote array was opened, and the connections "
                "belong to its parent. Open the array again."
            )

    def _path_of(self, key: str) -> str:
        return posixpath.join(self.store.path, key)

    async def _get(self, key: str, part: slice | None, is_first: bool) -> Reply:
        """Its replies have no version, so that is asked before the first, and after the others."""
        fs, path = self.store.fs, self._path_of(key)
        if not part:
            data = await fs._cat_file(path)
            return Reply(data, Version(len(data), None))
        before = await self._head(key) if is_first else None
        data = await fs._cat_file(path, start=part.start, end=part.stop)
        return Reply(data, before or await self._head(key))

    async def _head(self, key: str) -> Version:
        self.store.fs.invalidate_cache(path := self._path_of(key))
        info = await self.store.fs._info(path)
        return Version(info["size"], [info.get(name) for name in _STAMPS])


class HttpClient(FsspecClient):
    """It uses only the session and the options of fsspec's file system for HTTP.

    That one's own methods take a whole object for the range that was asked for, report some
    failures as a missing file, and never retry.
    """

    async def _get(self, key: str, part: slice | None, is_first: bool) -> Reply:
        return await self._with_retries("GET", key, part)

    async def _head(self, key: str) -> Version:
        return (await self._with_retries("HEAD", key, None)).version

    async def _with_retries(self, method: str, key: str, part: slice | None) -> Reply:
        from aiohttp import ClientError  # late, since other file systems do without it

        for pause in _PAUSES_S:
            try:
                return await self._send(method, key, part)
            except ClientError as error:
                status = status_of(error) or 500
                if isinstance(error, TimeoutError) or _TOO_MANY_REQUESTS != status < 500:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        return await self._send(method, key, part)

    async def _send(self, method: str, key: str, part: slice | None) -> Reply:
        fs = self.store.fs
        # A compressed reply would have other ranges, and another size and ETag.
        headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if part:
            last = "" if part.stop is None else part.stop - 1
            headers["Range"] = "bytes=" + (
                f"{part.start}-{last}" if part.start >= 0 else f"{part.start}"
            )
        session, url = await fs.set_session(), fs.encode_url(self._path_of(key))
        async with session.request(method, url, **fs.kwargs | {"headers": headers}) as reply:
            if reply.status == _NOT_FOUND:
                raise FileNotFoundError
            reply.raise_for_status()
            if part and reply.status != _PARTIAL:
                raise RangesIgnored
            data = await reply.read()
        size = len(data) if reply.content_length is None else reply.content_length
        if part:
            start, _, size = map(int, re.findall(r"\d+", reply.headers["Content-Range"]))
            data = data if start == part.indices(size)[0] else b""  # which the caller refuses
        self._is_plain = "ETag" not in reply.headers
        stamp = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        return Reply(data, Version(size, stamp))

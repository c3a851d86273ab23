"""Asking a server for objects, with the same guarantees whichever library carries the requests."""

from __future__ import annotations

import asyncio
import functools
import os
import posixpath
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from vppacc.arrays._changes import changed
from vppacc.arrays._zarr.remote.failures import (
    RangesIgnored,
    Replaced,
    failure_of,
    status_of,
    wrong_reply,
)
from vppacc.arrays._zarr.remote.replies import KeptReplies, Reply, Version

T = TypeVar("T")

MOST_TRIES = 32
"""For an object that is replaced meanwhile, as work in place does once for each block under way."""

_MOST_IN_PROCESS = 128  # each request takes a descriptor
# A plain server, such as Python's, has room for only a few connections that it has yet to accept.
# Any more are dropped, and tried again only after seconds.
_PLAIN_SERVERS_PACE_S = 0.002
_DOWNLOADED_BYTES = 256 << 20
_UNSATISFIABLE = 416

_downloads_by_process: weakref.WeakValueDictionary[int, KeptReplies] = weakref.WeakValueDictionary()


class Client(ABC):
    """That of one store. `None` stands for an object that was not found, and for nothing else.

    Args:
        name: What errors call the store.
    """

    def __init__(self, store: Any, name: str) -> None:
        self.store, self._name = store, name
        self._ignores_ranges = False
        self._is_plain = False
        """Whether the server gives no ETags, which marks the simplest ones."""
        self._downloads, self._mark = _kept_downloads(), uuid.uuid4().hex

    @abstractmethod
    async def _get(self, key: str, part: slice | None, is_first: bool) -> Reply:
        """Unless it `is_first`, the reply's version will be compared with an earlier one."""

    @abstractmethod
    async def _head(self, key: str) -> Version: ...

    def _require_usable(self) -> None:  # noqa: B027
        """Raises `UsageError` if a request from this process would never end."""

    def name_of(self, key: str) -> str:
        return posixpath.join(self._name, key).rstrip("/")

    async def get(self, key: str) -> Reply | None:
        return await self._ask(key, partial(self._get, key, None, True))

    async def get_part(self, key: str, part: slice, version: Version | None = None) -> Reply | None:
        """A slice of an object's bytes. Only one that reaches the end may have a negative start.

        Raises:
            RangesIgnored: Use `download` instead.
            Replaced: The object is not of this `version`.
        """
        if self._ignores_ranges:
            raise RangesIgnored
        try:
            reply = await self._ask(key, partial(self._get, key, part, version is None))
        except RangesIgnored:
            self._ignores_ranges = True
            raise
        except Replaced:
            if version:
                raise
            raise RangesIgnored from None  # an empty object has no range to give
        if version and not (reply and reply.version == version):
            raise Replaced
        if reply and len(reply.data) != len(range(reply.version.size)[part]):
            raise wrong_reply(self.name_of(key))
        return reply

    async def download(self, key: str) -> Reply | None:
        """A whole object, which is kept for those who want other parts of it."""
        own_key = self._mark + key
        if (kept := self._downloads.get(own_key)) and await self.version_of(key) != kept.version:
            self._downloads.forget(own_key, kept)
        return await self._downloads.get_or_fetch(own_key, partial(self.get, key))

    async def version_of(self, key: str) -> Version | None:
        return await self._ask(key, partial(self._head, key))

    async def names_in(self, prefix: str) -> list[str]:
        async def listed() -> list[str]:
            return [name async for name in self.store.list_dir(prefix)]

        return await self._ask(prefix, listed) or []

    async def require_array(self, array: Any) -> None:
        """A store that has gone looks like one whose chunks were never written."""
        metadata = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        if not await self.get(posixpath.join(array.path, metadata)):
            raise changed(self.name_of(array.path))

    async def _ask(self, key: str, send: Callable[[], Awaitable[T]]) -> T | None:
        self._require_usable()
        try:
            async with _places_on(loop := asyncio.get_running_loop(), _MOST_IN_PROCESS):
                if self._is_plain:
                    async with _places_on(loop, 1):
                        await asyncio.sleep(_PLAIN_SERVERS_PACE_S)
                return await send()
        except FileNotFoundError:
            return None
        except (RangesIgnored, MemoryError) as error:
            failure: Exception = type(error)()
        except Exception as error:
            is_shorter = status_of(error) == _UNSATISFIABLE
            failure = Replaced() if is_shorter else failure_of(error, self.name_of(key))
        try:
            raise failure
        finally:
            del failure  # obstore may keep its own error for a while, which leads to this frame


def _kept_downloads() -> KeptReplies:
    """All clients share the room, since one array may be joined from thousands of stores."""
    return _downloads_by_process.setdefault(os.getpid(), KeptReplies(_DOWNLOADED_BYTES))


@functools.cache
def _places_on(loop: asyncio.AbstractEventLoop, count: int) -> asyncio.Semaphore:
    """A forked child has a loop of its own."""
    return asyncio.Semaphore(count)

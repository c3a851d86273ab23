"""What a server sends, and sharing that between the blocks that want it."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

_BYTES_OF_A_KEY = 1 << 10


class Version(NamedTuple):
    """What tells an object from another that has taken its place."""

    size: int
    stamp: object
    """Its ETag and its time, as far as the server gives them."""


class Reply(NamedTuple):
    data: Any
    version: Version


class KeptReplies:
    """The most recently used, up to `room` bytes. The last one stays whatever its size."""

    def __init__(self, room: int) -> None:
        self._room, self._nbytes = room, 0
        self._kept: OrderedDict[str, Reply] = OrderedDict()
        self._fetching: dict[str, asyncio.Task[Reply | None]] = {}
        self._waiting: Counter[str] = Counter()

    def __reduce__(self) -> tuple[type[KeptReplies], tuple[int]]:
        return KeptReplies, (self._room,)  # a block may be sent to another process

    def get(self, key: str) -> Reply | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def forget(self, key: str, reply: Reply) -> None:
        """Unless another block has already replaced it."""
        if self._kept.get(key) is reply:
            self._nbytes -= len(self._kept.pop(key).data) + _BYTES_OF_A_KEY

    async def get_or_fetch(
        self, key: str, fetch: Callable[[], Coroutine[Any, Any, Reply | None]]
    ) -> Reply | None:
        """Those who ask at the same time share one request, which goes on while any still waits."""
        if reply := self.get(key):
            return reply
        if key not in self._fetching or self._fetching[key].done():
            self._fetching[key] = asyncio.create_task(self._keep(key, fetch))
        self._waiting[key] += 1
        try:
            return await asyncio.shield(self._fetching[key])
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._fetching.pop(key).cancel()

    async def _keep(
        self, key: str, fetch: Callable[[], Coroutine[Any, Any, Reply | None]]
    ) -> Reply | None:
        if reply := await fetch():
            self._kept[key] = reply
            self._nbytes += len(reply.data) + _BYTES_OF_A_KEY
            while self._nbytes > self._room and len(self._kept) > 1:
                self.forget(*next(iter(self._kept.items())))
        return reply

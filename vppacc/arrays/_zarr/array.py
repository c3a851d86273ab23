"""Zarr arrays. zarr reads the metadata, and the chunks are read without it where we can."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from vppacc._files.inspecting import absolute
from vppacc._files.routes import Routing
from vppacc.arrays._changes import changed
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import LeftToLibrary, Located
from vppacc.arrays._chunked.source import ChunkedSource, Encoding
from vppacc.arrays._folders import file_shape, stamp_of_file
from vppacc.arrays._places import has_zarr_metadata
from vppacc.arrays._selection import Selection, Shape
from vppacc.arrays._zarr.encoding import encoding_of
from vppacc.arrays._zarr.remote.store import Remote
from vppacc.arrays._zarr.remote.through_zarr import client_for, read_through_zarr
from vppacc.arrays._zarr.stores import Folder, Store

_MOST_TRIES = 100  # work in place rewrites a file only once for each block that is under way


class ZarrSource(ChunkedSource):
    def __init__(self, array: zarr.Array[Any], routing: Routing) -> None:
        self._routing = routing
        self._folder = None
        if type(array.store) is zarr.storage.LocalStore:
            self._folder = absolute(os.path.join(array.store.root, array.path))
        self._client = client_for(array.store)
        self._name = self._folder or str(array.store_path)
        if self._client:
            self._name = self._client.name_of(array.path)
        self._file_shape = file_shape(array)
        if 0 in (self._file_shape or ()) and 0 not in array.shape:
            raise ValueError(
                f"{self._name}: its chunks of {self._file_shape} hold no "
                "items. Its metadata is damaged: get a new copy."
            )
        super().__init__(array)
        self._require_folder()

    @functools.cached_property
    def steps(self) -> Any:  # type: ignore[override]
        with contextlib.suppress(LeftToLibrary):
            return encoding_of(self.array)[0].steps
        return ()

    def _require_folder(self) -> None:
        """A store that has gone looks like one whose chunks were never written."""
        folder = self._folder or self.whereabouts.own.path
        if folder and not has_zarr_metadata(folder):
            raise changed(folder)

    def read_with_library(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
        """A read counts only if its files have stayed the same meanwhile.

        zarr opens a shard once for its index and again for its chunks, and work in place may
        replace the shard between the two.
        """
        for _ in range(_MOST_TRIES):
            before = self._stamps_under(selection)
            try:
                super().read_with_library(selection, memory)
            except Exception:
                if self._stamps_under(selection) == before:
                    raise
            else:
                if self._stamps_under(selection) == before:
                    return self._require_folder()
        raise changed(str(self.whereabouts.own.path))

    def _stamps_under(self, selection: Selection) -> list[object]:
        if not (folder := self.whereabouts.own.path) or self._file_shape is None:
            return []
        files = selection.chunks_touched(self._file_shape)
        return [stamp_of_file(self.array, folder, file) for file in files]

    def _find_encoding(self) -> Encoding:
        if self._folder is None and self._client is None:
            kind = type(self.array.store).__name__
            raise LeftToLibrary(f"Its store is a {kind}, not a folder or a server.")
        encoding, self._sharding = encoding_of(self.array)
        if self.shape and not self.chunks:
            raise LeftToLibrary("Its chunks are not all of one shape.")
        self._store: Store = (
            Remote(self._client, self.array, self.chunk_bytes)
            if self._client
            else Folder(self._name, self.array.metadata, self._routing)
        )
        return encoding

    def _find_framing(self) -> Any:
        if self._client:
            raise LeftToLibrary("Its chunks come from a server, and are decoded as they arrive.")
        return super()._find_framing()

    def name_of(self, chunk: Shape) -> str:
        if self._file_shape is None:
            return f"{self._name}: chunk {chunk}"
        sizes = zip(chunk, self.chunks or (), self._file_shape, strict=True)
        holder = tuple(number * size // in_file for number, size, in_file in sizes)
        key = self.array.metadata.encode_chunk_key(holder)
        return f"{os.path.join(self._name, key)}: chunk {chunk}"

    def _read(self, key: tuple[Any, ...]) -> Any:
        if self._client:
            return read_through_zarr(self._client, self.array, key)
        return self.array.get_orthogonal_selection(key) if key else self.array[...]

    def locate(self, chunks: Integers) -> Iterator[Located]:
        missing = len(chunks)
        for located in self._store.locate(chunks, self._sharding):
            missing -= len(located.entries)
            yield located
        if missing:
            self._require_folder()
            # Older versions of zarr lack this setting. Newer ones raise their own error.
            if not getattr(getattr(self.array, "config", None), "read_missing_chunks", True):
                raise LeftToLibrary

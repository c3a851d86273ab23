"""A path that becomes a new Zarr array."""

from __future__ import annotations

import errno
import math
import threading
from pathlib import PurePath
from typing import Any

import zarr
from zarr.dtype import parse_dtype

from vppacc.arrays._boxes import Box, cells_in, rounded_out, shares_of, whole_box
from vppacc.arrays._folders import keys_of, sizes_of
from vppacc.arrays._outputs.choosing import target_for
from vppacc.arrays._outputs.converting import ADDED_DTYPE
from vppacc.arrays._outputs.draft import Draft, store_at
from vppacc.arrays._outputs.likeness import Likeness
from vppacc.arrays._outputs.targets import ArrayTarget, Encoded, Kind, Packed, Target, kind_mismatch
from vppacc.arrays._places import ZARR, Place, Whereabouts, has_zarr_metadata

_FILES_AT_ONCE = 1 << 16


class NewZarrTarget(Target):
    """The first result makes the array, unless the draft has it. Then it is a target like any."""

    needs_callers_thread = False

    def __init__(self, draft: Draft, likeness: Likeness, memory_limit: int | None) -> None:
        self.draft, self._likeness, self._memory_limit = draft, likeness, memory_limit
        self.whereabouts = Whereabouts(Place(PurePath(draft.folder), ZARR, path=draft.folder))
        self.chunks, self.files = likeness.chunks, likeness.shards or likeness.chunks
        self._inner: ArrayTarget | None = None
        self._lock = threading.Lock()
        folder = draft.name if draft.is_published else draft.folder
        self.is_resumed = has_zarr_metadata(folder)
        if self.is_resumed:
            self._adopt(zarr.open_array(store_at(folder), mode="r+"))

    @property
    def array(self) -> Any:
        return self._inner.array if self._inner else None

    def _adopt(self, array: Any) -> None:
        config: Any = {"write_empty_chunks": True}
        array = zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, config))
        self.shape, self.dtype = array.shape, array.dtype
        if not self.draft.is_published:
            self._inner = target_for(array, self._memory_limit)

    def begin(self, kind: Kind) -> None:
        with self._lock:
            if self.shape is None:
                self._adopt(self._create(kind))
        assert self.shape is not None and self.dtype is not None
        if (self.shape, self.dtype) != (kind.shape, kind.dtype.newbyteorder("=")):
            raise kind_mismatch(kind, Kind(self.shape, self.dtype))

    def _create(self, kind: Kind) -> Any:
        dtype = kind.dtype.newbyteorder("=")
        refusal = TypeError(f"Zarr cannot store the result's {dtype}. Convert it in the kernel.")
        if (
            dtype.isbuiltin == ADDED_DTYPE and dtype.kind == "V"
        ):  # it would take bfloat16 for two raw bytes
            raise refusal
        try:
            parse_dtype(dtype, zarr_format=3)
        except ValueError:
            raise refusal from None
        options = self._likeness.options_for(kind.shape, dtype)
        return zarr.create_array(store_at(self.draft.folder), zarr_format=3, **options)

    def lacks(self, place: Box) -> bool:
        if self.draft.is_published:
            return False
        return not self.is_resumed or not self._has_all(place)

    def _has_all(self, place: Box) -> bool:
        """An empty file is what a power cut leaves."""
        if not all(place):
            return True
        array = self.array
        files = array.shards or array.chunks
        whole, count = rounded_out(place, files, array.shape), _FILES_AT_ONCE * math.prod(files)
        keys = (keys_of(array.metadata, cells_in(s, files)) for s in shares_of(whole, files, count))
        return all(all(sizes_of(self.draft.folder, some)) for some in keys)

    def room_for(self, kind: Kind, place: Box, nbytes: int, is_on_device: bool) -> int:
        return self._inner.room_for(kind, place, nbytes, is_on_device) if self._inner else nbytes

    def pack(self, kind: Kind, place: Box, items: Any, acc: Any) -> Packed | None:
        return self._inner.pack(kind, place, items, acc) if self._inner else None

    def encode(self, place: Box, items: Any) -> Encoded | None:
        return self._inner.encode(place, items) if self._inner else None

    def prepare(self, items: Any) -> Any:
        return self._inner.prepare(items) if self._inner else items

    def write(self, place: Box, items: Any) -> None:
        if self._inner:
            self._inner.write(place, items)

    def require_complete(self) -> None:
        if not self._inner:
            return
        assert self.shape is not None
        if not self._has_all(whole_box(self.shape)):
            cause = "Files of the unfinished output have gone, or were written elsewhere"
            raise OSError(errno.ESTALE, cause, self.draft.name)
        self.draft.sweep()

    def publish(self) -> None:
        self.draft.publish()

    def close(self) -> None:
        if self._inner:
            self._inner.close()

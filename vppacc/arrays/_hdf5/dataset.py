"""HDF5 datasets. h5py says where the bytes are, and they are read without it where that is safe."""

from __future__ import annotations

import contextlib
import errno
import importlib
import itertools
import operator
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from vppacc._files.routes import Routing
from vppacc._files.versions import KnownFile, Version, stale
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import (
    InFile,
    InMemory,
    LeftToLibrary,
    Located,
    entries_of,
    entries_within,
)
from vppacc.arrays._chunked.source import ChunkedSource, Encoding
from vppacc.arrays._handle import Handle
from vppacc.arrays._hdf5.files import PathHandle
from vppacc.arrays._ranges import Extent, RangeReading
from vppacc.arrays._selection import Selection, Shape
from vppacc.arrays._source import Reading, Unpacker


class Hdf5Source(ChunkedSource):
    locates_when_planned = True  # the caller may hold h5py's lock
    needed_files: Sequence[str] = ()
    """The sources of a virtual dataset, for which HDF5 would give fill values if they went."""

    def __init__(self, handle: Handle, routing: Routing) -> None:
        """It is called during a turn of the handle."""
        dataset = handle.array
        file = dataset.file
        self._by_path = handle.file if isinstance(handle, PathHandle) else None
        self.file_name = self._by_path.name if self._by_path else file.filename
        self._dataset_name = dataset.name
        # No object of h5py's own making is kept: freeing one on a unit's thread needs h5py's lock.
        self.steps = _filters_of(dataset)
        self._has_chunks = False
        self._index: _Index | None = None
        self._load_filters()
        self._file: KnownFile | None = None
        """Set if its bytes may be read without h5py."""
        self._is_plain_file = file.driver == "sec2"
        if self._is_plain_file and _has_true_addresses(dataset):
            # This name leads to the open file even if that has been moved or removed.
            path = f"/proc/self/fd/{file.id.get_vfd_handle()}"
            version = Version.of(os.stat(path))
            self._file = self._by_path or KnownFile(path, self.file_name, version, True, routing)
        super().__init__(handle)
        self._extent = self._find_extent()
        if self._extent:
            self.route, self.reason = "direct", "It is not compressed."

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that was opened by its path can be sent to another process."""
        vars(self).update(state)
        self._load_filters()

    def _load_filters(self) -> None:
        if not all(h5py.h5z.filter_avail(code) for code, _ in self.steps):
            with contextlib.suppress(ImportError):  # then h5py will say what it lacks
                importlib.import_module("hdf5plugin")

    def _find_encoding(self) -> Encoding:
        dataset = self.array
        if not self._is_plain_file:
            raise LeftToLibrary(f"Its file has the driver {dataset.file.driver!r}.")
        if dataset.is_virtual:
            raise LeftToLibrary("It is virtual.")
        if self._by_path and self._by_path.may_be_written:  # its name may come to mean another
            raise LeftToLibrary("This program is writing its file. Pass the dataset itself.")
        encoding = encoding_of(dataset)
        if not self.chunks or not (self.steps or self._file):
            raise LeftToLibrary("It is not compressed, and only HDF5 knows where it lies.")
        return encoding

    def _find_extent(self) -> Extent | None:
        """Where a dataset without chunks lies."""
        dataset = self.array
        if not self._file or dataset.is_virtual or _needs_converting(dataset):
            return None
        if (offset := dataset.id.get_offset()) is None or not dataset.id.get_storage_size():
            return None
        return Extent(self._file, offset, self.shape, dataset.dtype)

    def name_of(self, chunk: Shape) -> str:
        return f"{self.file_name}: chunk {chunk} of {self._dataset_name}"

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        if self._by_path and self._index:  # Only the file is needed, and reading checks that.
            return super().plan(selection, unpacker)
        with self.handle.turn():
            self._require_open()
            if self._extent:
                return RangeReading(self._extent, selection)
            if not self._file and any(map(operator.lt, self.array.shape, self.shape)):
                raise ValueError(
                    f"{self.file_name}: {self._dataset_name} has shrunk. Open it again."
                )
            return super().plan(selection, unpacker)

    def _read(self, key: tuple[Any, ...]) -> Any:
        with self.handle.turn():
            self._require_open()
            items = self.array[key]
        if gone := next(itertools.filterfalse(os.path.isfile, self.needed_files), None):
            raise OSError(errno.ESTALE, stale().strerror, gone)
        return items

    def _require_open(self) -> None:
        if not self._by_path and not self.array.id.valid:
            cause = "The file is closed. Keep it open until its blocks have been read"
            raise OSError(errno.EBADF, cause, self.file_name)

    def _reads_parts(self) -> bool:
        return True

    def locate(self, chunks: Integers) -> Iterator[Located]:
        if self._file:
            found: Iterable[Located] = [self._look_up(chunks, self._file)]
        else:
            found = itertools.starmap(self._fetch, enumerate(chunks.tolist()))
        for located in found:
            # HDF5 can be told to leave edge chunks unfiltered, and does not mark them.
            entries = located.entries
            is_doubtful = (entries["size"] == self.chunk_bytes) & (entries["skipped"] == 0)
            if self.steps and is_doubtful.any():
                whole = np.floor_divide(self.shape, self.chunks or ())
                if (chunks[entries["number"][is_doubtful]] >= whole).any():
                    raise LeftToLibrary
            yield located

    def _fetch(self, number: int, chunk: list[int]) -> Located:
        """Have h5py take the chunk's bytes now, since its address is not to be relied on."""
        # Until a dataset has a chunk in its file, h5py takes a stray number for a chunk's size, and
        # can write beyond its buffer. Counting the chunks also flushes those in HDF5's cache.
        self._has_chunks = self._has_chunks or self.array.id.get_num_chunks() > 0
        if not self._has_chunks:
            raise LeftToLibrary
        corner = tuple(map(operator.mul, chunk, self.chunks or ()))
        try:
            skipped_filters, data = self.array.id.read_direct_chunk(corner)
        except (OSError, RuntimeError):  # it was never written, or the library will say what else
            raise LeftToLibrary from None
        return Located(InMemory(data), entries_of(number, 0, len(data), skipped_filters))

    def _look_up(self, chunks: Integers, file: KnownFile) -> Located:
        self._index = self._index or self._read_index()
        numbers, rows = self._index.find(chunks)
        return Located(InFile(file), entries_within(file.version.size, numbers, *rows.T))

    def _read_index(self) -> _Index:
        dataset = self.array  # which may open the file, and fail in other ways
        try:
            return _Index(dataset)
        except (OSError, RuntimeError) as error:
            raise ValueError(
                f"{self.file_name}: the index of the chunks of {self._dataset_name} is damaged: "
                f"{error}"
            ) from error


def encoding_of(dataset: h5py.Dataset) -> Encoding:
    """Raises `LeftToLibrary`."""
    if _needs_converting(dataset):
        raise LeftToLibrary("HDF5 has to convert its items.")
    properties = dataset.id.get_create_plist()
    is_filled = properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER
    has_fill = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    fill = dataset.fillvalue if is_filled and has_fill else None
    return Encoding(_filters_of(dataset), dataset.dtype, fill)


def _filters_of(dataset: h5py.Dataset) -> list[tuple[str | int, Any]]:
    properties = dataset.id.get_create_plist()
    filters = map(properties.get_filter, range(properties.get_nfilters()))
    return [(code, values) for code, _, values, _ in filters]


def _has_true_addresses(dataset: h5py.Dataset) -> bool:
    """Whether what HDF5 says of where the dataset's bytes are is true, and stays so."""
    if dataset.file.id.get_intent() != h5py.h5f.ACC_RDONLY:  # a writer may move a chunk at any time
        return False
    if h5py.version.hdf5_version_tuple < (1, 14, 4):  # these leave out a file's user block
        return False
    # If only one axis can grow, and it is not the first, HDF5 may list chunks under one another's
    # coordinates. Version 2.0 still does.
    return dataset.maxshape.count(None) != 1 or dataset.maxshape[0] is None


def _needs_converting(dataset: h5py.Dataset) -> bool:
    """Whether its items lie in the file otherwise than NumPy's do in memory."""
    as_in_numpy = h5py.h5t.py_create(dataset.dtype, logical=True)
    return bool(dataset.dtype.shape or dataset.id.get_type() != as_in_numpy)


class _Index:
    """Where all the chunks of a dataset are. HDF5 itself goes through them all to find any one."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        rank, entries = dataset.ndim, array("Q")

        def note(chunk: Any) -> None:
            entries.extend((*chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))

        dataset.id.chunk_iter(note)
        table = np.frombuffer(entries, np.uint64).reshape(-1, rank + 3)
        keys = _keys(table[:, :rank] // np.array(dataset.chunks, np.uint64))
        order = np.argsort(keys)
        self._keys, self._entries = keys[order], table[order, rank:]

    def find(self, chunks: Integers) -> tuple[Integers, NDArray[np.uint64]]:
        """The numbers of those that were written, and their offsets, sizes and skipped filters."""
        wanted = _keys(chunks)
        rows = self._keys.searchsorted(wanted)
        numbers = np.flatnonzero(self._keys.searchsorted(wanted, "right") > rows)
        return numbers, self._entries[rows[numbers]]


def _keys(chunks: ArrayLike) -> NDArray[np.bytes_]:
    """Each chunk's coordinates as one string of bytes, which NumPy can sort and search."""
    coordinates = np.ascontiguousarray(chunks, ">u8")
    return coordinates.view(f"S{8 * coordinates.shape[1]}")[:, 0]

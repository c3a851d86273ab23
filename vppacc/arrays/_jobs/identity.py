"""Telling whether a call is the same as one that another process made, perhaps on another machine.

Only digests are kept, since a source's URL or a keyword may hold a secret.
"""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

import vppacc as vpp
from vppacc._files.inspecting import inodes_open_for_writing
from vppacc._files.versions import version_of
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._array import Array, open
from vppacc.arrays._block import Block
from vppacc.arrays._boxes import Box, shares_of, whole_box
from vppacc.arrays._folders import Snapshot
from vppacc.arrays._places import HDF5, NETCDF, ZARR, Place, library_of
from vppacc.arrays._source import Source

_SAMPLES, _SAMPLED_ITEMS = 16, 1 << 14
_SHARE = 1 << 22  # in items
_MOST_STAMPS = 10_000  # of one Zarr array


def digests_of(parts: Mapping[str, Any]) -> dict[str, str]:
    """Raises `TypeError` for a value that has no lasting form."""
    digests = {}
    for name, value in parts.items():
        try:
            digests[name] = _Digester().digest(value)
        except (AttributeError, pickle.PicklingError, RecursionError, TypeError) as error:
            raise TypeError(
                f"resume cannot tell whether {name} stays the same ({error}). Make it an attribute "
                "of the accelerator instead."
            ) from None
    return digests


class _Digester(pickle.Pickler):
    """A pickle would be the same in each process, but for the values that are replaced here."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        super().__init__(types.SimpleNamespace(write=self._hash.update), protocol=4)
        self.fast = True  # otherwise it would matter which equal values are one object

    def digest(self, value: Any) -> str:
        try:
            self.dump(value)
        except ValueError as error:  # it contains itself
            raise TypeError(error) from None
        return self._hash.hexdigest()

    @functools.cached_property
    def _being_written(self) -> set[tuple[int, int]]:
        return set(inodes_open_for_writing())

    def persistent_id(self, value: Any) -> Any:
        is_stored = library_of(value) in (HDF5, ZARR) and hasattr(type(value), "chunks")
        if isinstance(value, Array | Block) or (is_stored and hasattr(value, "__array__")):
            value = open(value)._source
        if isinstance(value, Source):
            how, parts = value.made_of()
            return value.shape, value.dtype, (how, parts) if parts else self._of_stored(value)
        if isinstance(value, set | frozenset):
            return sorted(_Digester().digest(item) for item in value)
        if isinstance(value, vpp.Buffer):
            return (value.host,)
        if library_of(value) == "torch" and hasattr(value, "numpy"):
            items = value.double() if value.is_floating_point() else value  # NumPy lacks bfloat16
            return str(value.dtype), items.numpy(force=True)
        return _of_code(value)

    def _of_stored(self, source: Source) -> object:
        """A file is told by its name, size and time, and anything else by its items."""
        whereabouts = source.whereabouts
        own, folders = whereabouts.own, whereabouts.zarr_arrays
        stamps = [self._stamp_of(place, folders.get(place)) for place in whereabouts.places]
        if own.kind and own.kind != NETCDF and stamps[0]:
            return own.part, stamps
        if own.is_memory and 0 not in source.shape:
            shape = source.shape
            return _items_in(source, shares_of(whole_box(shape), (1,) * len(shape), _SHARE))
        where = str(own.holder) if own.kind == ZARR else None
        files = sorted(map(repr, filter(None, stamps)))
        return where, own.is_memory or own.part, files, _items_in(source, _samples_of(source))

    def _stamp_of(self, place: Place, zarr_array: Any) -> object:
        """A file that this program has open for writing gets a new time whenever it does."""
        if not place.path or place.holder in self._being_written:
            return None
        path = os.path.realpath(place.path)
        if zarr_array is not None:
            return path, Snapshot(zarr_array, path, _MOST_STAMPS).sizes_and_times()
        return (version := version_of(path)) and (path, version.size, version.time)


def _of_code(value: Any) -> Any:
    """A function with a name of its own is told by that, so that it can be mended."""
    if inspect.iscode(value):
        return value.co_code, value.co_consts, value.co_names
    if inspect.isfunction(value) and "<" in value.__qualname__:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        cells = [cell for cell in cells if cell is not value]
        return value.__code__, cells, value.__defaults__, value.__kwdefaults__
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__module__, value.__qualname__
    return value.__name__ if inspect.ismodule(value) else None


def _samples_of(source: Source) -> Iterator[Box]:
    """Boxes along its diagonal, since the edges of two arrays are often alike."""
    side = max(1, round(_SAMPLED_ITEMS ** (1 / max(1, len(source.shape)))))
    for number in range(_SAMPLES):
        starts = [max(0, length - side) * number // (_SAMPLES - 1) for length in source.shape]
        ends = zip(starts, source.shape, strict=True)
        yield tuple(range(start, min(start + side, length)) for start, length in ends)


def _items_in(source: Source, boxes: Iterator[Box]) -> str:
    digest = xxhash.xxh3_128()
    for box in boxes:
        with keeping_interrupts():
            digest.update(source.bytes_in(box).data)
    return digest.hexdigest()

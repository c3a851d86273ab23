"""Finding an array in a Zarr store, and what xarray's conventions say of it."""

from __future__ import annotations

import base64
import contextlib
import os
import posixpath
import struct
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import zarr

from vppacc._files.inspecting import absolute
from vppacc._files.routes import Routing
from vppacc.arrays._members import Member, no_such_array, only_array
from vppacc.arrays._source import Source
from vppacc.arrays._zarr.array import ZarrSource

Opener: TypeAlias = Callable[[str | None], Any]
"""Gives the array or the group of that name in one store, or raises `FileNotFoundError`."""

_BAD_METADATA = KeyError, TypeError, ValueError
_DIMENSIONS = "_ARRAY_DIMENSIONS"


def source_of_array(array: zarr.Array[Any], routing: Routing) -> Source:
    source = ZarrSource(array, routing)
    source.dims = _dims_of(array)
    source.attrs = {
        key: value
        for key, value in array.attrs.items()
        if key != _DIMENSIONS and not key.lower().startswith("_nc")  # netCDF's own bookkeeping
    }
    return source


def opener_of_folder(path: str) -> Opener:
    store = zarr.storage.LocalStore(absolute(path), read_only=True)

    def open_node(name: str | None) -> Any:
        try:
            with contextlib.suppress(FileNotFoundError, zarr.errors.NodeTypeValidationError):
                return zarr.open_array(store, path=name or "", mode="r")
            # A consolidated copy of the metadata may be out of date, and saves a folder nothing.
            return zarr.open_group(store, path=name, mode="r", use_consolidated=False)
        except FileNotFoundError:  # zarr's is a ValueError too
            raise
        except _BAD_METADATA as error:
            raise _unreadable(os.path.join(path, name or ""), error) from error

    return open_node


def _unreadable(folder: str, error: Exception) -> ValueError:
    return ValueError(
        f"{folder}: zarr cannot read the metadata in it ({error}). Get a new copy, or a newer zarr."
    )


def source_in_store(open_node: Opener, where: str, name: str, routing: Routing) -> Source:
    """The stored values, with `_FillValue` among the attributes as xarray finds it."""
    try:
        node = open_node(name or None)
    except FileNotFoundError as error:
        if not name:
            raise
        raise _not_found(open_node, where, name) or error from None
    if isinstance(node, zarr.Group):
        node = open_node(only_array(where, _members_of(node, name)))
    source = source_of_array(node, routing)
    if (fill := _fill_value_of(node)) is not None:
        source.attrs = {**source.attrs, "_FillValue": fill}
    return source


def _not_found(open_node: Opener, where: str, name: str) -> ValueError | None:
    """It is `None` if there is no store at all."""
    try:
        root = open_node(None)
    except FileNotFoundError:
        return None
    if isinstance(root, zarr.Group):
        return no_such_array(where, name, _members_of(root, ""))
    return ValueError(f"{where}: it is one array, and has none named {name!r}. Pass no name.")


def _members_of(group: zarr.Group, prefix: str) -> Iterator[Member]:
    try:
        nodes = group.members()
    except Exception as error:
        if not isinstance(group.store, zarr.storage.LocalStore):
            return  # a plain web server lists nothing, and each store has its own error for that
        if isinstance(error, _BAD_METADATA):
            raise _unreadable(os.path.join(group.store.root, prefix), error) from error
        raise
    for key, node in nodes:
        name = posixpath.join(prefix, key)
        if isinstance(node, zarr.Group):
            yield from _members_of(node, name)
        elif not node.dtype.hasobject:
            yield Member(name, node.shape, node.attrs, _dims_of(node) == (key,))


def _dims_of(array: zarr.Array[Any]) -> tuple[str | None, ...] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS)
    is_sound = isinstance(names, list | tuple) and len(names) == array.ndim and any(names)
    return tuple(names) if is_sound else None  # type: ignore[arg-type]


def _fill_value_of(array: zarr.Array[Any]) -> Any:
    """In Zarr 2, xarray keeps it as the array's own. Others mean no gap by that, often by a 0."""
    fill = array.attrs.get("_FillValue")
    if array.metadata.zarr_format == 2:
        is_xarrays = _DIMENSIONS in array.attrs and array.fill_value is not None
        return array.fill_value if is_xarrays else fill
    with contextlib.suppress(TypeError, ValueError, struct.error):  # another writer's is a number
        if array.dtype.kind == "f":
            return _float_in(fill)
        if array.dtype.kind == "c" and isinstance(fill, list):
            return complex(*map(_float_in, fill))
    return fill


def _float_in(text: Any) -> float:
    return float(*struct.unpack("<d", base64.b64decode(text)))

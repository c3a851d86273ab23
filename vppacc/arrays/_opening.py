"""Telling what kind of array a path, a URL or an object is."""

from __future__ import annotations

import importlib
import os
import re
import stat
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from vppacc._files import npy
from vppacc._files.inspecting import PATH_TYPES
from vppacc._files.routes import Routing
from vppacc.arrays._library import LibrarySource
from vppacc.arrays._netcdf import NetcdfSource
from vppacc.arrays._npy import NpySource
from vppacc.arrays._packing import MASKING, SCALING, decoded, fill_values
from vppacc.arrays._places import has_zarr_metadata, is_dataset, is_xarrays, is_zarr_array
from vppacc.arrays._source import Source
from vppacc.arrays._zarr.urls import open_url

_LOCAL_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_REMOTE_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HDF5 = b"\x89HDF\r\n\x1a\n"
_NETCDF_3 = b"CDF\x01", b"CDF\x02", b"CDF\x05"
_SMALLEST_USER_BLOCK = 512


def require_sense(source: Any, name: Any, storage_options: Any) -> None:
    if not isinstance(name, str | None):
        raise TypeError(f"name is of type {type(name).__name__}. Pass a str, such as '0' or 'a/b'.")
    if name is not None and not isinstance(source, PATH_TYPES):
        raise TypeError(
            f"name is for a path or a URL, and the source is of type {type(source).__name__}. "
            f"Pass the array itself, such as file[{name!r}]."
        )
    if name and ".." in name.split("/"):
        raise ValueError(f"name is {name!r}. Pass the array's name from the root, without '..'.")
    if storage_options and not _is_remote(source):
        raise TypeError("storage_options are for the URL of a remote store. Leave them out.")


def source_for(
    source: Any,
    name: str | None,
    decode: bool,
    storage_options: Mapping[str, Any] | None,
    routing: Routing,
) -> Source:
    if not isinstance(source, PATH_TYPES):
        return _source_of_object(source, decode, routing)
    text = os.fsdecode(source)
    name = "/".join(part for part in (name or "").split("/") if part not in ("", "."))
    if _is_remote(source):
        where = "The remote store"  # its URL may hold a password or a signature
        require("zarr", "remote", where)
        from vppacc.arrays._zarr.opening import source_in_store

        stored = source_in_store(
            lambda within: open_url(text, within, storage_options), where, name, routing
        )
    else:
        stored = _source_at_path(where := _path_in(text), name, routing)
    return decoded(stored, where) if decode else stored


def _is_remote(source: Any) -> bool:
    return isinstance(source, PATH_TYPES) and bool(_REMOTE_URL.match(os.fsdecode(source)))


def _path_in(text: str) -> str:
    """Some programs escape the path in a `file://` URL, and others do not."""
    if not (scheme := _LOCAL_URL.match(text)):
        if "://" in text and not os.path.exists(text):  # it is not shown, as it may hold a secret
            raise ValueError("The URL must begin with its one scheme, such as https:// or s3://.")
        return text
    path = text[scheme.end() :]
    return path if os.path.exists(path) else unquote(path, errors="surrogateescape")


def _source_at_path(path: str, name: str, routing: Routing) -> Source:
    status = os.stat(path)
    if has_zarr_metadata(path) or has_zarr_metadata(f"{path}/{name}"):
        require("zarr", "zarr", path)
        from vppacc.arrays._zarr.opening import opener_of_folder, source_in_store

        return source_in_store(opener_of_folder(path), path, name, routing)
    signature = _signature_of(path, status.st_size) if stat.S_ISREG(status.st_mode) else b""
    if signature.startswith(npy.MAGIC):
        if name:
            raise ValueError(f"{path}: a .npy file is one array, with no name. Pass none.")
        return NpySource(path, routing)
    if signature == _HDF5:
        require("h5py", "hdf5", path)
        from vppacc.arrays._hdf5.opening import variable_in_file

        return variable_in_file(path, name, routing)
    if signature.startswith(_NETCDF_3):
        raise ValueError(
            f"{path}: it is netCDF-3, and a path must be netCDF-4. Pass the variable, as "
            "xarray.open_dataset(path)[name], or convert the file with `nccopy -k nc4`."
        )
    raise ValueError(
        f"{path}: not a .npy, HDF5 or netCDF-4 file, nor the folder of a Zarr array or group. For "
        "another format, pass the array that its library opens."
    )


def _signature_of(path: str, size: int) -> bytes:
    """Its first bytes; or HDF5's, which may follow a user block whose size is a power of two."""
    with open(path, "rb", buffering=0) as file:
        first, offset = file.read(len(_HDF5)), _SMALLEST_USER_BLOCK
        while offset < size and not first.startswith((npy.MAGIC, _HDF5, *_NETCDF_3)):
            if os.pread(file.fileno(), len(_HDF5), offset) == _HDF5:
                return _HDF5
            offset *= 2
        return first


def require(library: str, extra: str, where: str) -> None:
    try:
        importlib.import_module(library)
    except ModuleNotFoundError as error:
        message = f"{where}: it needs {library}. Run: pip install 'vppacc[{extra}]'"
        raise ModuleNotFoundError(message, name=library) from error


def _source_of_object(source: Any, decode: bool, routing: Routing) -> Source:
    # These libraries are optional. If the source is theirs, the caller has imported them.
    if is_dataset(source):
        from vppacc.arrays._hdf5.opening import source_of_dataset

        return source_of_dataset(source, routing)
    if (netcdf := sys.modules.get("netCDF4")) and type(source) is netcdf.Variable:
        return NetcdfSource(source, decode)
    if is_zarr_array(source):
        from vppacc.arrays._zarr.opening import source_of_array

        return source_of_array(source, routing)
    if not _is_array(source):
        raise TypeError(
            f"The source is of type {type(source).__name__}. Pass a path, or an array with shape, "
            "dtype and slicing, such as one dataset of an HDF5 file."
        )
    if not decode and is_xarrays(source) and _was_decoded(source.encoding):
        raise TypeError(
            "xarray has decoded this array, and decode=False cannot undo that. Pass its file's "
            "path, or have xarray open it with mask_and_scale=False."
        )
    return LibrarySource(source)


def _was_decoded(encoding: Mapping[str, Any]) -> bool:
    return bool(encoding.keys() & SCALING) or any(fill_values(encoding, key) for key in MASKING)


def _is_array(source: Any) -> bool:
    """The class is asked first, since a property is a call into a library that needs its turn."""
    names = "shape", "dtype", "__getitem__"
    return all(hasattr(type(source), name) or hasattr(source, name) for name in names)

"""Telling what kind of target an `out` is."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._chunked.sink import Sink
from vppacc.arrays._folders import file_shape
from vppacc.arrays._handle import Handle, is_lazy_in_dask
from vppacc.arrays._outputs.chunked import EncodingTarget, GatheringTarget, Spare
from vppacc.arrays._outputs.targets import ArrayTarget
from vppacc.arrays._places import (
    is_dataset,
    is_xarrays,
    is_zarr_array,
    library_of,
    wrapped_by_xarray,
)
from vppacc.arrays._selection import Shape
from vppacc.codecs.choosing import Unsupported, encoder_for

_MOST_LEFT_IN_MEMORY = 64 << 20


def target_for(out: Any, memory_limit: int | None) -> ArrayTarget:
    """For an array of any library."""
    if not hasattr(type(out), "__setitem__"):
        raise TypeError(
            f"out is of type {type(out).__name__}. Pass a path, or an array that takes assignment."
        )
    is_lazy_in_xarray = is_xarrays(out) and library_of(wrapped_by_xarray(out)) == "xarray"
    if is_lazy_in_xarray or is_lazy_in_dask(out):
        raise TypeError(
            f"out is a lazy {type(out).__name__}, and assigning to that never reaches its "
            "store. Pass the Zarr array, HDF5 dataset or netCDF4 variable itself, or load it."
        )
    handle = Handle(out)
    with handle.turn():
        if _is_read_only(out):
            raise ValueError("out is read-only. Open it for writing, as with the mode 'r+'.")
        if not (files := _files_of(out)) or 0 in (*files, *out.shape) or out.dtype.hasobject:
            return ArrayTarget(handle)
        room = min(_MOST_LEFT_IN_MEMORY, (memory_limit or sys.maxsize) // 8)
        chunks, spare = tuple(out.chunks), Spare(room, _folder_beside(out, handle))
        with contextlib.suppress(LeftToLibrary, Unsupported, vpp.CompileError):
            sink, itemsize = _sink_for(out, handle), out.dtype.itemsize
            encoder = encoder_for(sink.encoding.steps, math.prod(chunks) * itemsize, itemsize)
            return EncodingTarget(handle, chunks, files, spare, sink, encoder)
        return GatheringTarget(handle, chunks, files, spare)


def _is_read_only(out: Any) -> bool:
    if is_dataset(out):
        return bool(out.file.mode == "r")
    if is_zarr_array(out):
        return bool(out.read_only)
    return isinstance(out, np.ndarray) and not out.flags.writeable


def _files_of(out: Any) -> Shape | None:
    """The shape of its shards or chunks, if writing a part of one means rewriting it."""
    if is_dataset(out) and not out.dtype.shape:
        return out.chunks if out.id.get_create_plist().get_nfilters() else None
    return file_shape(out) if is_zarr_array(out) else None


def _sink_for(out: Any, handle: Handle) -> Sink:
    if is_dataset(out):
        from vppacc.arrays._hdf5.writing import DatasetSink

        return DatasetSink(handle)
    from vppacc.arrays._zarr.writing import FolderSink

    return FolderSink(out)


def _folder_beside(out: Any, handle: Handle) -> str | None:
    """The output's own disk is the likeliest to have room for a layer of its chunks."""
    path = handle.whereabouts.own.path
    folder = path and is_dataset(out) and os.path.dirname(os.path.realpath(path))
    folder = folder or path
    return folder if folder and os.access(folder, os.W_OK) else None

"""What tiles are cut from."""

from __future__ import annotations

from typing import NamedTuple

from vppacc.arrays._folders import file_shape
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source


class Layout(NamedTuple):
    """That of one array, or of several that are broadcast. A shape that it lacks is empty."""

    shape: Shape
    itemsize: int
    chunks: Shape = ()
    shards: Shape = ()
    leads: Shape = ()
    """As in `Source`."""


def layout_of(source: Source) -> Layout:
    shape, chunks = source.shape, source.chunks or ()
    if len(chunks) != len(shape):
        chunks = ()
    array = source.whereabouts.zarr_arrays.get(source.whereabouts.own)
    files = file_shape(array) if array is not None and array.shape == shape else None
    shards = files if files and files != chunks else ()
    return Layout(shape, source.dtype.itemsize, chunks, shards, source.leads)

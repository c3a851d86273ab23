"""Keeping `map_blocks` from writing over items that it has yet to read."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from vppacc._files import npy
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._array import Array, open
from vppacc.arrays._block import blocks_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._handle import Handle
from vppacc.arrays._npy import NpySource
from vppacc.arrays._places import NETCDF, place_of_path
from vppacc.arrays._tiles.tiling import Tiling


def refuse_path_of_source(path: str, array: Array, has_halo: bool) -> None:
    """A .npy file may be replaced by its result, but not a file that may hold other things too."""
    source, place = array._source, place_of_path(path)
    is_replaceable = isinstance(source, NpySource) and not has_halo
    read = (each for each in source.whereabouts.places if each.kind or each.path)
    if place and not is_replaceable and any(map(place.meets, read)):
        raise _overlaps()


@contextlib.contextmanager
def safe_from(out: Handle, array: Array, tiling: Tiling) -> Iterator[Array]:
    """The array, as one that writing to `out` cannot spoil.

    Where that is sure to spoil it, it is refused. Where only a view lies between the two, which
    may mix its items in any way, it is copied to a temporary file.
    """
    if not _may_be_spoilt(array, out, any(tiling.halo)):
        yield array
        return
    with tempfile.TemporaryFile(buffering=0) as file:
        _copy(array, Tiling(array._source, tiling.tile, 0), file)
        yield open(f"/proc/self/fd/{file.fileno()}")


def _may_be_spoilt(array: Array, out: Handle, has_halo: bool) -> bool:
    ours, theirs = array._source.whereabouts, out.whereabouts
    if 0 in array.shape or not ours.meets(theirs):
        return False
    if array._source.is_rescaled and NETCDF not in theirs.libraries:  # netCDF4 packs what it writes
        raise ValueError(
            "out holds the source's packed numbers, which the unpacked results would replace. "
            "Write elsewhere, or open the source with decode=False."
        )
    if ours.own.is_same(theirs.own):
        if has_halo:
            raise _overlaps()
        return False
    items = getattr(array._source, "array", None)
    if isinstance(items, np.ndarray) and isinstance(out.array, np.ndarray):
        if np.shares_memory(items, out.array):
            raise _overlaps()
        return not ours.own.is_memory  # two views may interleave, as columns do
    return True


def _copy(array: Array, tiling: Tiling, file: Any) -> None:
    source = array._source
    file.name = f"a copy of the source in {tempfile.gettempdir()}"  # for the error of a full disk
    writer = npy.Writer(file, array.shape, array.dtype)
    watch = Watch(source)
    with watch.whole_job(may_be_rewritten=False):
        for block in blocks_of(source, tiling, watch):
            memory = np.empty(math.prod(block.shape) * array.dtype.itemsize, np.uint8)
            with keeping_interrupts(), watch.reading(block._covered):
                source.read_into(block._selection, memory)
            writer[block.slices] = memory.view(array.dtype).reshape(block.shape)


def _overlaps() -> ValueError:
    return ValueError(
        "out overlaps the source, which would be spoilt while it is needed. Write elsewhere."
    )

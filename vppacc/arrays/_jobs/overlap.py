"""Keeping `map_blocks` from writing over items that it has yet to read, or has just written."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vppacc._files import npy
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._array import open
from vppacc.arrays._boxes import shape_of, slices_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._handle import Handle
from vppacc.arrays._npy import NpySource
from vppacc.arrays._places import NETCDF, place_of_path
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.layout import layout_of
from vppacc.arrays._tiles.tiling import Tiling


def refuse_path_of_source(path: str, source: Source, has_halo: bool) -> None:
    """A .npy file may be replaced by its result, but not a file that may hold other things too."""
    is_replaceable = isinstance(source, NpySource) and not has_halo
    read = (each for each in source.whereabouts.places if each.kind or each.path)
    if (place := place_of_path(path)) and not is_replaceable and any(map(place.meets, read)):
        raise _overlaps()
    # A store that is replaced takes along whatever else lies in its folder.
    files = (each.path for each in source.whereabouts.places if each.path)
    if os.path.isdir(path) and any(_lies_in(file, path) for file in files):
        raise _overlaps()


def refuse_shared_outs(paths: Sequence[str], handles: Sequence[Handle]) -> None:
    written = [place.path for each in handles for place in each.whereabouts.places if place.path]
    pairs = [*itertools.permutations(paths, 2), *itertools.product(written, paths)]
    # Any number of outputs may be thrown away into /dev/null.
    if any(_lies_in(*pair) and os.path.realpath(pair[0]) != os.devnull for pair in pairs) or any(
        _have_common_items(*pair) for pair in itertools.combinations(handles, 2)
    ):
        raise ValueError("Two of the outs overlap, so one would spoil the other. Keep them apart.")


def _lies_in(path: str, other: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(other)}/")


def _have_common_items(one: Handle, other: Handle) -> bool:
    are_numpys = isinstance(one.array, np.ndarray) and isinstance(other.array, np.ndarray)
    if are_numpys and np.shares_memory(one.array, other.array):
        return True
    ours, theirs = one.whereabouts.own, other.whereabouts.own
    return ours.is_same(theirs) and ours.meets(theirs)


@contextlib.contextmanager
def safe_from(outs: Sequence[Handle], source: Source, is_shifted: bool) -> Iterator[Source]:
    """The source, as one that writing to `outs` cannot spoil.

    Where that is sure to spoil it, it is refused. Where only a view lies between the two, which
    may mix its items in any way, it is copied to a temporary file.

    Args:
        is_shifted: Whether a block needs other items of it than those in its result's place.
    """
    if not [out for out in outs if _may_be_spoilt(source, out, is_shifted)]:
        yield source
        return
    with tempfile.TemporaryFile(buffering=0) as file:
        _copy(source, file)
        yield open(f"/proc/self/fd/{file.fileno()}")._source


def _may_be_spoilt(source: Source, out: Handle, is_shifted: bool) -> bool:
    ours, theirs = source.whereabouts, out.whereabouts
    if 0 in source.shape or not ours.meets(theirs):
        return False
    if source.is_rescaled and NETCDF not in theirs.libraries:  # netCDF4 packs what it writes
        raise ValueError(
            "out holds the source's packed numbers, which the unpacked results would replace. "
            "Write elsewhere, or open the source with decode=False."
        )
    if ours.own.is_same(theirs.own):
        if is_shifted:
            raise _overlaps()
        return False
    items = getattr(source, "array", None)
    if isinstance(items, np.ndarray) and isinstance(out.array, np.ndarray):
        if np.shares_memory(items, out.array):
            raise _overlaps()
        return not ours.own.is_memory  # two views may interleave, as columns do
    return True


def _copy(source: Source, file: Any) -> None:
    file.name = f"a copy of the source in {tempfile.gettempdir()}"  # for the error of a full disk
    writer, watch = npy.Writer(file, source.shape, source.dtype), Watch(source)
    tiling = Tiling(layout_of(source), None, 0)
    with watch.whole_job(may_be_rewritten=False):
        for box in map(tiling.covered, tiling.positions()):
            with keeping_interrupts(), watch.reading(box):
                memory = source.bytes_in(box)
            writer[slices_of(box)] = memory.view(source.dtype).reshape(shape_of(box))


def _overlaps() -> ValueError:
    return ValueError(
        "out overlaps the source, which would be spoilt while it is needed. Write elsewhere."
    )

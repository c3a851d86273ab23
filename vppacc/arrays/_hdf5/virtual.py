"""HDF5's virtual datasets, as mosaics of their sources.

HDF5 itself gives fill values for a source that is missing. Here that is always an error.
"""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import h5py
import numpy as np

from vppacc._files.inspecting import absolute, inode_of
from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._composed.mosaic import MosaicSource, Part
from vppacc.arrays._composed.views import ViewSource
from vppacc.arrays._hdf5.dataset import Hdf5Source
from vppacc.arrays._hdf5.links import target_of
from vppacc.arrays._places import whereabouts_of_parts
from vppacc.arrays._selection import Selection, Shape, key_for, select
from vppacc.arrays._source import Source

OpenSource: TypeAlias = Callable[[str, str], Source]
"""Takes a file's path and a dataset's name."""
Runs: TypeAlias = list[range]
"""What is selected along one axis."""

_MOST_RUNS = 1 << 16
_MOST_READS = 16


def virtual_source(by_library: Hdf5Source, open_source: OpenSource) -> Source:
    """The mosaic, or else `by_library`. It is called during a turn of that one's handle."""
    dataset, whereabouts, name = by_library.array, by_library.whereabouts, by_library.file_name
    mappings = dataset.virtual_sources()
    names = [(_plain(each.file_name), _plain(each.dset_name)) for each in mappings]
    own = whereabouts.own.path and os.path.realpath(whereabouts.own.path)
    if own and inode_of(own) != inode_of(name):  # it has moved, or the working folder has
        name = own
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    prefix = f"{os.environ.get('HDF5_VDS_PREFIX', '')}:{prefix}"
    paths = {
        file: absolute(target_of(file, name, dataset.name, prefix))
        for file in dict.fromkeys(file for file, _ in names)
        if file and file != "."
    }
    by_library.needed_files = list(paths.values())
    if own and os.path.isfile(own):
        paths["."] = own
    try:
        may_be_written = dataset.file.mode != "r" or dataset.file.swmr_mode
        opened = _open_all(names, paths, open_source, may_be_written)
        if may_be_written:
            raise LeftToLibrary("It is virtual, and may be written meanwhile.")
        if not names or not all(each in opened for each in names):
            raise LeftToLibrary("It is virtual, and HDF5 has to look for its sources.")
        mosaic = _mosaic_of(dataset, mappings, [opened[each] for each in names])
    except LeftToLibrary as reason:
        by_library.reason = str(reason)
        return by_library
    except RecursionError:
        raise ValueError(f"{name}: its virtual datasets go in a circle. Mend them.") from None
    # The master file may be closed from now on, but a result must still not take its place.
    unwatched = whereabouts._replace(own=whereabouts.own._replace(path=None))
    mosaic.whereabouts = whereabouts_of_parts([unwatched, mosaic.whereabouts])
    return mosaic


def _open_all(
    names: list[tuple[str, str]],
    paths: dict[str, str],
    open_source: OpenSource,
    may_be_written: bool,
) -> dict[tuple[str, str], Source]:
    """Every route needs this, since it shows that no source is missing."""
    opened = {}
    for file, inside in dict.fromkeys(names):
        try:
            if file in paths and inside:
                opened[file, inside] = open_source(paths[file], inside)
        except BlockingIOError:
            if not may_be_written:
                raise
    return opened


def _plain(name: str) -> str:
    """It is empty for a pattern, which stands for as many files or datasets as there are."""
    return "" if "%b" in name.replace("%%", "") else name.replace("%%", "%")


def _mosaic_of(dataset: h5py.Dataset, mappings: list[Any], sources: list[Source]) -> Source:
    dtype = dataset.dtype.newbyteorder("=")
    if dtype.shape or not all(_converts_exactly(source.dtype, dtype) for source in sources):
        raise LeftToLibrary("It is virtual, and HDF5 has to convert the items of its sources.")
    parts: list[Part] = []
    reads: Counter[tuple[Source, tuple[range, ...]]] = Counter()
    for mapping, source in zip(mappings, sources, strict=True):
        taken, given = (
            _runs_of(mapping.src_space, source.shape),
            _runs_of(mapping.vspace, dataset.shape),
        )
        if not _lies_within(taken, source.shape) or _count(taken) != _count(given):
            raise ValueError(
                f"{mapping.file_name}: its {mapping.dset_name!r} has the shape {source.shape}, "
                f"which is not what {dataset.name!r} was made for. Put the right file there."
            )
        for selection, part in _parts_of(source, taken, given):
            parts.append(part)
            if source.chunks:
                reads[source, _chunks_around(selection, source.chunks)] += 1
    # Each part decodes its chunks anew, whereas HDF5 keeps the last few.
    if reads.total() > _MOST_READS * len(reads):
        raise LeftToLibrary("It is virtual, and takes many small parts from the same chunks.")
    return MosaicSource(dataset.shape, dtype, parts, dataset.fillvalue)


def _chunks_around(selection: Selection, chunks: Shape) -> tuple[range, ...]:
    axes = zip(selection.axes, chunks, strict=True)
    return tuple(range(axis[0] // size, axis[-1] // size + 1) for axis, size in axes)


def _converts_exactly(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    are_numbers = stored.kind in "iuf" and wanted.kind in "iuf"
    return stored == wanted or (are_numbers and np.can_cast(stored, wanted))


def _runs_of(space: Any, shape: Shape) -> list[Runs]:
    if (kind := space.get_select_type()) == h5py.h5s.SEL_ALL and 0 not in shape:
        return [[range(length)] for length in shape]
    if kind != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise LeftToLibrary("It is virtual, and a source's place in it is irregular.")
    axes = list(zip(*space.get_regular_hyperslab(), strict=True))
    if any(h5py.h5s.UNLIMITED in axis for axis in axes):
        raise LeftToLibrary("It is virtual, and grows with its sources.")
    if math.prod(count for _, stride, count, block in axes if 1 < block < stride) > _MOST_RUNS:
        raise LeftToLibrary("It is virtual, and a source lies in very many places.")
    return [_runs_along(*axis) for axis in axes]


def _runs_along(start: int, stride: int, count: int, block: int) -> Runs:
    if count == 1 or block == stride:
        return [range(start, start + count * block)]
    firsts = range(start, start + (count - 1) * stride + 1, stride)
    return [firsts] if block == 1 else [range(first, first + block) for first in firsts]


def _lies_within(axes: list[Runs], shape: Shape) -> bool:
    ends = [runs[-1][-1] for runs in axes]
    return len(ends) == len(shape) and all(end < n for end, n in zip(ends, shape, strict=True))


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _count(axes: list[Runs]) -> int:
    return math.prod(map(_length, axes))


def _parts_of(
    source: Source, taken: list[Runs], given: list[Runs]
) -> Iterator[tuple[Selection, Part]]:
    """Each with what it takes of the source.

    The two sides may differ in axes of one position, as when a frame goes into a stack.
    """
    ours, theirs = (
        [n for n, runs in enumerate(side) if _length(runs) > 1] for side in (taken, given)
    )
    if [_length(taken[n]) for n in ours] != [_length(given[n]) for n in theirs]:
        raise LeftToLibrary("It is virtual, and gives its sources another shape.")
    pairs = (_paired(taken[a], given[b]) for a, b in zip(ours, theirs, strict=True))
    for choice in itertools.product(*pairs):
        index: list[Any] = [runs[0][0] for runs in taken]
        place = [runs[0] for runs in given]
        for a, b, (own, there) in zip(ours, theirs, choice, strict=True):
            index[a], place[b] = key_for(own), there
        view = ViewSource(source, selection := select(source.shape, tuple(index)))
        widening = (slice(None) if axis in theirs else None for axis in range(len(given)))
        yield selection, Part(ViewSource(view, select(view.shape, tuple(widening))), tuple(place))


def _paired(ours: Runs, theirs: Runs) -> Iterator[tuple[range, range]]:
    """Both, cut wherever either is."""
    others, other = iter(theirs), range(0)
    for run in ours:
        while run:
            other = other or next(others)
            count = min(len(run), len(other))
            yield run[:count], other[:count]
            run, other = run[count:], other[count:]

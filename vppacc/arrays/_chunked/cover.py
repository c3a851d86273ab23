"""How a selection falls on a grid of chunks. Nothing here takes a step for each chunk."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Axis, Selection, Shape, strides_of

Integers: TypeAlias = NDArray[np.int64]

_MOST_SHARED_CHUNKS = 1024


class Cover:
    """The chunks that a selection touches, in C order, and what it takes from each.

    It takes boxes: evenly spaced items of one chunk, which belong side by side in the output. A
    chunk has several only for a list of rows.

    Args:
        sizes: The shape of a chunk.
        strides: Those of a decoded chunk, in bytes.
    """

    def __init__(self, selection: Selection, sizes: Shape, strides: Shape, itemsize: int) -> None:
        self.itemsize = itemsize
        self.nbytes = math.prod(selection.counts) * itemsize
        """Those of the output."""
        output_strides = strides_of(selection.counts, itemsize)
        axes = list(map(_cut, selection.axes, sizes, strides, output_strides))
        self.axes = np.array([axis.steps for axis in axes], np.int64).reshape(-1, 2)
        """For each, the bytes between two items of a box, in the chunk and in the output."""
        self.chunks = _product([axis.chunks for axis in axes])
        """A row of coordinates for each. Its number is what all else knows the chunk by."""
        starts, lasts = _sums([a.starts for a in axes]), _sums([a.lasts for a in axes])
        self.spans = np.column_stack([starts, lasts + itemsize])
        """For each chunk, the start and the end of the bytes that hold its wanted items."""

        offsets = _sums([axis.sources for axis in axes]), _sums([axis.places for axis in axes])
        self.boxes = np.column_stack([*offsets, _product([axis.counts for axis in axes])])
        """A row for each: its offset in its chunk, that in the output, and its shape."""
        self.owners = np.arange(len(self.chunks))
        """The number of each box's chunk, in ascending order."""
        if len(self.boxes) > len(self.chunks):
            rows = axes[0].chunks.searchsorted(axes[0].numbers)
            owners = self.owners.reshape(len(axes[0].chunks), -1)[rows].ravel()
            order = owners.argsort(kind="stable")
            self.boxes, self.owners = self.boxes[order], owners[order]

        self.is_whole_chunks = all(
            (size == 1 or ours == theirs) and bool((axis.counts == size).all())
            for axis, size, ours, theirs in zip(axes, sizes, output_strides, strides, strict=True)
        )
        """Whether the output is nothing but whole chunks, end to end."""


def cover_of(selection: Selection, sizes: Shape, strides: Shape, itemsize: int) -> Cover:
    """The blocks of a job mostly fall on the grid in the same few ways, so they share the work."""
    axes = [axis for axis in selection.axes if isinstance(axis, range)]
    if len(axes) < len(sizes) or selection.count_chunks(sizes) > _MOST_SHARED_CHUNKS:
        return Cover(selection, sizes, strides, itemsize)
    corner = [axis.start // size for axis, size in zip(axes, sizes, strict=True)]
    moved = (
        range(axis.start - number * size, axis.stop - number * size, axis.step)
        for axis, number, size in zip(axes, corner, sizes, strict=True)
    )
    cover = copy.copy(_from_first_chunk(tuple(moved), sizes, strides, itemsize))
    cover.chunks = cover.chunks + np.array(corner, np.int64)
    return cover


@functools.lru_cache(maxsize=32)
def _from_first_chunk(
    axes: tuple[range, ...], sizes: Shape, strides: Shape, itemsize: int
) -> Cover:
    cover = Cover(Selection(axes, tuple(map(len, axes))), sizes, strides, itemsize)
    for table in cover.axes, cover.spans, cover.boxes, cover.owners:
        table.flags.writeable = False
    return cover


class _Cuts(NamedTuple):
    """The boxes along one axis, with its shares of their offsets."""

    steps: tuple[int, int]
    # For each box:
    numbers: Integers
    sources: Integers
    places: Integers
    counts: Integers
    # For each chunk:
    chunks: Integers
    starts: Integers
    lasts: Integers


def _cut(axis: Axis, size: int, stride: int, output_stride: int) -> _Cuts:
    """`done` is how many of the axis's positions come before each box."""
    if isinstance(axis, range) and axis.step < size:
        step, lead = axis.step, axis.start % size
        edges = np.arange(axis[-1] // size - axis.start // size + 1) * size
        done = np.maximum(-((lead - edges) // step), 0)
        positions = axis.start + done * step
    else:
        step = 1
        every = (
            np.array(axis) if isinstance(axis, list) else np.arange(len(axis)) * axis.step + axis[0]
        )
        begins = (np.diff(every, prepend=-2) != 1) | (every % size == 0)
        positions = every[done := np.flatnonzero(begins)]
    numbers, firsts = np.divmod(positions, size)
    counts = np.append(done[1:], len(axis)) - done
    sources, lasts = firsts * stride, (firsts + (counts - 1) * step) * stride
    differs = numbers[1:] != numbers[:-1]
    is_first, is_last = np.append(True, differs), np.append(differs, True)
    boxes = numbers, sources, done * output_stride, counts
    chunks = numbers[is_first], sources[is_first], lasts[is_last]
    return _Cuts((stride * step, output_stride), *boxes, *chunks)


def _sums(shares: Sequence[Integers]) -> Integers:
    """Of every choice of one from each, in C order."""
    return functools.reduce(np.add.outer, shares, np.zeros(1, np.int64)).ravel()


def _product(columns: Sequence[Integers]) -> Integers:
    """A row for every choice of one from each, in C order."""
    lengths = [len(column) for column in columns]
    table = np.empty((math.prod(lengths), len(columns)), np.int64)
    for axis, column in enumerate(columns):
        before = math.prod(lengths[:axis])
        table.reshape(before, len(column), -1, len(columns))[..., axis] = column[:, None]
    return table

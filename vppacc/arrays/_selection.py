"""Which items an index selects.

Files are read from front to back, so a selection lists each axis in ascending order and without
repeats. What the index asks for beyond that is done on the device, by `Selection.arrange`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
Axis: TypeAlias = range | list[int]
"""Positions along one axis, in ascending order."""


@dataclass(frozen=True)
class Selection:
    axes: tuple[Axis, ...]
    """One for each axis of the array. Only the first can be a list."""
    shape: Shape
    """What NumPy's indexing would give."""
    reversed_axes: tuple[int, ...] = ()
    row_order: NDArray[np.intp] | None = None
    """For a list of rows that is out of order or has repeats: where each is in `axes[0]`."""
    origins: tuple[int | None, ...] = ()
    """For each axis of `shape`, the array's, or `None` for a new one. Tiles leave it empty."""

    @property
    def counts(self) -> Shape:
        """The shape of what is read."""
        return tuple(map(len, self.axes))

    def count_chunks(self, sizes: Shape) -> int:
        """How many chunks of this shape it touches. It is not empty."""
        return math.prod(
            min(len(axis), axis[-1] // size - axis[0] // size + 1)
            for axis, size in zip(self.axes, sizes, strict=False)
        )

    def chunks_touched(self, sizes: Shape) -> Iterator[Shape]:
        """The coordinates of those chunks, in C order."""
        numbers = (
            range(axis[0] // size, axis[-1] // size + 1)
            if isinstance(axis, range) and axis.step <= size
            else dict.fromkeys(position // size for position in axis)
            for axis, size in zip(self.axes, sizes, strict=False)
        )
        return itertools.product(*numbers)

    def count_copies(self, is_transposed: bool) -> int:
        """How many `arrange` holds at once. Rows that are picked keep the order of their axes."""
        if self.row_order is not None:
            return 1 + is_transposed
        return int(is_transposed or bool(self.reversed_axes))

    def arrange(self, xp: ModuleType, data: Any, itemsize: int, is_transposed: bool) -> Any:
        """From the bytes that were read, make those of the C-contiguous result.

        CuPy cannot move every dtype, so each item is moved as a few unsigned words.
        """
        if not self.count_copies(is_transposed):
            return data
        rank, words = len(self.axes), data.view(f"u{math.gcd(itemsize, 8)}")
        if is_transposed:
            items = words.reshape(*self.counts[::-1], -1).transpose(*reversed(range(rank)), rank)
        else:
            items = words.reshape(*self.counts, -1)
        steps = (-1 if axis in self.reversed_axes else 1 for axis in range(rank))
        items = items[tuple(slice(None, None, step) for step in steps)]
        if self.row_order is not None:
            items = items[xp.asarray(self.row_order)]
        return xp.ascontiguousarray(items).reshape(-1).view(np.uint8)


def select(shape: Shape, index: Any) -> Selection:
    """Interpret `index` as NumPy would, for an array of this shape."""
    keys = _without_ellipsis(index if isinstance(index, tuple) else (index,), len(shape))
    axes: list[Axis] = []
    origins: list[int | None] = []
    result, reversed_axes, row_order = [], [], None
    for position, key in enumerate(keys):
        if key is None:
            result.append(1)
            origins.append(None)
            continue
        length = shape[len(axes)]
        if isinstance(key, slice):
            axis = range(length)[key]
            if axis.step < 0:
                reversed_axes.append(len(axes))
                axis = axis[::-1]
            axes.append(axis if len(axis) > 1 else range(axis.start, axis.start + len(axis)))
            result.append(len(axis))
            origins.append(len(axes) - 1)
        elif np.ndim(key) == 0:
            item = _position(key, length, len(axes))
            axes.append(range(item, item + 1))
        elif position == 0:
            rows = _rows(key, length)
            ascending, places = np.unique(rows, return_inverse=True)
            row_order = None if np.array_equal(rows, ascending) else places
            axes.append(ascending.tolist())
            result.append(len(rows))
            origins.append(0)
        else:
            raise IndexError("A list can only choose rows. Put it first, and slice the other axes.")
    return Selection(tuple(axes), tuple(result), tuple(reversed_axes), row_order, tuple(origins))


def _without_ellipsis(keys: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """The same index with a key for every axis."""
    ellipses = [position for position, key in enumerate(keys) if key is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("An index can have only one ellipsis.")
    given = sum(key is not None and key is not Ellipsis for key in keys)
    if given > rank:
        raise IndexError(f"The index has {given} parts, and the array only {rank} axes.")
    at = ellipses[0] if ellipses else len(keys)
    return (*keys[:at], *[slice(None)] * (rank - given), *keys[at + 1 :])


def _position(key: Any, length: int, axis: int) -> int:
    if np.asarray(key).dtype.kind not in "iu" and type(key) is not int:
        raise IndexError(f"{key!r} is no index. Use an integer, a slice, or a list of rows.")
    if not -length <= key < length:
        raise IndexError(f"Index {key} is outside axis {axis}, whose length is {length:,}.")
    return operator.index(key) % length


def _rows(key: Any, length: int) -> NDArray[np.int64]:
    rows = np.asarray(key)
    if rows.dtype == bool and rows.shape == (length,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise IndexError("A list of rows must be flat, and hold integers or a bool for each row.")
    for extreme in (rows.min(), rows.max()) if rows.size else ():
        _position(int(extreme), length, 0)
    return rows.astype(np.int64) % max(length, 1)


def runs_of(axis: Axis) -> Iterator[range]:
    """The axis as evenly spaced parts: a list is cut wherever it skips a row."""
    if isinstance(axis, range):
        yield axis
        return
    for _, pairs in itertools.groupby(enumerate(axis), lambda pair: pair[1] - pair[0]):
        rows = [row for _, row in pairs]
        yield range(rows[0], rows[-1] + 1)


def key_for(axis: Axis, origin: int = 0) -> slice | list[int]:
    """What indexes these positions, in an array that starts at position `origin`."""
    if isinstance(axis, list):
        return [position - origin for position in axis]
    stop = axis[-1] + 1 if axis else axis.start
    return slice(axis.start - origin, stop - origin, axis.step if axis.step > 1 else None)


def strides_of(shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """In bytes, of a contiguous array whose axes lie in `order`, the slowest first."""
    strides, stride = [0] * len(shape), itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def coordinates_in(grid: Shape, number: int) -> Shape:
    """Those of a cell, given its number in C order. NumPy's way takes no grid past 64 bits."""
    coordinates = []
    for length in reversed(grid):
        number, position = divmod(number, length)
        coordinates.append(position)
    return tuple(reversed(coordinates))

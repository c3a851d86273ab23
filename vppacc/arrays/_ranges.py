"""Reading a selection from an array that lies in a file as it would in memory."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc._files.versions import KnownFile, OpenFile, stale
from vppacc.arrays._selection import Axis, Selection, Shape, key_for, strides_of
from vppacc.arrays._source import Reading

_WORTH_SKIPPING = 16 << 10  # reading this many unwanted bytes takes as long as one more call
_LARGEST_SLAB = 1 << 20  # so that one is still in the cache when its items are picked out


class Extent(NamedTuple):
    """Where an array lies, and how."""

    file: KnownFile
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    is_transposed: bool = False
    header: bytes = b""
    """What the file starts with. It changes if another array is saved over this one."""


class RangeReading(Reading):
    def __init__(self, extent: Extent, selection: Selection) -> None:
        self._extent = extent
        self._axes = selection.axes
        self.is_transposed = extent.is_transposed
        self.nbytes = math.prod(selection.counts) * extent.dtype.itemsize

    def load(self, memory: NDArray[np.uint8]) -> None:
        file, offset, shape, stored, is_transposed, header = self._extent
        step = -1 if is_transposed else 1
        strides = strides_of(shape[::step], stored.itemsize)
        with file.opened() as opened:
            opened.read(found := memoryview(bytearray(len(header))), 0)
            if found != header:
                raise stale()
            # An axis of one position in front gives even a single item an axis to be read along.
            axes = range(1), *self._axes[::step]
            _gather(opened, offset, axes, (1, *strides), stored.itemsize, memory)
        if stored != (native := stored.newbyteorder("=")):
            memory.view(native)[...] = memory.view(stored).astype(native)


def _gather(
    file: OpenFile,
    offset: int,
    axes: Sequence[Axis],
    strides: Shape,
    itemsize: int,
    memory: NDArray[np.uint8],
) -> None:
    """Read slabs: stretches of the file whose wanted items are close together.

    A slab with no gaps goes straight to its place, and any other through a small buffer.
    """
    depth, parts = _slabs(axes, strides, itemsize)
    slabs = [_Slab((part, *axes[depth + 1 :]), strides[depth:], itemsize) for part in parts]
    spare = np.empty(max(slab.span * (slab.span > slab.nbytes) for slab in slabs), np.uint8)
    outer = (
        [i * stride for i in axis] for axis, stride in zip(axes[:depth], strides, strict=False)
    )
    target, done = memory.data, 0
    for base in map(sum, itertools.product([offset], *outer)):
        for slab in slabs:
            if slab.span == slab.nbytes:
                file.read(target[done : done + slab.nbytes], base + slab.start)
            else:
                file.read(spare.data[: slab.span], base + slab.start)
                slab.pick(spare, memory[done : done + slab.nbytes])
            done += slab.nbytes


def _slabs(axes: Sequence[Axis], strides: Shape, itemsize: int) -> tuple[int, Iterator[Axis]]:
    """The axis that is cut into slabs, and its parts. A slab has all of every later axis."""
    span = wanted = itemsize
    for depth in reversed(range(len(axes))):
        axis, stride = axes[depth], strides[depth]
        unwanted = (axis[-1] - axis[0]) * stride - (len(axis) - 1) * span
        if unwanted > (len(axis) - 1) * _WORTH_SKIPPING:
            return depth, _parts(axis, 1)
        span, wanted = len(axis) * span + unwanted, len(axis) * wanted
        if span > max(wanted, _LARGEST_SLAB):
            return depth, _parts(axis, max(1, _LARGEST_SLAB // stride))
    return 0, _parts(axes[0], 1)


def _parts(axis: Axis, reach: int) -> Iterator[Axis]:
    """Consecutive parts of the axis, each within `reach` positions."""
    start = 0
    while start < len(axis):
        stop = bisect.bisect_left(axis, axis[start] + reach, start)
        yield axis[start:stop]
        start = stop


class _Slab:
    def __init__(self, axes: Sequence[Axis], strides: Shape, itemsize: int) -> None:
        self._axes, self._strides, self._itemsize = axes, strides, itemsize
        self.start, self.span, self.nbytes = 0, itemsize, itemsize
        for axis, stride in zip(axes, strides, strict=True):
            self.start += axis[0] * stride
            self.span += (axis[-1] - axis[0]) * stride
            self.nbytes *= len(axis)

    def pick(self, slab: NDArray[np.uint8], target: NDArray[np.uint8]) -> None:
        shape, item = [axis[-1] - axis[0] + 1 for axis in self._axes], f"V{self._itemsize}"
        items: NDArray[Any] = np.ndarray(shape, item, slab, strides=self._strides)
        wanted = items[tuple(key_for(axis, origin=axis[0]) for axis in self._axes)]
        target.view(item).reshape(wanted.shape)[...] = wanted

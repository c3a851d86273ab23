"""An array that is longer than what is stored of it, as a netCDF variable may be."""

from __future__ import annotations

import bisect
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Selection, Shape
from vppacc.arrays._source import Reading, Source


class PaddedSource(Source):
    def __init__(self, stored: Source, shape: Shape, fill: Any) -> None:
        super().__init__(shape, stored.dtype, stored.chunks)
        self.stored, self._fill = stored, fill
        self.route, self.reason = stored.route, stored.reason
        self.whereabouts = stored.whereabouts

    def plan(self, selection: Selection, on_host: bool) -> Reading:
        ends = zip(selection.axes, self.stored.shape, strict=True)
        axes = tuple(axis[: bisect.bisect_left(axis, end)] for axis, end in ends)
        part = Selection(axes, tuple(map(len, axes)))
        if part.counts == selection.counts:
            return self.stored.plan(selection, on_host)
        reading = self.stored.plan(part, on_host=True) if all(axes) else None
        return _PaddedReading(selection.counts, self.dtype, self._fill, reading, part.counts)


class _PaddedReading(Reading):
    """Only the blocks at the end take this way, so it makes do with the host."""

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], fill: Any, part: Reading | None, part_shape: Shape
    ) -> None:
        self._shape, self._dtype, self._fill = shape, dtype, fill
        self._part, self._part_shape = part, part_shape
        self.nbytes = math.prod(shape) * dtype.itemsize

    def needs_this_thread(self, is_whole_job: bool) -> bool:
        return self._part is not None and self._part.needs_this_thread(is_whole_job)

    def load(self, memory: NDArray[np.uint8]) -> None:
        items = memory.view(self._dtype).reshape(self._shape)
        items[...] = self._fill
        if self._part:
            self._part.load(stored := np.empty(self._part.nbytes, np.uint8))
            corner = tuple(map(slice, self._part_shape))
            items[corner] = stored.view(self._dtype).reshape(self._part_shape)

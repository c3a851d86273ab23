"""A selection of an array, as an array of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vppacc.arrays._composed.pieces import Piece, plan_pieces
from vppacc.arrays._places import whereabouts_of_parts
from vppacc.arrays._selection import Axis, Selection, key_for, runs_of, select
from vppacc.arrays._source import Reading, Source, Unpacker


class ViewSource(Source):
    def __init__(self, source: Source, selection: Selection) -> None:
        self._source = source
        self._origins = selection.origins or tuple(range(len(selection.shape)))
        self._positions: list[Any] = list(selection.axes)
        """For each axis of the source, in the view's order: a range or an array."""
        for axis in selection.reversed_axes:
            self._positions[axis] = self._positions[axis][::-1]
        if selection.axes and isinstance(rows := selection.axes[0], list):
            order = slice(None) if selection.row_order is None else selection.row_order
            self._positions[0] = np.array(rows, np.int64)[order]

        grid = [self._grid_along(origin) for origin in self._origins if source.chunks]
        super().__init__(selection.shape, source.dtype, tuple(size for size, _ in grid) or None)
        self.leads = tuple(lead for _, lead in grid)
        self.route, self.reason, self.attrs = source.route, source.reason, source.attrs
        self.appetite = source.appetite
        self.whereabouts = whereabouts_of_parts([source.whereabouts])
        self.is_rescaled = source.is_rescaled
        if (names := source.dims) is not None:
            dims = tuple(None if axis is None else names[axis] for axis in self._origins)
            self.dims = dims if any(dims) else None

    def _grid_along(self, origin: int | None) -> tuple[int, int]:
        """The most items that one chunk gives, and the lead."""
        if origin is None or not self._source.chunks:
            return 1, 0
        size, positions = self._source.chunks[origin], self._positions[origin]
        if not isinstance(positions, range):
            return size, 0
        first = (positions.start + (self._source.leads[origin] if self._source.leads else 0)) % size
        before, step = first if positions.step > 0 else size - 1 - first, abs(positions.step)
        return -(-size // step), before // step

    def made_of(self) -> tuple[object, Sequence[Source]]:
        return (self._origins, self._positions), [self._source]

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        pieces = list(self._pieces_of(selection))
        return plan_pieces(pieces, selection.counts, self.dtype, None, unpacker)

    def _pieces_of(self, selection: Selection) -> Iterator[Piece]:
        axes, place = selection.axes, tuple(map(range, selection.counts))
        if not axes or not self._origins[0]:
            yield Piece(self._source, self._in_source(axes), place)
            return
        # The view's rows lie along a later axis of the source, which takes no list.
        done = 0
        for run in runs_of(axes[0]):
            rows = range(done, done := done + len(run))
            yield Piece(self._source, self._in_source((run, *axes[1:])), (rows, *place[1:]))

    def _in_source(self, axes: tuple[Axis, ...]) -> Selection:
        chosen = self._positions.copy()
        for origin, axis in zip(self._origins, axes, strict=True):
            if origin is not None:
                chosen[origin] = _taken(chosen[origin], axis)
        return select(self._source.shape, tuple(map(_index_for, chosen)))


def _taken(positions: Any, axis: Axis) -> Any:
    if isinstance(positions, range) and isinstance(axis, list):
        return [positions[number] for number in axis]
    return positions[key_for(axis)]


def _index_for(positions: Any) -> Any:
    if not isinstance(positions, range):
        return positions
    return slice(positions.start, None if positions.stop < 0 else positions.stop, positions.step)

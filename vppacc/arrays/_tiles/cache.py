"""One pass over a tiling that would read chunks again: its order, and what its blocks share."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from vppacc.arrays._boxes import Box
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.bands import LARGEST_BYTES, Cut, sweep_of, turn_of
from vppacc.arrays._tiles.cells import Cell, CellReading, Cells
from vppacc.arrays._tiles.tiling import Tiling


def best_order(tiling: Tiling, limit: int | None = None) -> Shape:
    """The band in which its tiles should come. Only a halo is a reason to leave C order."""
    bands = tiling.bands
    return bands.best(_room_under(limit)) if tiling.rereads and any(tiling.halo) else bands.whole


def _room_under(limit: int | None) -> int:
    return LARGEST_BYTES if limit is None else min(LARGEST_BYTES, limit // 2)


class TileCache:
    """It expects the blocks in bands of the shape `order`, and keeps what the later ones need.

    A block that comes out of turn is read by itself. The first block begins a new pass.

    Args:
        sharers: How many caches, with this one, must fit within the blocks' `memory_limit`.
    """

    def __init__(self, source: Source, tiling: Tiling, order: Shape, sharers: int = 1) -> None:
        self._source, self._cuts, self._bands = source, tiling.cuts, tiling.bands
        self._order, self._sharers = order, sharers
        self._band = self._bands.single
        """The tiles that share cells. Under a limit, that may be a part of the order's band."""
        self._cells: Cells | None = None
        self._latest: tuple[Shape, Shape] | None = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a block that is sent to another process is read by itself

    def drop(self) -> None:
        """The pass is left early. A block or a traceback that is kept must not keep the cells."""
        cells, self._cells = self._cells, None
        if cells:
            cells.clear()

    def plan(self, tile: Box, limit: int | None, is_whole_job: bool) -> CellReading | None:
        """On the thread that submits a block. It is `None` for one that is to be read by itself."""
        position = tuple(axis.start // cut.tile for axis, cut in zip(tile, self._cuts, strict=True))
        # Waiting for another thread could be for ever: it may wait for h5py's lock, which this one
        # holds, or it may have been left behind by a fork.
        if os.getpid() != self._process or not self._lock.acquire(blocking=False):
            return None
        try:
            cells = self._cells_for(position, limit)
            return self._reading(cells, position, is_whole_job) if cells else None
        except Exception:  # the block's own read will show whether the trouble concerns it
            return None
        finally:
            self._lock.release()

    def _cells_for(self, position: Shape, limit: int | None) -> Cells | None:
        bands, room = self._bands, _room_under(limit and limit // self._sharers)
        turn = turn_of(position, self._order)
        if self._latest is None or not any(position):
            self._band = bands.best_within(self._order, room)
            self._cells = None if self._band == bands.single else Cells(bands.nbytes(self._band))
        elif turn <= self._latest:
            return None
        self._latest, cells = turn, self._cells
        if all(n == count - 1 for n, count in zip(position, bands.whole, strict=True)):
            self._cells = None  # the calls that are under way keep it alive
        return cells if cells and 0 < cells.nbytes <= room else None

    def _reading(self, cells: Cells, position: Shape, is_whole_job: bool) -> CellReading | None:
        parts: list[tuple[Cell, Box]] = []
        needed: list[tuple[Any, Cell, tuple[_Span, ...]]] = []
        for spans in itertools.product(*map(_spans, self._cuts, self._band, position)):
            key, box, wanted, _ = zip(*spans, strict=True)
            if (cell := cells.get(key)) is None:
                cell = Cell.plan(self._source, box, is_whole_job)
                parts.insert(0, (cell, wanted))  # while it is read, the others become ready
            elif cell.has_failed:
                return None
            else:
                parts.append((cell, wanted))
            needed.append((key, cell, spans))

        trimmed = []
        for key, cell, spans in needed:
            if all(span.is_last for span in spans):
                cells.put(key, None)
            elif (rest := self._rest_of(cell.box, position, spans)) != cell.box:
                trimmed.append(cell.trimmed(rest))
                cells.put(key, trimmed[-1])
            elif cells.get(key) is None:
                cells.put(key, cell)
        box = tuple(map(Cut.widened, self._cuts, position))
        return CellReading(self._source, box, cells, parts, trimmed)

    def _rest_of(self, box: Box, position: Shape, spans: tuple[_Span, ...]) -> Box:
        """Of a cell that a layer has done with, keep the margin that the next layer needs."""
        axis = sweep_of(self._band)
        cut, layer = self._cuts[axis], position[axis]
        adds_cells = cut.reach(layer + 1) > cut.reach(layer)
        if not (adds_cells and all(span.is_last for span in spans[axis + 1 :])):
            return box
        rest = range(max(box[axis].start, cut.widened(layer + 1).start), box[axis].stop)
        return *box[:axis], rest, *box[axis + 1 :]


class _Span(NamedTuple):
    """Along one axis, a cell that a tile needs."""

    key: tuple[int, int]
    cell: range
    wanted: range
    is_last: bool
    """Whether no further tile of the band needs it."""


def _spans(cut: Cut, band: int, position: int) -> Iterator[_Span]:
    first = position - position % band
    tile, extent = cut.widened(position), cut.widened(first, band)
    ends_band = position + 1 == min(first + band, cut.tile_count)
    start = tile.start
    while start < tile.stop:
        cell = cut.cell_at(start) if band > 1 else extent
        cell = range(max(cell.start, extent.start), min(cell.stop, extent.stop))
        is_last = ends_band or cell.stop <= cut.widened(position + 1).start
        yield _Span((first, cell.start), cell, range(start, min(cell.stop, tile.stop)), is_last)
        start = cell.stop

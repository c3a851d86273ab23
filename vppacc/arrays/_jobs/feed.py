"""Giving the kernel one block of each source, tile after tile."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._block import blocks_at
from vppacc.arrays._boxes import slices_of, whole_box
from vppacc.arrays._changes import Watch
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.cache import TileCache
from vppacc.arrays._tiles.layout import layout_of
from vppacc.arrays._tiles.tiling import Tiling

_HELD_PER_BYTE = 6  # compressed, decoded, unshuffled, placed and unpacked, and the tables for that


class Feed:
    """All that a job's kernel gets. It can be sent to a worker.

    Args:
        order: The shape of the bands in which the tiles come.
    """

    def __init__(
        self,
        inputs: Inputs,
        tiling: Tiling,
        order: Shape,
        keywords: dict[str, Any],
        with_position: bool = False,
    ) -> None:
        self.inputs, self.tiling, self.order = inputs, tiling, order
        self._keywords, self._with_position = keywords, with_position
        self._views = [_View(source, tiling) for source in inputs.sources]

    def positions(self) -> Iterator[Shape]:
        """An empty array has no tiles, but the kernel must still show what it gives."""
        shape = self.inputs.shape
        return iter([(0,) * len(shape)]) if 0 in shape else self.tiling.positions(self.order)

    def nbytes_at(self, position: Shape) -> int:
        """Those of the sources that count as done with this tile."""
        return self.inputs.nbytes_in(self.tiling.covered(position))

    def most_held_at(self, position: Shape) -> int:
        """About the most that a device needs for the tile's blocks, while it decodes them."""
        return _HELD_PER_BYTE * sum(view.nbytes_at(position) for view in self._views)

    def results(
        self,
        acc: vpp.VPP_ACC,
        watches: Sequence[Watch],
        positions: Iterable[Shape],
        part_for: Callable[[Shape], vpp.Storable],
    ) -> contextlib.closing[Generator[Any, None, None]]:
        """What each tile's part stores. The positions come in `order`, and may leave some out."""
        return contextlib.closing(self._results(acc, watches, positions, part_for))

    def _results(
        self,
        acc: vpp.VPP_ACC,
        watches: Sequence[Watch],
        positions: Iterable[Shape],
        part_for: Callable[[Shape], vpp.Storable],
    ) -> Generator[Any, None, None]:
        keywords, slices = self._keywords, _Slices()
        if self._with_position:
            keywords = {**keywords, "position": slices}

        def next_part(position: Shape) -> vpp.Storable:
            if self._with_position:
                slices.latest = slices_of(self.tiling.widened(position))
            return part_for(position)

        sharers = sum(view.tiling.rereads for view in self._views)
        turns = iter(itertools.tee(positions, 1 + sum(not v.is_constant for v in self._views)))
        with contextlib.ExitStack() as stack:
            columns: list[Iterable[Any]] = []
            for view, watch in zip(self._views, watches, strict=True):
                if view.is_constant:
                    columns.append(vpp.repeat(_read_whole(view.source, watch)))
                    continue
                blocks = view.blocks(next(turns), watch, self.order, sharers)
                columns.append(stack.enter_context(contextlib.closing(blocks)))
            # Closing this cancels the calls that have not begun.
            yield from acc.map(*columns, map(next_part, next(turns)), **keywords)


class _View:
    """One source's share of the tiles. Along an axis that it lacks, every tile has the same."""

    def __init__(self, source: Source, whole: Tiling) -> None:
        self.source = source
        self._axes = slice(len(whole.shape) - len(source.shape), None)
        self.tiling = Tiling(layout_of(source), whole.tile[self._axes], whole.halo[self._axes])
        self._counts = self.tiling.bands.whole
        self.is_constant = math.prod(self._counts) == 1 and math.prod(whole.bands.whole) > 1

    def _own(self, position: Shape) -> Shape:
        axes = zip(position[self._axes], self._counts, strict=True)
        return tuple(number if count > 1 else 0 for number, count in axes)

    def nbytes_at(self, position: Shape) -> int:
        widened = self.tiling.widened(self._own(position))
        return math.prod(map(len, widened)) * self.source.dtype.itemsize

    def blocks(
        self, positions: Iterator[Shape], watch: Watch, order: Shape, sharers: int
    ) -> Generator[vpp.Loadable, None, None]:
        source, tiling, counts = self.source, self.tiling, self._counts
        order = tuple(map(min, order[self._axes], counts))
        cache = TileCache(source, tiling, order, sharers) if tiling.rereads else None
        return blocks_at(source, tiling, map(self._own, positions), watch, cache)


class _Slices(vpp.Loadable):
    """A keyword of `map` that differs from call to call. It is taken just after the items."""

    nbytes = 0

    def __init__(self, latest: tuple[slice, ...] = ()) -> None:
        self.latest = latest

    def for_one_call(self) -> _Slices:
        return _Slices(self.latest)

    def load(self, memory: NDArray[np.uint8]) -> None:
        """It has no bytes."""

    def unpack(self, data: Any, acc: Any) -> tuple[slice, ...]:
        return self.latest


def _read_whole(source: Source, watch: Watch) -> NDArray[Any]:
    with keeping_interrupts(), watch.reading(None):
        return np.ndarray(source.shape, source.dtype, source.bytes_in(whole_box(source.shape)))

"""Cutting an array into tiles, each with its halo."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.bands import Bands, Cut, positions_in
from vppacc.arrays._tiles.defaults import Wishes, default_tile
from vppacc.arrays._tiles.layout import Layout

TileShape: TypeAlias = SupportsIndex | Sequence[SupportsIndex | None] | None
Halo: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_NO_WISHES = Wishes()


class Tiling:
    def __init__(self, layout: Layout, tile: Any, halo: Halo, wishes: Wishes = _NO_WISHES) -> None:
        shape = self.shape = layout.shape
        steps = wishes.steps or (1,) * len(shape)
        widths = _checked_halo(len(shape), halo)
        self.halo = tuple(width + -width % step for width, step in zip(widths, steps, strict=True))
        if tile is None:
            lengths = default_tile(layout, self.halo, wishes)
            axes = zip(lengths, steps, shape, strict=True)
            lengths = tuple(max(step, n - n % step) if n < end else n for n, step, end in axes)
        else:
            lengths = _checked_tile(shape, tile)
        self.tile = tuple(
            max(1, length if axis in wishes.whole_axes or 0 in shape else lengths[axis])
            for axis, length in enumerate(shape)
        )
        # Rows count as cut even if one block has them all, so that a kernel which passes on a small
        # array does not fail on a large one.
        rows = [0] if np.ndim(tile) == 0 and 0 not in wishes.whole_axes else []
        self.cut_axes = [n for n, length in enumerate(shape) if self.tile[n] < length or n in rows]
        grid = layout.chunks or (1,) * len(shape), layout.leads or (0,) * len(shape)
        self.cuts = [*map(Cut, shape, self.tile, self.halo, *grid)]
        self.bands = Bands(self.cuts, layout.itemsize)
        self.rereads = bool(layout.chunks and 0 not in shape and self.bands.are_needed)
        """Whether its tiles, each by itself, would read a chunk notably more than once."""

    def covered(self, position: Shape) -> tuple[range, ...]:
        return tuple(map(Cut.covered, self.cuts, position))

    def widened(self, position: Shape) -> tuple[range, ...]:
        return tuple(map(Cut.widened, self.cuts, position))

    def positions(self, order: Shape | None = None) -> Iterator[Shape]:
        """Those of its tiles: in bands of this shape, or else in C order."""
        grid = self.bands.whole
        return positions_in(grid, order or tuple(max(1, count) for count in grid))


def _checked_tile(shape: Shape, tile: Any) -> Shape:
    sizes = list(tile) if np.ndim(tile) else [tile]
    if len(sizes) > len(shape):
        raise ValueError(
            f"shape is {tile!r}, but the array has {len(shape)} axes. Pass fewer sizes."
        )
    sizes += [None] * (len(shape) - len(sizes))
    return tuple(
        max(1, length) if size is None else _whole_number(size, "shape", least=1)
        for size, length in zip(sizes, shape, strict=True)
    )


def _checked_halo(rank: int, halo: Any) -> Shape:
    if not np.ndim(halo):
        return (_whole_number(halo, "halo", least=0),) * rank
    if len(halo) != rank:
        raise ValueError(f"halo is {halo!r}. Pass one number, or one for each of the {rank} axes.")
    return tuple(_whole_number(width, "halo", least=0) for width in halo)


def _whole_number(value: Any, name: str, least: int) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} has {value!r}. Pass whole numbers.")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} has {number}. Pass numbers of {least} or more.")
    return number

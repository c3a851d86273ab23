"""Cutting an array into tiles, each with its halo."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vppacc.arrays._folders import file_shape
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.bands import Bands, Cut, positions_in
from vppacc.arrays._tiles.defaults import default_tile

TileShape: TypeAlias = SupportsIndex | Sequence[SupportsIndex | None] | None
Halo: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Tiling:
    def __init__(self, source: Source, tile: Any, halo: Halo) -> None:
        shape, itemsize = source.shape, source.dtype.itemsize
        chunks = source.chunks if len(source.chunks or ()) == len(shape) else None
        self.halo = _checked_halo(len(shape), halo)
        in_rows = bool(shape) and np.ndim(tile) == 0
        if tile is None:
            tile = shape and default_tile(shape, itemsize, chunks, _shards_of(source), self.halo)
        self.tile = _checked_tile(shape, tile)
        # Rows count as cut even if one block has them all, so that a kernel which passes on a small
        # array does not fail on a large one.
        self.cut_axes = [
            axis
            for axis, length in enumerate(shape)
            if self.tile[axis] < length or (in_rows and axis == 0)
        ]
        grid = chunks or (1,) * len(shape), source.leads or (0,) * len(shape)
        self.cuts = [*map(Cut, shape, self.tile, self.halo, *grid)]
        self.rereads = bool(chunks and 0 not in shape and Bands(self.cuts, itemsize).are_needed)
        """Whether its tiles, each by itself, would read a chunk notably more than once."""

    def positions(self) -> Iterator[Shape]:
        """Those of its tiles, in C order."""
        grid = tuple(cut.tile_count for cut in self.cuts)
        return positions_in(grid, tuple(max(1, count) for count in grid))


def _shards_of(source: Source) -> Shape | None:
    array = source.whereabouts.zarr_arrays.get(source.whereabouts.own)
    return file_shape(array) if array is not None and array.shape == source.shape else None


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

"""The geometry of `reduce`: which blocks make up which tile of the answer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vppacc.arrays._boxes import Box, slices_of
from vppacc.arrays._jobs.combining import Combiner, Node, like, listed
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._selection import Shape, coordinates_in, strides_of
from vppacc.arrays._tiles.tiling import Tiling


class Reduction:
    """The blocks of one tile follow each other, so that few results wait at once.

    Args:
        axes: Those that are reduced. With `None` they all are, and a result may have any shape.
    """

    def __init__(
        self,
        inputs: Inputs,
        tiling: Tiling,
        axes: frozenset[int] | None,
        combiner: Combiner,
        keywords: dict[str, Any],
    ) -> None:
        self.combiner, self.has_axes = combiner, axes is not None
        counts = tuple(max(1, count) for count in tiling.bands.whole)
        self.kept = [n for n in range(len(counts)) if axes is not None and n not in axes]
        self._band = tuple(1 if n in self.kept else count for n, count in enumerate(counts))
        self._tiles = tuple(count if n in self.kept else 1 for n, count in enumerate(counts))
        self._strides = strides_of(self._band, 1)
        self.count = math.prod(self._band)
        """Of the blocks for one tile."""
        self.tile_count = math.prod(self._tiles)
        self.feed = Feed(inputs, tiling, self._band, keywords)

    def node_at(self, position: Shape) -> Node:
        tile = tuple(n * (count == 1) for n, count in zip(position, self._band, strict=True))
        steps = zip(position, tile, self._strides, strict=True)
        return Node(tile, 0, sum((n - first) * stride for n, first, stride in steps))

    def nodes_per_tile(self, level: int) -> int:
        return -(-self.count >> level)

    def nodes(self, level: int) -> Iterator[Node]:
        for tile in map(partial(coordinates_in, self._tiles), range(self.tile_count)):
            yield from (Node(tile, level, n) for n in range(self.nodes_per_tile(level)))

    def positions_in(self, node: Node) -> Iterator[Shape]:
        first = node.number << node.level
        for number in range(first, min(first + (1 << node.level), self.count)):
            yield tuple(map(int.__add__, node.tile, coordinates_in(self._band, number)))

    def place_of(self, position: Shape) -> Box:
        """In the answer."""
        covered = self.feed.tiling.covered(position)
        return tuple(covered[axis] for axis in self.kept)


class Answer:
    """It is put together on the host, from the value of each tile."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._shape = tuple(reduction.feed.inputs.shape[axis] for axis in reduction.kept)
        self.value: Any = None

    def add(self, tile: Shape, value: Any) -> None:
        arrays = [*map(np.asarray, listed(value))]
        if self._reduction.tile_count == 1:
            self.value = like(value, [array.copy()[()] for array in arrays])
            return
        if self.value is None:
            shape = self._shape
            wholes = [np.empty(shape + each.shape[len(shape) :], each.dtype) for each in arrays]
            self.value = like(value, wholes)
        for whole, array in zip(listed(self.value), arrays, strict=True):
            part = whole[slices_of(self._reduction.place_of(tile))]
            if array.dtype != part.dtype or array.shape not in ((), part.shape):
                raise ValueError(
                    f"A tile of the answer is {array.shape} of {array.dtype}, and must be "
                    f"{part.shape} of {part.dtype}. Have combine keep the kind of the results."
                )
            part[...] = array

"""Boxes of an array, and the cells of a regular grid over it, such as its chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Selection, Shape

Box: TypeAlias = tuple[range, ...]


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


def selection_of(box: Box) -> Selection:
    return Selection(box, shape_of(box))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def slices_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """What indexes the box, in the whole array or in one that holds only a larger box."""
    origins = [axis.start for axis in within] if within else [0] * len(box)
    return tuple(slice(n.start - at, n.stop - at) for n, at in zip(box, origins, strict=True))


def rounded_out(box: Box, cell: Shape, shape: Shape) -> Box:
    """The whole cells that it touches, as far as they lie in the array."""
    return tuple(
        range(axis.start - axis.start % size, min(axis.stop + -axis.stop % size, length))
        for axis, size, length in zip(box, cell, shape, strict=True)
    )


def cells_in(box: Box, cell: Shape) -> NDArray[np.int64]:
    """A row of coordinates for each cell that it touches, in C order."""
    firsts = [axis.start // size for axis, size in zip(box, cell, strict=True)]
    counts = [-(-axis.stop // size) - n for axis, size, n in zip(box, cell, firsts, strict=True)]
    rows: NDArray[np.int64] = np.indices(counts).reshape(len(box), math.prod(counts)).T + firsts
    return rows


def shares_of(box: Box, cell: Shape, count: int) -> Iterator[Box]:
    """A box of whole cells as smaller ones, of about `count` items. Their cells keep C order."""
    steps, room = list(cell), count // math.prod(cell)
    for axis in reversed(range(len(box))):
        cells = -(-len(box[axis]) // cell[axis])
        steps[axis] *= max(1, min(cells, room))
        room //= cells
    return itertools.product(*map(_in_steps, box, steps))


def _in_steps(axis: range, step: int) -> list[range]:
    return [range(start, min(start + step, axis.stop)) for start in axis[::step]]

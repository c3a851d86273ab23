"""The order of the tiles of `map_blocks`, which should finish each file of `out` soon.

Whatever is unfinished takes room, and is lost if the job is killed.
"""

from __future__ import annotations

import math

from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.bands import FEW_READS
from vppacc.arrays._tiles.cache import best_order
from vppacc.arrays._tiles.tiling import Tiling

_MOST_FILES = 4  # along one axis of a group, unless tiles are larger than files


def group_for(tiling: Tiling, file: Shape) -> Shape:
    """How many tiles along each axis make up whole files, or else several with a rest.

    Args:
        file: The smallest block that makes up whole files. It is empty if there are none.
    """
    if not file or 0 in tiling.shape:
        return tiling.bands.single
    return tuple(
        min(math.lcm(tile, size) // tile, _MOST_FILES * -(-size // tile), count)
        for tile, size, count in zip(tiling.tile, file, tiling.bands.whole, strict=True)
    )


def order_for(tiling: Tiling, group: Shape, memory_limit: int | None) -> Shape:
    """Bands that are groups, or several if the tiles of one would share too few chunks."""
    bands, best = tiling.bands, best_order(tiling, memory_limit)
    if group == bands.single:
        return best
    if not tiling.rereads or bands.reads(group) <= max(FEW_READS, bands.reads(best)):
        return group
    axes = zip(best, group, bands.whole, strict=True)
    return tuple(min(width + -width % size, count) for width, size, count in axes)

"""Which tiles share their decoded chunks, so that few are read again and few are held at once.

A band is a box of tiles, given by their number along each axis. Bands follow each other in C order,
and so do the tiles in each. A band reads each of its chunks once, in cells: a cell is all that one
tile is the first to need. About one layer of the band's cells is held at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vppacc.arrays._selection import Shape, coordinates_in

USUAL_BYTES = 256 << 20
LARGEST_BYTES = 1 << 30
"""The cache grows past its usual size only as far as it must, to read a chunk seldom enough."""

FEW_READS = 1.5
_SAMPLED_EDGES = 64


class Cut(NamedTuple):
    """How one axis is cut. All are lengths."""

    length: int
    tile: int
    halo: int
    chunk: int
    lead: int = 0
    """How much of the first chunk lies before the axis begins, as in a view."""

    @property
    def tile_count(self) -> int:
        return -(-self.length // self.tile)

    def covered(self, position: int) -> range:
        return range(position * self.tile, min((position + 1) * self.tile, self.length))

    def widened(self, position: int, count: int = 1) -> range:
        """What `count` tiles from this one on cover, with their halo."""
        start, stop = position * self.tile - self.halo, (position + count) * self.tile + self.halo
        return range(max(0, start), min(stop, self.length))

    def reach(self, position: int) -> int:
        """The end of the chunks that the tiles up to this one need, if the axis had no ends."""
        return self._in_chunks((position + 1) * self.tile + self.halo + self.lead) - self.lead

    def cell_at(self, item: int) -> range:
        first_to_need = (item - (item + self.lead) % self.chunk - self.halo) // self.tile
        return range(self.reach(first_to_need - 1), self.reach(first_to_need))

    def reads(self, band: int) -> float:
        """How often a chunk is read on average, as far as this axis goes."""
        edges = range(band, self.tile_count, band)
        shared = [
            self._in_chunks(self.widened(edge - 1).stop + self.lead) // self.chunk
            - (self.widened(edge).start + self.lead) // self.chunk
            for edge in edges[:_SAMPLED_EDGES]
        ]
        chunks = self._in_chunks(self.length + self.lead) // self.chunk
        return 1 + sum(shared) / max(1, len(shared)) * len(edges) / chunks

    def held(self, is_trimmed: bool) -> tuple[int, int]:
        """The most length that the cells have between two tiles, and during one.

        Args:
            is_trimmed: Whether they are cut down to what is still needed, before one is added.
        """
        step, cell = math.gcd(self.tile, self.chunk), self._in_chunks(self.tile)
        overlap = 2 * self.halo + -(self.halo + self.lead) % step - step
        if is_trimmed:
            rest = overlap + min(self.tile, self.chunk)
            return rest + (cell if self.tile < self.chunk else 0), rest + cell
        tiles = -(-(overlap + self.chunk) // self.tile)
        return self._in_chunks(tiles * self.tile), self._in_chunks((tiles + 1) * self.tile)

    def _in_chunks(self, length: int) -> int:
        return length + -length % self.chunk


class Bands:
    """Chooses among the bands of one tiling."""

    def __init__(self, cuts: Sequence[Cut], itemsize: int) -> None:
        self._cuts, self._itemsize = cuts, itemsize
        self.whole = tuple(cut.tile_count for cut in cuts)
        self.single = (1,) * len(cuts)

    @property
    def are_needed(self) -> bool:
        return self.reads(self.single) > FEW_READS

    def reads(self, band: Shape) -> float:
        return math.prod(map(Cut.reads, self._cuts, band))

    def nbytes(self, band: Shape) -> int:
        """The most that its cells have at once."""
        peak = section = 1
        for axis, (cut, count) in reversed([*enumerate(zip(self._cuts, band, strict=True))]):
            extent = min(cut.length, count * cut.tile + 2 * cut.halo)
            between, during = cut.held(axis == sweep_of(band)) if count > 1 else (0, extent)
            peak = min(between, extent) * (section - peak) + min(during, extent) * peak
            section *= extent
        return peak * self._itemsize

    def best(self, room: int) -> Shape:
        """Of all bands."""
        grown = (band for axis in range(len(self.whole)) for band in self._grown(axis, room))
        return self._best_of([*_parts_of(self.whole), *grown], room)

    def best_within(self, band: Shape, room: int) -> Shape:
        """Of those whose tiles come in the same order as this band's."""
        return self._best_of([*_parts_of(band)], room)

    def _best_of(self, bands: list[Shape], room: int) -> Shape:
        def cost(band: Shape) -> tuple[float, ...]:
            reads, nbytes = self.reads(band), self.nbytes(band)
            is_reordered = band not in _parts_of(self.whole)
            return max(reads, FEW_READS), max(nbytes, USUAL_BYTES), is_reordered, reads, nbytes

        fitting = (band for band in bands if self.nbytes(band) <= room)
        best = min(fitting, key=cost, default=self.single)
        return best if self.reads(best) < self.reads(self.single) else self.single

    def _grown(self, sweep: int, room: int) -> Iterator[Shape]:
        """Ever wider bands along one axis. It tries each side, and goes on with the worst one."""
        band = replaced(self.single, sweep, self.whole[sweep])
        yield band
        while self.nbytes(band) <= room:
            reads = {n: self._cuts[n].reads(band[n]) for n in range(sweep + 1, len(band))}
            if not (wider := {n: self._widened(band, n) for n in reads if reads[n] > 1}):
                return
            yield from wider.values()
            band = wider[max(wider, key=reads.__getitem__)]

    def _widened(self, band: Shape, axis: int) -> Shape:
        """Fewer bands along the axis, of about equal widths."""
        fewer = -(-self.whole[axis] // (band[axis] + band[axis] // 16)) - 1
        return replaced(band, axis, -(-self.whole[axis] // max(1, fewer)))


def replaced(lengths: Shape, axis: int, length: int) -> Shape:
    return *lengths[:axis], length, *lengths[axis + 1 :]


def _parts_of(band: Shape) -> Iterator[Shape]:
    """Itself, one of its layers, one row of that, and so on."""
    return ((1,) * axis + band[axis:] for axis in range(len(band)))


def sweep_of(band: Shape) -> int:
    """The axis along which its layers follow each other."""
    return next((axis for axis, count in enumerate(band) if count > 1), 0)


def positions_in(grid: Shape, band: Shape) -> Iterator[Shape]:
    """Those of all tiles, band by band."""
    for corner in _in_c_order([range(0, n, step) for n, step in zip(grid, band, strict=True)]):
        ends = zip(corner, band, grid, strict=True)
        yield from _in_c_order([range(start, min(start + step, n)) for start, step, n in ends])


def turn_of(position: Shape, band: Shape) -> tuple[Shape, Shape]:
    """What sorts positions as `positions_in` gives them."""
    return tuple(n // count for n, count in zip(position, band, strict=True)), position


def _in_c_order(axes: Sequence[range]) -> Iterator[Shape]:
    """`itertools.product` would first list every position along each axis."""
    counts = tuple(map(len, axes))
    for number in range(math.prod(counts)):
        yield tuple(map(range.__getitem__, axes, coordinates_in(counts, number)))

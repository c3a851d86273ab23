"""The shape of the blocks, where the caller gives none."""

from __future__ import annotations

import math
from typing import NamedTuple

from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.bands import replaced
from vppacc.arrays._tiles.layout import Layout

# From 32 MiB on, the C library never reuses memory. On `cpu`, the system would then have to clear
# new pages for every array that a kernel makes of a block.
_USUAL_BYTES = 31 << 20
_LARGEST_ROW_OF_CHUNKS = 64 << 20  # the blocks of a larger one are thinner than its chunks
_MOST_BYTES = 256 << 20
_THIN_HALO = 1 / 4  # of a tile's length
_THINNER_HALO = 1 / 8  # what is aimed at where the results have chunks


class Wishes(NamedTuple):
    """What a job's results ask of its blocks. A shape has a length for each axis of the blocks."""

    whole_axes: frozenset[int] = frozenset()
    """Those that are never cut."""
    steps: Shape = ()
    """Every length that is cut is a multiple of these, and so is every halo."""
    chunks: Shape = ()
    """Multiples of these make up whole chunks of the results."""
    files: Shape = ()
    """Likewise whole shards, or else chunks."""
    needs_rows: bool = False
    room: int = 1 << 62
    """In bytes. The most that a block may grow to, for the results' chunks or against its halo."""
    enough: int = 1 << 62
    """In bytes. What it is filled up to, if that is less than the usual size."""
    filling: int = 0
    """In bytes. What it is filled up to, if that is more."""


def default_tile(layout: Layout, halo: Shape, wishes: Wishes) -> Shape:
    """Whole rows if a row of chunks fits, since a kernel may need them. Otherwise whole chunks."""
    if wishes.whole_axes:
        return _across_whole_axes(layout, halo, wishes)
    if not (shape := layout.shape):
        return ()
    sizes, unit = _Sizes(layout, halo, wishes), layout.chunks or (1,) * len(shape)
    if wishes.needs_rows or _suits_rows(layout, halo, wishes.files):
        aligned = sizes.aligned(unit, wishes, at_least=(1, *shape[1:]))
        return sizes.rows_in(aligned[0]) if aligned else sizes.rows()
    if aligned := sizes.aligned(unit, wishes, at_least=(1,) * len(shape)):
        unit = aligned
    elif layout.shards and sizes.with_halo(layout.shards) <= sizes.usual:
        unit = layout.shards
    unit = sizes.within_bound(tuple(map(min, unit, shape)))
    return sizes.filled(sizes.outweighing_halo(unit), unit)


def _suits_rows(layout: Layout, halo: Shape, files: Shape) -> bool:
    """A kernel may rely on this, so it depends on neither the device nor its memory.

    One with a halo on every side needs no whole rows, and gets tiles sooner.
    """
    shape, sizes = layout.shape, _Sizes(layout, halo, Wishes())
    rows, unit = sizes.rows(), layout.chunks or (1,) * len(shape)
    is_stencil = halo[0] and all(
        width or length <= size for width, length, size in zip(halo, shape, unit, strict=True)
    )
    share, fitting = 2 * halo[0] / rows[0], _MOST_BYTES
    if is_stencil and files and sizes.of(shape) > _USUAL_BYTES:
        row_of_files = sizes.of((max(unit[0], files[0]), *shape[1:]))
        return share <= _THINNER_HALO and row_of_files <= _USUAL_BYTES
    if is_stencil and share > _THIN_HALO:
        fitting = _LARGEST_ROW_OF_CHUNKS
    return sizes.of((unit[0], *shape[1:])) <= fitting and sizes.with_halo(rows) <= _MOST_BYTES


def _across_whole_axes(layout: Layout, halo: Shape, wishes: Wishes) -> Shape:
    """All that lies along those axes counts as one item of an array that lacks them."""
    axes = [axis for axis in range(len(layout.shape)) if axis not in wishes.whole_axes]

    def rest_of(lengths: Shape | None) -> Shape:
        return tuple(lengths[axis] for axis in axes) if lengths else ()

    itemsize = layout.itemsize * math.prod(max(1, layout.shape[n]) for n in wishes.whole_axes)
    chunks = tuple(map(min, rest_of(layout.chunks), rest_of(layout.shape)))
    while math.prod(chunks) * itemsize > _MOST_BYTES and math.prod(chunks) > 1:
        axis = next(axis for axis, length in enumerate(chunks) if length > 1)
        chunks = replaced(chunks, axis, -(-chunks[axis] // 2))
    rest = Layout(rest_of(layout.shape), itemsize, chunks if all(chunks) else ())
    wishes = wishes._replace(
        whole_axes=frozenset(), chunks=rest_of(wishes.chunks), files=rest_of(wishes.files)
    )
    tile = dict(zip(axes, default_tile(rest, rest_of(halo), wishes), strict=True))
    return tuple(tile.get(*pair) for pair in enumerate(layout.shape))


def _common(one: Shape, other: Shape) -> Shape:
    return tuple(map(math.lcm, one, other))


class _Sizes:
    """Weighs the tiles of one array, and makes them larger or smaller."""

    def __init__(self, layout: Layout, halo: Shape, wishes: Wishes) -> None:
        self._shape, self._itemsize, self._chunks = layout.shape, layout.itemsize, layout.chunks
        self._halo, self._room = halo, wishes.room
        self.usual = min(max(_USUAL_BYTES, wishes.filling), _MOST_BYTES, wishes.room)
        self._thin = _THINNER_HALO if wishes.chunks else _THIN_HALO
        self._enough = min(self.usual, wishes.enough)
        self._modest = min(_LARGEST_ROW_OF_CHUNKS, wishes.room)
        # A tile that is shorter than its halo would be nearly all wasted work.
        self._shortest = tuple(max(1, width) for width in halo)
        self._bound = max(_MOST_BYTES, self.with_halo(self._shortest))

    def of(self, tile: Shape) -> int:
        return math.prod(map(min, tile, self._shape)) * self._itemsize

    def with_halo(self, tile: Shape) -> int:
        return self.of(tuple(n + 2 * halo for n, halo in zip(tile, self._halo, strict=True)))

    def rows(self) -> Shape:
        """In whole chunks, if a row of those is not too large."""
        unit = self._chunks[0] if self._chunks else 1
        with_halo = (unit + 2 * self._halo[0]) * self._row_bytes
        fits = unit * self._row_bytes <= self._modest or with_halo <= self.usual
        return self.rows_in(unit if fits else 1)

    def rows_in(self, unit: int) -> Shape:
        outweighing = 2 * self._halo[0] / self._thin * self._row_bytes
        nbytes = min(max(self._enough, outweighing), self.usual)
        fitting = (_MOST_BYTES // self._row_bytes - 2 * self._halo[0]) // unit
        count = round(nbytes / (unit * self._row_bytes))
        if nbytes > _USUAL_BYTES:
            count = min(count, fitting)
        return unit * max(1, count), *self._shape[1:]

    @property
    def _row_bytes(self) -> int:
        return max(1, math.prod(self._shape[1:]) * self._itemsize)

    def aligned(self, own: Shape, wishes: Wishes, at_least: Shape) -> Shape | None:
        """The best unit that makes up whole chunks of the results, unless all are too large."""
        if not wishes.chunks:
            return None
        modest = _common(wishes.files, own), wishes.files, _common(wishes.chunks, own)
        for unit, most in [*((each, self._modest) for each in modest), (wishes.chunks, self._room)]:
            unit = tuple(map(max, unit, at_least))
            if self.of(unit) <= most and self.with_halo(unit) <= self._bound:
                return unit
        return None

    def within_bound(self, chunk: Shape) -> Shape:
        """A part of a chunk, if only its halo makes that too large."""
        while self.of(chunk) <= _MOST_BYTES and self.with_halo(chunk) > self._bound:
            excess = [n / least for n, least in zip(chunk, self._shortest, strict=True)]
            axis = excess.index(max(excess))
            chunk = replaced(chunk, axis, -(-chunk[axis] // 2))
        return chunk

    def outweighing_halo(self, unit: Shape) -> Shape:
        """It grows where its halo weighs most. The more that is, the larger may it become."""
        tile = unit
        while True:
            axes = zip(tile, self._shape, self._halo, strict=True)
            shares = [2 * halo / n if n < length else 0 for n, length, halo in axes]
            if max(shares) <= self._thin:
                return tile
            axis = shares.index(max(shares))
            step = unit[axis] * (1 + tile[axis] // unit[axis] // 8)
            larger = replaced(tile, axis, min(tile[axis] + step, self._shape[axis]))
            widening = self.with_halo(tile) / self.of(tile)
            allowed = self.usual if widening <= 2 else min(self._bound, self._room)
            if self.with_halo(larger) > (allowed if max(shares) > _THIN_HALO else self._enough):
                return tile
            tile = larger

    def filled(self, tile: Shape, unit: Shape) -> Shape:
        """It grows to the usual size along the last axes, where its items lie together."""
        for axis, length in reversed([*enumerate(self._shape)]):
            whole = replaced(tile, axis, length)
            fitting = self._enough // (self.with_halo(whole) // length)
            if fitting < length:
                fitting -= 2 * self._halo[axis]
                return replaced(tile, axis, max(tile[axis], fitting - fitting % unit[axis]))
            tile = whole
        return tile

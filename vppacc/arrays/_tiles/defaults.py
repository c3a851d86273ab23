"""The shape of the blocks, where the caller gives none."""

from __future__ import annotations

import math

from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.bands import replaced

# From 32 MiB on, the C library never reuses memory. On `cpu`, the system would then have to clear
# new pages for every array that a kernel makes of a block.
_USUAL_BYTES = 31 << 20
_LARGEST_ROW_OF_CHUNKS = 64 << 20  # the blocks of a larger one are thinner than its chunks
_MOST_BYTES = 256 << 20
_THIN_HALO = 1 / 4  # of a tile's length


def default_rows(shape: Shape, itemsize: int, chunks: Shape | None) -> int:
    row_bytes = max(1, math.prod(shape[1:]) * itemsize)
    whole_chunks_fit = chunks and chunks[0] * row_bytes <= _LARGEST_ROW_OF_CHUNKS
    unit = chunks[0] if chunks and whole_chunks_fit else 1
    return unit * max(1, round(_USUAL_BYTES / (unit * row_bytes)))


def default_tile(
    shape: Shape, itemsize: int, chunks: Shape | None, shards: Shape | None, halo: Shape
) -> Shape:
    """Whole rows if a row of chunks fits, since a kernel may need them. Otherwise whole chunks."""
    sizes = _Sizes(shape, itemsize, halo)
    rows, unit = (default_rows(shape, itemsize, chunks), *shape[1:]), chunks or (1,) * len(shape)
    # Thin rows would be mostly halo, and a kernel with a halo on every side needs no whole rows.
    is_stencil = 2 * halo[0] > _THIN_HALO * rows[0] and all(
        width or length <= size for width, length, size in zip(halo, shape, unit, strict=True)
    )
    fitting = _LARGEST_ROW_OF_CHUNKS if is_stencil else _MOST_BYTES
    if sizes.of((unit[0], *shape[1:])) <= fitting and sizes.with_halo(rows) <= _MOST_BYTES:
        return rows[:1]
    if shards and sizes.with_halo(shards) <= _USUAL_BYTES:
        unit = shards
    unit = sizes.within_bound(tuple(map(min, unit, shape)))
    return sizes.filled(sizes.outweighing_halo(unit), unit)


class _Sizes:
    """Weighs the tiles of one array, and makes them larger or smaller."""

    def __init__(self, shape: Shape, itemsize: int, halo: Shape) -> None:
        self._shape, self._itemsize, self._halo = shape, itemsize, halo
        # A tile that is shorter than its halo would be nearly all wasted work.
        self._shortest = tuple(max(1, width) for width in halo)
        self._bound = max(_MOST_BYTES, self.with_halo(self._shortest))

    def of(self, tile: Shape) -> int:
        return math.prod(map(min, tile, self._shape)) * self._itemsize

    def with_halo(self, tile: Shape) -> int:
        return self.of(tuple(n + 2 * halo for n, halo in zip(tile, self._halo, strict=True)))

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
            if max(shares) <= _THIN_HALO:
                return tile
            axis = shares.index(max(shares))
            step = unit[axis] * (1 + tile[axis] // unit[axis] // 8)
            larger = replaced(tile, axis, min(tile[axis] + step, self._shape[axis]))
            widening = self.with_halo(tile) / self.of(tile)
            allowed = _USUAL_BYTES if widening <= 2 else self._bound
            if self.with_halo(larger) > allowed:
                return tile
            tile = larger

    def filled(self, tile: Shape, unit: Shape) -> Shape:
        """It grows to the usual size along the last axes, where its items lie together."""
        for axis, length in reversed([*enumerate(self._shape)]):
            whole = replaced(tile, axis, length)
            fitting = _USUAL_BYTES // (self.with_halo(whole) // length)
            if fitting < length:
                fitting -= 2 * self._halo[axis]
                return replaced(tile, axis, max(tile[axis], fitting - fitting % unit[axis]))
            tile = whole
        return tile

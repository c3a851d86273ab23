"""How a chunk is cut into blocks and streams when it is written, as its own library would."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc.codecs.shuffles import Shuffle
from vppacc.codecs.stages import Kind

SPLIT_BLOCKS = 64 << 10, 1 << 20
"""The least and the most that Blosc chooses for a block that it splits."""
MOST_SPLITS, SHORTEST_SPLIT = 16, 128

_SIZE_WORD, _HDF5_HEADER, _BLOSC_HEADER = 4, 12, 16
_PLAIN_LZ4_BLOCK = 1 << 30
_BLOSC_KIB_BY_LEVEL = 8, 16, 32, 64, 128, 128, 256, 256, 256, 256
_BLOSC_LEAST_CUT = 32 << 10  # unless a block size is given, a smaller chunk is one block
_BLOSC_SHORTEST_BLOCK, _BLOSC_LONGEST_BLOCK = 128, 715_827_542
_BLOSC_LONGEST_SPLIT, _BLOSC_LARGEST_ITEM = 256 << 10, 255
_BLOSC_FLAGS = {Shuffle.NONE: 0, Shuffle.BY_BYTES: 1, Shuffle.BY_BITS: 4}
_BLOSC_UNSPLIT = 16


class Plan(NamedTuple):
    """What one stage does to `nbytes`: see `Chunk` in chunk.cuh."""

    kind: Kind
    nbytes: int
    block_size: int
    item_size: int = 1
    shuffle: Shuffle = Shuffle.NONE
    header_size: int = 0
    may_split: bool = False
    blosc_flags: int = 0

    @property
    def blocked_bytes(self) -> int:
        group = 8 * self.item_size if self.kind == Kind.BITSHUFFLE else 1
        return self.nbytes - self.nbytes % group

    @property
    def block_count(self) -> int:
        return -(-self.blocked_bytes // self.block_size) + (self.blocked_bytes < self.nbytes)

    @property
    def is_split(self) -> bool:
        return self.may_split and _blosc_splits(self.block_size, self.item_size)

    @property
    def splits(self) -> int:
        """The streams in a full block."""
        return self.item_size if self.is_split else 1

    @property
    def longest_stream(self) -> int:
        """Only a full block is split, so the last may have the longest."""
        full_blocks, last = divmod(self.blocked_bytes, self.block_size)
        full = self.block_size // self.splits if full_blocks else 0
        return max(full, last, self.nbytes - self.blocked_bytes)

    @property
    def room(self) -> int:
        """What the host needs to write a chunk, if every stream fills `stream_room` of host.h."""
        for_each_block = _SIZE_WORD + self.splits * (_SIZE_WORD + 128)
        return self.header_size + self.nbytes * 129 // 128 + self.block_count * for_each_block

    def words(self) -> tuple[int, ...]:
        """As in plan.cuh."""
        blocks = self.block_size, self.blocked_bytes, self.item_size, self.shuffle, self.splits
        part = 0, 0, self.nbytes, 0, self.block_count, 0, 0
        flags = self.blosc_flags | (0 if self.is_split else _BLOSC_UNSPLIT)
        return self.kind, self.header_size, *blocks, *part, flags

    def blocks(self) -> NDArray[np.int64]:
        """The rows of block.cuh for one chunk, as `block_of` gives them."""
        places = np.minimum(np.arange(self.block_count) * self.block_size, self.blocked_bytes)
        sizes = np.diff(places, append=self.nbytes)
        group = 8 if self.shuffle == Shuffle.BY_BITS else 1
        shuffles = np.where(sizes // self.item_size % group, Shuffle.NONE, self.shuffle)
        return np.column_stack([places, sizes, np.full_like(sizes, self.item_size), shuffles])

    def stream_sizes(self) -> NDArray[np.int64]:
        """Those of one chunk, before they are compressed."""
        sizes = self.blocks()[:, 1]
        counts = np.where(sizes == self.block_size, self.splits, 1)
        return np.repeat(sizes // counts, counts)

    def with_streams_of_at_most(self, limit: int) -> Plan | None:
        """A chunk carries its own block size, and Blosc takes the array's only as a hint.

        The other framings keep theirs, since smaller blocks would compress worse than was asked.
        """
        if self.longest_stream <= limit:
            return self
        if self.kind != Kind.BLOSC:
            return None
        step = 8 * self.item_size  # or Blosc would not shuffle the bits
        largest = min(self.block_size, limit * self.splits) // step * step
        plans = (self._replace(block_size=size) for size in range(largest, 0, -step))
        return next(plan for plan in plans if plan.longest_stream <= limit)


def bitshuffle_block(item_size: int) -> int:
    """The default, in bytes."""
    group = 8 * item_size
    return group * max(8192 // group, 16)


def for_bitshuffle(nbytes: int, item_size: int, block_size: int) -> Plan:
    block_size = block_size or bitshuffle_block(item_size)
    return Plan(Kind.BITSHUFFLE, nbytes, block_size, item_size, Shuffle.BY_BITS, _HDF5_HEADER)


def for_plain_lz4(nbytes: int, block_size: int) -> Plan:
    block_size = min(block_size or _PLAIN_LZ4_BLOCK, nbytes)
    return Plan(Kind.PLAIN_LZ4, nbytes, block_size, header_size=_HDF5_HEADER)


class Blosc(NamedTuple):
    """What an array's metadata tells Blosc."""

    name: str
    level: int
    shuffle: Shuffle
    item_size: int
    block_size: int


def for_blosc(nbytes: int, blosc: Blosc, codec_format: int) -> Plan:
    if blosc.item_size > _BLOSC_LARGEST_ITEM:
        blosc = blosc._replace(item_size=1)
    is_stored = not blosc.level or nbytes < _BLOSC_SHORTEST_BLOCK
    moves_nothing = is_stored or (blosc.shuffle, blosc.item_size) == (Shuffle.BY_BYTES, 1)
    may_split = blosc.name != "zstd"
    return Plan(
        Kind.STORED if is_stored else Kind.BLOSC,
        nbytes,
        _blosc_block(nbytes, blosc, may_split),
        blosc.item_size,
        Shuffle.NONE if moves_nothing else blosc.shuffle,
        _BLOSC_HEADER,
        may_split,
        _BLOSC_FLAGS[blosc.shuffle] | codec_format << 5,
    )


def _blosc_block(nbytes: int, blosc: Blosc, may_split: bool) -> int:
    """Even a block size that the metadata gives is, to Blosc, only that of a split."""
    name, level, _, item_size, size = blosc
    if size:
        size = min(max(size, _BLOSC_SHORTEST_BLOCK), _BLOSC_LONGEST_BLOCK)
    elif nbytes < _BLOSC_LEAST_CUT:
        size = nbytes
    else:
        for_slow_codecs = 1 if name == "lz4" else 4 if level == 9 else 2
        size = for_slow_codecs * _BLOSC_KIB_BY_LEVEL[level] << 10
    if level and may_split and _blosc_splits(size, item_size):
        least, most = SPLIT_BLOCKS
        size = min(max(min(size, _BLOSC_LONGEST_SPLIT) * item_size, least), most)
    size = min(size, nbytes)
    return size - size % item_size or size


def _blosc_splits(block_size: int, item_size: int) -> bool:
    """Its decoder applies this rule too, whatever the header allows."""
    return item_size <= MOST_SPLITS and block_size // item_size >= SHORTEST_SPLIT

"""The headers of compressed chunks. They are checked here, and the rest on the device.

A chunk decodes block by block. A block is stored as one or more streams, which are bare LZ4 blocks,
and its bytes may have been shuffled before they were compressed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

LARGEST_STREAM = 1 << 20
"""In bytes. One warp would decode a larger one more slowly than a thread of the host does."""

# As in chunks.cuh.
STORED, BLOSC, BITSHUFFLE, PLAIN_LZ4 = range(4)
UNSHUFFLED, BY_BYTES, BY_BITS = range(3)

_STORED_BLOCK = 64 << 10  # so that many warps share the copy
_MOST_EXPANSION = 255  # no byte of LZ4 stands for more bytes than this
_SIZE_WORD = 4
_HDF5_HEADER = struct.Struct(">QI")
_BLOSC_HEADER = struct.Struct("<4B3I")


class Damage(Exception):
    """A header contradicts the array or itself. The message says how."""


class Header(NamedTuple):
    """The first fields of `Chunk` in chunks.cuh."""

    layout: int
    nbytes: int
    """The header's own length."""
    block_size: int
    blocked_bytes: int
    """How much of the chunk lies in blocks. The few bytes after that count as one more."""
    item_size: int = 1
    shuffle: int = UNSHUFFLED
    streams: int = 1
    """In a full block."""

    def block_of(self, byte: int) -> int:
        if byte < self.blocked_bytes:
            return byte // self.block_size
        return -(-self.blocked_bytes // self.block_size)

    def start_of(self, block: int) -> int:
        return min(block * self.block_size, self.blocked_bytes)


Parser: TypeAlias = Callable[[memoryview, int], Header | None]
"""Takes a chunk and the size that it must decode to. `None` leaves it to its library."""


def stored(chunk: memoryview, nbytes: int, skip: int = 0) -> Header:
    if len(chunk) - skip < nbytes:
        raise Damage("it is cut short")
    return Header(STORED, skip, _STORED_BLOCK, nbytes)


def plain_lz4(chunk: memoryview, nbytes: int) -> Header:
    block_size = min(_hdf5_block_size(chunk, nbytes), nbytes)
    return _checked(Header(PLAIN_LZ4, _HDF5_HEADER.size, block_size, nbytes), chunk)


def bitshuffle(item_size: int, chunk: memoryview, nbytes: int) -> Header:
    group = 8 * item_size
    # Zero stands for the filter's own default.
    block_size = _hdf5_block_size(chunk, nbytes) or group * max(8192 // group, 16)
    if block_size % group:
        raise Damage(f"its blocks of {block_size:,} bytes do not hold whole groups of 8 items")
    blocked = nbytes - nbytes % group
    block_size = min(block_size, max(blocked, group))
    header = Header(BITSHUFFLE, _HDF5_HEADER.size, block_size, blocked, item_size, BY_BITS)
    return _checked(header, chunk)


def blosc(chunk: memoryview, nbytes: int) -> Header | None:
    fields = _unpack(_BLOSC_HEADER, chunk)
    version, codec_version, flags, item_size, declared, block_size, size = fields
    _check_size(declared, nbytes)
    if size > len(chunk):
        raise Damage("it is cut short")
    if not (item_size and 0 < block_size <= nbytes):
        raise Damage(f"it declares items of {item_size} bytes, in blocks of {block_size:,}")
    by_bytes, is_stored, by_bits, is_later_format, is_unsplit = (flags >> i & 1 for i in range(5))
    if version != 2 or is_later_format:
        return None
    if is_stored:
        return stored(chunk, nbytes, skip=_BLOSC_HEADER.size)
    if (flags >> 5, codec_version) != (1, 1):  # a codec other than LZ4
        return None
    shuffle = BY_BYTES if by_bytes and item_size > 1 else BY_BITS if by_bits else UNSHUFFLED
    is_split = not is_unsplit and item_size <= 16 and block_size // item_size >= 128
    streams = item_size if is_split else 1
    if block_size % streams:
        raise Damage(f"its blocks of {block_size:,} bytes do not split into {streams} streams")
    header = Header(BLOSC, _BLOSC_HEADER.size, block_size, nbytes, item_size, shuffle, streams)
    return _checked(header, chunk)


def _hdf5_block_size(chunk: memoryview, nbytes: int) -> int:
    declared, block_size = _unpack(_HDF5_HEADER, chunk)
    _check_size(declared, nbytes)
    return block_size


def _unpack(layout: struct.Struct, chunk: memoryview) -> tuple[int, ...]:
    if len(chunk) < layout.size:
        raise Damage("it is cut short")
    return layout.unpack_from(chunk)


def _check_size(declared: int, nbytes: int) -> None:
    if declared != nbytes:
        raise Damage(f"it declares {declared:,} bytes, and the array's chunks have {nbytes:,}")


def _checked(header: Header, chunk: memoryview) -> Header:
    """Memory is sized by a header only if the bytes that are really there could bear it out."""
    if not header.block_size:
        raise Damage("it declares empty blocks")
    full_blocks = header.blocked_bytes // header.block_size
    size_words = _SIZE_WORD * header.streams * full_blocks
    if len(chunk) < header.nbytes + size_words + header.blocked_bytes // _MOST_EXPANSION:
        raise Damage("it is too short for what it declares")
    return header

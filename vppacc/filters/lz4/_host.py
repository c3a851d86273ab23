"""The block codec of the `cpu` device: liblz4, which runs without the GIL."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from numpy.typing import NDArray

from vppacc.filters.lz4._blocks import BAD_CHECKSUM, BAD_DATA, Layout
from vppacc.filters.lz4._format import STORED, WORD, checksum, word


@functools.cache
def _liblz4() -> ctypes.CDLL:
    """The library inside python-lz4. The package's own functions copy each result twice."""
    from lz4.block import _block

    library = ctypes.CDLL(_block.__file__)
    for function in library.LZ4_compress_default, library.LZ4_decompress_safe:
        # Source, target, the source's size and the target's room.
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int
    return library


def compress(source: NDArray[np.uint8], target: NDArray[np.uint8], block_size: int) -> int:
    encode = _liblz4().LZ4_compress_default
    source_at, target_at, output = source.ctypes.data, target.ctypes.data, target.data
    end = 0
    for start in range(0, len(source), block_size):
        block = source[start : start + block_size]
        data_start = end + WORD
        size = size_word = encode(
            source_at + start, target_at + data_start, len(block), len(block) - 1
        )
        if not size:  # it would not have shrunk
            size, size_word = len(block), len(block) | STORED
            target[data_start : data_start + size] = block
        data_end = data_start + size
        output[end:data_start] = word(size_word)
        end = data_end + WORD
        output[data_end:end] = word(checksum(output[data_start:data_end]))
    return end


def decompress(source: NDArray[np.uint8], layout: Layout, target: NDArray[np.uint8]) -> int:
    decode = _liblz4().LZ4_decompress_safe
    source_at, target_at, blocks = source.ctypes.data, target.ctypes.data, source.data
    end = 0
    for index, (start, size_word, room, _) in enumerate(layout.rows):
        size = size_word & ~STORED
        stop = start + size
        if (
            layout.has_checksums
            and word(checksum(blocks[start:stop])) != blocks[stop : stop + WORD]
        ):
            raise layout.error(index, BAD_CHECKSUM)
        if size_word & STORED:
            target[end : end + size] = source[start:stop]
        elif (size := decode(source_at + start, target_at + end, size, room)) < 0:
            raise layout.error(index, BAD_DATA)
        end += size
    return end


def decode_linked(block: memoryview, room: int, history: bytes) -> bytes | None:
    """What a block holds, or `None` if it is not valid or holds more than `room` bytes."""
    import lz4.block

    try:
        data: bytes = lz4.block.decompress(block, uncompressed_size=room, dict=history)
    except lz4.block.LZ4BlockError:
        return None
    return data

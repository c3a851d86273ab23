"""The block codec of the `cpu` device: liblz4, which runs without the GIL."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.filters.lz4._blocks import BAD_CHECKSUM, BAD_DATA, Layout
from vppacc.filters.lz4._format import STORED, WORD, checksum, word


@functools.cache
def _liblz4() -> Any:
    import lz4.block

    # It mallocs twice for each block. Once glibc has seen a larger allocation freed, it keeps
    # that memory, instead of returning it to the system and faulting it in again every time.
    bytes(24 << 20)
    return lz4.block


def compress(source: NDArray[np.uint8], target: NDArray[np.uint8], block_size: int) -> int:
    end = 0
    for start in range(0, len(source), block_size):
        block = source.data[start : start + block_size]
        data = _liblz4().compress(block, store_size=False)
        size_word = len(data)
        if len(data) >= len(block):
            data, size_word = block, len(block) | STORED
        for part in word(size_word), data, word(checksum(data)):
            end = _put(target, end, part)
    return end


def decompress(source: NDArray[np.uint8], layout: Layout, target: NDArray[np.uint8]) -> int:
    end = 0
    for index, (start, size_word, room, _) in enumerate(layout.rows):
        stop = start + (size_word & ~STORED)
        block = source.data[start:stop]
        if layout.has_checksums and word(checksum(block)) != source.data[stop : stop + WORD]:
            raise layout.error(index, BAD_CHECKSUM)
        data = block if size_word & STORED else decode(block, room)
        if data is None:
            raise layout.error(index, BAD_DATA)
        end = _put(target, end, data)
    return end


def decode(block: memoryview, room: int, history: bytes = b"") -> bytes | None:
    """What a block holds, or `None` if it is not valid or holds more than `room` bytes."""
    try:
        data: bytes = _liblz4().decompress(block, uncompressed_size=room, dict=history)
    except _liblz4().LZ4BlockError:
        return None
    return data


def _put(target: NDArray[np.uint8], start: int, data: bytes | memoryview) -> int:
    end = start + len(data)
    target[start:end] = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL
    return end

"""LZ4 on `cuda` and `emu`: launches the kernels in this folder."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from vppacc._kernel import kernel_beside
from vppacc.codecs.codec import WARP, DeviceCompressor
from vppacc.codecs.lz4.blocks import SMALLEST_BLOCK_SIZE, WORD, encoded_bound

_PACK_THREADS = 256
_PACK_GRID = 1024  # about as many as a large GPU runs at once


class StreamCompressor(DeviceCompressor):
    largest_stream = SMALLEST_BLOCK_SIZE

    def bound(self, nbytes: Any) -> Any:
        return encoded_bound(nbytes)

    def compress(self, source: Any, table: Any, target: Any, sizes: Any) -> None:
        arguments = source, source.shape[1], table, len(table), target, target.shape[1], sizes
        kernel = kernel_beside(__file__, "compress_streams.cu", "lz4_compress_streams")
        kernel(sizes.size, WARP, arguments)


def encode(xp: ModuleType, source: Any, target: Any) -> int:
    count = -(-len(source) // SMALLEST_BLOCK_SIZE)
    slot_size = encoded_bound(min(len(source), SMALLEST_BLOCK_SIZE)) + 2 * WORD
    scratch, pieces = _whole_words(xp, count * slot_size), xp.empty((count, 2), np.int64)
    arguments = source, np.int64(len(source)), scratch, np.int64(slot_size), pieces
    kernel_beside(__file__, "compress.cu", "lz4_compress")(count, WARP, arguments)
    return int(_pack(xp, scratch, pieces, target).item())


def decode(source: Any, table: Any, target: Any, statuses: Any) -> None:
    arguments = source, len(source), table, target, len(target), statuses
    kernel_beside(__file__, "decompress.cu", "lz4_decompress")(len(table), WARP, arguments)


def verify(source: Any, table: Any, checked: Any, statuses: Any) -> None:
    arguments = source, table, checked, statuses
    kernel_beside(__file__, "verify.cu", "lz4_verify")(len(checked), WARP, arguments)


def close_gaps(xp: ModuleType, target: Any, pieces: list[tuple[int, int]]) -> None:
    end = sum(pieces[-1])
    scratch = _whole_words(xp, end)
    scratch[:end] = target[:end]
    _pack(xp, scratch, xp.asarray(np.array(pieces, np.int64)), target)


def _whole_words(xp: ModuleType, nbytes: int) -> Any:
    return xp.empty(nbytes - nbytes % WORD + WORD, np.uint8)


def _pack(xp: ModuleType, scratch: Any, pieces: Any, target: Any) -> Any:
    total, grid = xp.empty(1, np.int64), min(len(pieces), _PACK_GRID)
    arguments = scratch, pieces, np.int64(len(pieces)), target, total
    kernel_beside(__file__, "pack.cu", "lz4_pack")(grid, _PACK_THREADS, arguments)
    return total

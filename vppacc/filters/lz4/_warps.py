"""The block codec of `cuda` and `emu`: launches the kernels in this folder."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from vppacc.filters.lz4._format import SMALLEST_BLOCK_SIZE, WORD, encoded_bound
from vppacc.filters.lz4._kernels import kernel_in

_WARP = 32
_PACK_THREADS = 256
_PACK_GRID = 1024  # about as many as a large GPU runs at once


def compress(xp: ModuleType, source: Any, target: Any) -> int:
    count = -(-len(source) // SMALLEST_BLOCK_SIZE)
    slot_size = encoded_bound(min(len(source), SMALLEST_BLOCK_SIZE)) + 2 * WORD
    scratch, pieces = _whole_words(xp, count * slot_size), xp.empty((count, 2), np.int64)
    arguments = source, np.int64(len(source)), scratch, np.int64(slot_size), pieces
    kernel_in("compress.cu")(count, _WARP, arguments)
    return int(_pack(xp, scratch, pieces, target).item())


def decompress(xp: ModuleType, source: Any, table: Any, target: Any) -> Any:
    statuses = xp.empty(len(table), np.int64)
    arguments = source, len(source), table, target, len(target), statuses
    kernel_in("decompress.cu")(len(table), _WARP, arguments)
    return statuses


def verify(source: Any, table: Any, checked: Any, statuses: Any) -> None:
    kernel_in("verify.cu")(len(checked), _WARP, (source, table, checked, statuses))


def close_gaps(xp: ModuleType, target: Any, pieces: list[tuple[int, int]]) -> None:
    end = sum(pieces[-1])
    scratch = _whole_words(xp, end)
    scratch[:end] = target[:end]
    _pack(xp, scratch, xp.asarray(np.array(pieces, np.int64)), target)


def find_zeros(xp: ModuleType, data: Any, segment: int) -> list[bool]:
    is_zero = xp.empty(len(data) // segment, np.bool_)
    kernel_in("find_zeros.cu")(len(is_zero), _WARP, (data, segment, is_zero))
    found: list[bool] = is_zero.tolist()
    return found


def _whole_words(xp: ModuleType, nbytes: int) -> Any:
    return xp.empty(nbytes - nbytes % WORD + WORD, np.uint8)


def _pack(xp: ModuleType, scratch: Any, pieces: Any, target: Any) -> Any:
    total = xp.empty(1, np.int64)
    arguments = scratch, pieces, np.int64(len(pieces)), target, total
    kernel_in("pack.cu")(min(len(pieces), _PACK_GRID), _PACK_THREADS, arguments)
    return total

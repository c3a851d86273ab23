"""The block codec of `cuda` and `emu`: launches the kernels in this folder."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.filters.lz4._blocks import BAD_CHECKSUM, BAD_DATA, Layout
from vppacc.filters.lz4._format import SMALLEST_BLOCK_SIZE, WORD, encoded_bound

_WARP = 32
_PACK_THREADS = 256
_PACK_GRID = 1024  # about as many as a large GPU runs at once
_CAUSES = {-1: BAD_DATA, -2: BAD_CHECKSUM}  # the error codes of decompress.cu


@functools.cache
def _kernel(stem: str) -> vpp.Kernel:
    from importlib import resources  # slow, and the `cpu` device never comes here

    folder = resources.files(__package__)
    source = "".join(folder.joinpath(name).read_text() for name in ("common.cuh", f"{stem}.cu"))
    return vpp.Kernel(source, f"lz4_{stem}")


def compress(xp: ModuleType, source: Any, target: Any) -> int:
    count = -(-len(source) // SMALLEST_BLOCK_SIZE)
    slot_size = encoded_bound(min(len(source), SMALLEST_BLOCK_SIZE)) + 2 * WORD
    scratch, pieces = _workspace(xp, count * slot_size, count)
    arguments = source, np.int64(len(source)), scratch, np.int64(slot_size), pieces
    _kernel("compress")((count,), (_WARP,), arguments)
    return _pack(xp, scratch, pieces, target)


def decompress(xp: ModuleType, source: Any, layout: Layout, target: Any) -> int:
    table = xp.asarray(np.array(layout.rows, np.int64))
    scratch, pieces = _workspace(xp, layout.capacity, len(table))
    arguments = source, table, np.int32(layout.has_checksums), scratch, pieces
    _kernel("decompress")((len(table),), (_WARP,), arguments)
    size = _pack(xp, scratch, pieces, target)
    if size < 0:
        sizes = (piece_size for _, piece_size in pieces.tolist())
        raise next(layout.error(i, _CAUSES[code]) for i, code in enumerate(sizes) if code < 0)
    return size


def _workspace(xp: ModuleType, nbytes: int, count: int) -> tuple[Any, Any]:
    """Scratch memory in whole words, and a `Piece` for each block."""
    return xp.empty(nbytes - nbytes % WORD + WORD, np.uint8), xp.empty((count, 2), np.int64)


def _pack(xp: ModuleType, scratch: Any, pieces: Any, target: Any) -> int:
    total = xp.empty(1, np.int64)
    arguments = scratch, pieces, np.int64(len(pieces)), target, total
    _kernel("pack")((min(len(pieces), _PACK_GRID),), (_PACK_THREADS,), arguments)
    return int(total.item())

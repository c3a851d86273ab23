"""zstd on `cuda` and `emu`: launches the kernels in this folder, which block.cuh describes."""

from __future__ import annotations

from typing import Any

import numpy as np

import vppacc as vpp
from vppacc._kernel import kernel_beside
from vppacc.codecs.codec import WARP, allocate

LARGEST_BLOCK = 128 << 10

_BLOCK_BYTES, _WORD, _MIN_MATCH = 112, 8, 3
# The table has room for blocks of this average size, and for so many more.
_SMALL_BLOCK, _SPARE_BLOCKS = 2 << 10, 1 << 10
_THREADS_OF_A_CARD, _BYTES_PER_THREAD = 1 << 17, 32


def scratch_bytes(nbytes: int, streams: int) -> int:
    """What `decode` allocates for so many streams that decode to so many bytes."""
    blocks, words = _capacities(nbytes, streams)
    return blocks * _BLOCK_BYTES + words * _WORD


def decode(acc: vpp.VPP_ACC, source: Any, table: Any, target: Any, statuses: Any) -> None:
    streams, nbytes = len(table), len(target)
    most_blocks, words = _capacities(nbytes, streams)
    memory, split = allocate(acc, scratch_bytes(nbytes, streams)), most_blocks * _BLOCK_BYTES
    blocks, scratch = memory[:split], memory[split:].view(np.uint64)
    taken = acc.xp.zeros(2, np.uint64)

    listing = source, len(source), table, streams, nbytes, blocks, most_blocks, words, taken
    _kernel("list_blocks")(-(-streams // WARP), WARP, (*listing, statuses))

    expected = max(streams, nbytes // LARGEST_BLOCK)
    decoding = source, table, streams, blocks, most_blocks, taken, scratch, statuses
    _kernel("decode_blocks")((expected, 2), WARP, decoding)

    threads = _threads_for(nbytes, streams)
    expanding = source, table, blocks, scratch, target, statuses
    _kernel("expand_blocks", f"<{threads}>")(streams, threads, expanding)


def _kernel(name: str, instance: str = "") -> vpp.Kernel:
    return kernel_beside(__file__, f"{name}.cu", f"zstd_{name}{instance}")


def _capacities(nbytes: int, streams: int) -> tuple[int, int]:
    """In blocks, and in words. At worst, every sequence is one shortest match."""
    blocks = streams + nbytes // _SMALL_BLOCK + _SPARE_BLOCKS
    return blocks, nbytes // _MIN_MATCH + blocks


def _threads_for(nbytes: int, streams: int) -> int:
    """Few streams need many threads each to fill a card, but a small one cannot employ them."""
    wanted = min(_THREADS_OF_A_CARD, nbytes // _BYTES_PER_THREAD) // max(streams, 1)
    return 1024 if wanted > 256 else 256 if wanted > 64 else WARP

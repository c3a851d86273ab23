"""The shuffles of bytes and of bits, which a block goes through before its codec."""

from __future__ import annotations

import enum
from typing import Any

from vppacc._kernel import kernel_beside

THREADS = 256
_BYTES_PER_THREAD_BLOCK = 16 << 10
_MOST_SHARERS = 1024


class Shuffle(enum.IntEnum):
    """As in block.cuh."""

    NONE, BY_BYTES, BY_BITS = range(3)


def shuffle(source: Any, blocks: Any, largest_block: int, target: Any) -> None:
    """Move the table's blocks of each row of `source` into that row of `target`, on the device."""
    grid = len(source) * len(blocks), sharers(largest_block)
    arguments = source, source.shape[1], blocks, len(blocks), target
    kernel_beside(__file__, "shuffle.cu", "shuffle")(grid, THREADS, arguments)


def unshuffle(shuffled: Any, blocks: Any, largest_block: int, target: Any) -> None:
    """Move each of the table's blocks into `target`, on the device: see block.cuh."""
    grid = len(blocks), sharers(largest_block)
    kernel_beside(__file__, "unshuffle.cu", "unshuffle")(grid, THREADS, (shuffled, blocks, target))


def sharers(nbytes: int) -> int:
    """How many thread blocks share the moving of so many bytes."""
    return min(-(-nbytes // _BYTES_PER_THREAD_BLOCK), _MOST_SHARERS)

"""The block codec, for use inside a `kernel`, on any device."""

from __future__ import annotations

from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.filters.lz4 import _host, _warps
from vppacc.filters.lz4._blocks import Blocks
from vppacc.filters.lz4._format import SMALLEST_BLOCK_SIZE, WORD, block_size_code


def compress_bound(nbytes: int) -> int:
    """The room that `compress_blocks` needs for `nbytes` of input."""
    return nbytes + 2 * WORD * -(-nbytes // SMALLEST_BLOCK_SIZE)


def compress_blocks(
    acc: vpp.VPP_ACC, source: Any, target: Any, block_size: int = SMALLEST_BLOCK_SIZE
) -> int:
    """Compress the device array `source` into the front of `target`, and return the size in bytes.

    The output is independent blocks with their sizes and checksums, ready to append to a
    `FrameWriter`'s frame. Each holds at most `block_size` bytes; the CUDA kernel's hold 64 KiB.
    """
    block_size_code(block_size)
    source = _as_bytes(source, "source")
    target = _as_target(target, compress_bound(len(source)), "compress_bound()")
    if not len(source):
        return 0
    if acc.device.kind == "cpu":
        return _host.compress(source, target, block_size)
    return _warps.compress(acc.xp, source, target)


def decompress_blocks(acc: vpp.VPP_ACC, source: Any, blocks: Blocks, target: Any) -> int:
    """Decode `blocks` into the front of the device array `target`, and return the size in bytes.

    `source` is the device array of `blocks.load`'s buffer. A damaged block is a `FrameError`.
    """
    source = _as_bytes(source, "source", blocks.nbytes, "Blocks.load()")
    target = _as_target(target, blocks.capacity, "Blocks.capacity")
    if not blocks.nbytes:
        return 0
    if acc.device.kind == "cpu":
        return _host.decompress(source, blocks._layout, target)
    return _warps.decompress(acc.xp, source, blocks._layout, target)


def _as_target(array: Any, least: int, sized_by: str) -> Any:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("the target array is read-only; take it from an output or remote pool")
    return _as_bytes(array, "target", least, sized_by)


def _as_bytes(array: Any, role: str, least: int = 0, sized_by: str = "") -> Any:
    if not array.flags.c_contiguous:
        raise ValueError(f"the {role} array is strided; pass a contiguous one")
    if array.nbytes < least:
        raise ValueError(
            f"the {role} array has {array.nbytes} bytes of the {least} needed; "
            f"size it with {sized_by}"
        )
    return array.reshape(-1).view(np.uint8)

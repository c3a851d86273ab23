"""The block codec, for use inside a `kernel`, on any device."""

from __future__ import annotations

from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.filters.lz4 import _host, _warps
from vppacc.filters.lz4._blocks import Blocks
from vppacc.filters.lz4._format import SMALLEST_BLOCK_SIZE, WORD, block_size_code


def compress_bound(nbytes: int) -> int:
    """The bytes of room that `compress_blocks` needs for `nbytes` bytes of input."""
    return nbytes + 2 * WORD * -(-nbytes // SMALLEST_BLOCK_SIZE)


def compress_blocks(
    acc: vpp.VPP_ACC, source: Any, target: Any, block_size: int = SMALLEST_BLOCK_SIZE
) -> int:
    """Inside `acc.kernel`: compress `source` into the front of `target`.

    The output is independent blocks with their sizes and checksums, ready to append to a
    `FrameWriter`'s frame.

    Args:
        acc: The accelerator whose kernel is running.
        source: A contiguous device array of any dtype.
        target: Another, of at least `compress_bound(source.nbytes)` bytes.
        block_size: The most input bytes in a block: 64 KiB, 256 KiB, 1 MiB or 4 MiB. The CUDA
            kernel's blocks always hold 64 KiB.

    Returns:
        The output's size in bytes. To know it, the call waits for the job's stream.

    Raises:
        ValueError: An array is strided, `target` is too small or read-only, or LZ4 has no such
            block size.

    Example:
        >>> def kernel(self, data):
        ...     packed = self.xp.empty(compress_bound(data.nbytes), np.uint8)
        ...     return packed[: compress_blocks(self, data, packed)]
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
    """Inside `acc.kernel`: decode `blocks` into the front of `target`.

    Args:
        acc: The accelerator whose kernel is running.
        source: The device array of the buffer that `blocks.load` made.
        blocks: A batch from a `FrameReader`.
        target: A contiguous device array of at least `blocks.capacity` bytes.

    Returns:
        The output's size in bytes. To know it, the call waits for the job's stream.

    Raises:
        FrameError: A block is damaged.
        ValueError: An array is strided or too small, or `target` is read-only.

    Example:
        >>> def kernel(self, packed, blocks):
        ...     data = self.xp.empty(blocks.capacity, np.uint8)
        ...     return data[: decompress_blocks(self, packed, blocks, data)]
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

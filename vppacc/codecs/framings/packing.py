"""Compressing chunks on a device, and making them whole there."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._kernel import kernel_beside
from vppacc.codecs.codec import DeviceCompressor, allocate
from vppacc.codecs.framings.plan import Plan

_WARP, _PACKING_THREADS = 32, 128
_WORD = np.dtype(np.int64).itemsize
_MOST_AROUND_STREAM = 8  # its size, and in Blosc the offset of its block


class Packer:
    """That of one array's chunks, whose streams are all short enough for the compressor."""

    def __init__(self, plan: Plan, compressor: DeviceCompressor) -> None:
        self._plan, self._compressor = plan, compressor
        self._words = np.array(plan.words(), np.int64)

    @functools.cached_property
    def _streams(self) -> NDArray[np.int64]:
        """Those of one chunk, each with a slot for what it is compressed to."""
        sizes = self._plan.stream_sizes()
        rooms = self._compressor.bound(sizes)
        return np.column_stack([sizes.cumsum() - sizes, sizes, rooms.cumsum() - rooms, rooms])

    @property
    def _slot_bytes(self) -> int:
        return int(self._streams[-1, 2:].sum())

    def allocations(self, count: int) -> list[int]:
        """The most bytes in each array that `compress` makes for so many chunks."""
        tables = self._words.nbytes, self._streams.nbytes, 2 * _WORD * count * len(self._streams)
        framing = self._plan.header_size + _MOST_AROUND_STREAM * len(self._streams)
        output = count * (framing + self._slot_bytes)
        return [*tables, _WORD * count, _WORD * (count + 1), count * self._slot_bytes, output]

    def compress(self, acc: vpp.VPP_ACC, chunks: Any, shuffled: Any) -> tuple[Any, Any]:
        """The stored chunks one after another, and their bounds. It waits once, for their sizes.

        Args:
            chunks: A row of bytes for each.
            shuffled: The same, after the plan's shuffle.
        """
        xp, count = acc.xp, len(chunks)
        plan, streams = xp.asarray(self._words), xp.asarray(self._streams)
        sizes, places = xp.empty((2, count, len(streams)), np.int64)
        slots = allocate(acc, count * self._slot_bytes).reshape(count, self._slot_bytes)
        self._compressor.compress(shuffled, streams, slots, sizes)

        tables, chunk_sizes = (
            (plan, streams, len(streams), sizes, places),
            xp.empty(count, np.int64),
        )
        _kernel("place_streams")(count, _WARP, (*tables, chunk_sizes))
        bounds_here = np.cumsum([0, *chunk_sizes.tolist()])
        bounds, packed = xp.asarray(bounds_here), allocate(acc, int(bounds_here[-1]))
        arguments = *tables, bounds, chunks, shuffled, slots, self._slot_bytes, packed
        _kernel("pack_streams")(sizes.size, _PACKING_THREADS, arguments)
        return packed, bounds


def _kernel(name: str) -> vpp.Kernel:
    return kernel_beside(__file__, "pack_streams.cu", name)

"""Decoding chunks on a device. The host checks their headers, and the device does the rest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._kernel import HostCode, kernel_beside
from vppacc.codecs.codec import Codec, allocate
from vppacc.codecs.framings.plan import MOST_SPLITS, SHORTEST_SPLIT, SPLIT_BLOCKS, bitshuffle_block
from vppacc.codecs.shuffles import THREADS, unshuffle
from vppacc.codecs.stages import BAD_STREAM, Kind, Stage, error_for, table_of

VECTOR = 16
"""The kernels read this many bytes at once, so a source is a multiple of it."""

_HEADER = "layout header_size block_size blocked_bytes item_size shuffle streams"
_PART = "start end nbytes first_block end_block origin first_row"
CHUNK = np.dtype([(name, np.int64) for name in f"{_HEADER} {_PART}".split()])
"""See chunk.cuh."""

_HEADERS = HostCode(__file__, "headers.cpp")
_STORED_BLOCK = 64 << 10  # as in header.h
_TABLE_BYTES = 192  # for a stream: its rows, its status, and at worst a `CHUNK` of its own


class Framing:
    """That of one array's chunks, which each decode to `chunk_bytes`."""

    def __init__(self, stage: Stage, codec: Codec, chunk_bytes: int) -> None:
        self._stage, self._codec, self._chunk_bytes = stage, codec, chunk_bytes
        smallest, largest = _expected_sizes(stage, chunk_bytes)
        self._usual_stream = min(smallest, chunk_bytes, _STORED_BLOCK)
        self.block_size = min(largest, chunk_bytes)
        """The largest that the array's metadata leads one to expect."""

    def scratch_bytes(self, nbytes: int) -> int:
        """The most that `decode` allocates, for a target of this size."""
        may_shuffle = self._stage.kind in (Kind.BLOSC, Kind.BITSHUFFLE)
        return may_shuffle * nbytes + _TABLE_BYTES * (2 + nbytes // self._usual_stream)

    def read_headers(
        self, source: NDArray[np.uint8], entries: NDArray[Any], wanted: NDArray[np.int64]
    ) -> NDArray[Any]:
        """A `CHUNK` for each chunk, which lacks only its origin. Raises `Damage` and `Foreign`.

        Args:
            entries: For each, its `number`, its `offset` and `size` in `source`, and whether it
                has `skipped` the stage.
            wanted: For each, the start and the end of the decoded bytes that are wanted.
        """
        chunks, culprit = np.zeros(len(entries), CHUNK), np.zeros(1, np.int64)
        chunks["layout"] = np.where(entries["skipped"] & 1, Kind.STORED, self._stage.kind)
        chunks["start"], chunks["end"] = entries["offset"], entries["offset"] + entries["size"]
        framing = table_of([self._stage]), self._codec.most_expansion
        arguments = source, self._chunk_bytes, wanted, chunks, len(chunks), culprit
        if fault := _HEADERS.call("read_headers", *framing, *arguments):
            raise error_for(fault, entries["number"][culprit[0]])
        return chunks

    def decode(
        self, acc: vpp.VPP_ACC, source: Any, chunks: NDArray[Any], numbers: Any, target: Any
    ) -> None:
        """Decode the chunks, and wait for that. Raises `Damage`, with one of `numbers`."""
        counts = (chunks["end_block"] - chunks["first_block"]) * chunks["streams"]
        ends = counts.cumsum()
        chunks["first_row"] = ends - counts
        streams, blocks = acc.xp.empty((2, int(ends[-1]), 4), np.int64)
        arguments = source, acc.xp.asarray(chunks.view(np.int64)), streams, blocks
        kernel_beside(__file__, "list_streams.cu", "list_streams")(len(chunks), THREADS, arguments)

        largest_shuffled = int(chunks["block_size"].max(initial=0, where=chunks["shuffle"] > 0))
        decoded = allocate(acc, len(target)) if largest_shuffled else target
        sizes = self._codec.decode(acc, source, streams, decoded)
        if largest_shuffled:
            unshuffle(decoded, blocks, largest_shuffled, target)
        if (is_damaged := sizes != streams[:, 3]).any():
            row = is_damaged.tolist().index(True)
            raise error_for(BAD_STREAM, numbers[ends.searchsorted(row, "right")])


def decoded_ranges(chunks: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The start and the end of the bytes that the wanted blocks of each chunk decode to."""
    size, blocked = chunks["block_size"], chunks["blocked_bytes"]
    has_rest = (chunks["end_block"] - 1) * size >= blocked
    ends = np.where(has_rest, chunks["nbytes"], np.minimum(chunks["end_block"] * size, blocked))
    return np.minimum(chunks["first_block"] * size, blocked), ends


def _expected_sizes(stage: Stage, chunk_bytes: int) -> tuple[int, int]:
    """That of the smallest stream, and that of the largest block."""
    if stage.kind == Kind.BLOSC:
        least, most = SPLIT_BLOCKS
        least = min(stage.block_size or least, chunk_bytes)
        return max(least // MOST_SPLITS, min(least, SHORTEST_SPLIT)), max(stage.block_size, most)
    default = bitshuffle_block(stage.item_size) if stage.kind == Kind.BITSHUFFLE else chunk_bytes
    return (stage.block_size or default,) * 2

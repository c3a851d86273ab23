"""Decoding chunks on a device. The host checks their headers, and the device does the rest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._kernel import HostCode, kernel_beside
from vppacc.codecs.codec import Codec, allocate
from vppacc.codecs.framings.plan import MOST_SPLITS, SHORTEST_SPLIT, SPLIT_BLOCKS, bitshuffle_block
from vppacc.codecs.shuffles import THREADS, Shuffle, unshuffle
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
_USUAL_IN_BLOSC = 256 << 10
_STREAMS_OF_A_CARD = 4096


class ForHost(Exception):
    """A chunk has a stream that the device does not decode, which may yet be sound."""


class Framing:
    """That of one array's chunks, which each decode to `chunk_bytes`.

    Args:
        shuffled_by: The item size of a shuffle of bytes that came before a bare codec, or 0.
    """

    def __init__(self, stage: Stage, codec: Codec, chunk_bytes: int, shuffled_by: int = 0) -> None:
        self._stage, self.codec, self._chunk_bytes = stage, codec, chunk_bytes
        self._shuffled_by = shuffled_by
        sizes = _expected_sizes(stage, chunk_bytes)
        smallest, usual, largest = (min(size, chunk_bytes) for size in sizes)
        self._smallest_stream = min(smallest, _STORED_BLOCK)
        self.block_size = largest
        """The largest that the array's metadata leads one to expect."""
        self.fewest_chunks = -(-codec.fewest_streams(usual) // -(-chunk_bytes // usual))
        """So many must be decoded at once for a GPU to be quicker than the host."""
        self.filling_bytes = _STREAMS_OF_A_CARD * usual
        """So many must be decoded at once to fill a large GPU."""

    def scratch_bytes(self, nbytes: int) -> int:
        """The most that `Decoding` allocates, for a target of this size."""
        may_shuffle = self._stage.kind in (Kind.BLOSC, Kind.BITSHUFFLE) or self._shuffled_by > 0
        streams = 2 + nbytes // self._smallest_stream
        tables = _TABLE_BYTES * streams
        return may_shuffle * nbytes + tables + self.codec.scratch_bytes(nbytes, streams)

    def read_headers(
        self, source: NDArray[np.uint8], entries: NDArray[Any], wanted: NDArray[np.int64]
    ) -> NDArray[Any]:
        """A `CHUNK` for each chunk, which lacks only its origin. Raises `Damage` and `Foreign`.

        Args:
            entries: For each, its `number`, its `offset` and `size` in `source`, and whether it
                has `skipped` each stage.
            wanted: For each, the start and the end of the decoded bytes that are wanted.
        """
        chunks, culprit = np.zeros(len(entries), CHUNK), np.zeros(1, np.int64)
        skipped = entries["skipped"]
        is_stored = skipped & (2 if self._shuffled_by else 1)
        chunks["layout"] = np.where(is_stored, Kind.STORED, self._stage.kind)
        chunks["start"], chunks["end"] = entries["offset"], entries["offset"] + entries["size"]
        framing = table_of([self._stage]), self.codec.most_expansion
        arguments = source, self._chunk_bytes, wanted, chunks, len(chunks), culprit
        if fault := _HEADERS.call("read_headers", *framing, *arguments):
            raise error_for(fault, entries["number"][culprit[0]])
        if self._shuffled_by:  # It spans the chunk, which is therefore one block.
            chunks[["block_size", "first_block", "end_block"]] = self._chunk_bytes, 0, 1
            chunks["item_size"] = self._shuffled_by
            chunks["shuffle"] = np.where(skipped & 1, Shuffle.NONE, Shuffle.BY_BYTES)
        return chunks


class Decoding:
    """Some chunks, decoded in any number of waves. The host waits only for the verdict."""

    def __init__(
        self, framing: Framing, acc: vpp.VPP_ACC, source: Any, chunks: NDArray[Any]
    ) -> None:
        self._codec, self._acc, self._source, self._chunks = framing.codec, acc, source, chunks
        self._verdict = acc.xp.zeros(2, np.uint64)

    def decode(self, wave: slice, target: Any) -> None:
        """What `target` then holds is not to be used until `require_sound` has returned."""
        acc, source, chunks = self._acc, self._source, self._chunks[wave]
        counts = (chunks["end_block"] - chunks["first_block"]) * chunks["streams"]
        ends = counts.cumsum()
        chunks["first_row"] = ends - counts
        streams, blocks = acc.xp.empty((2, int(ends[-1]), 4), np.int64)
        table = acc.xp.asarray(chunks.view(np.int64))
        _launch("list_streams", len(chunks), source, table, streams, blocks)

        largest_shuffled = int(chunks["block_size"].max(initial=0, where=chunks["shuffle"] > 0))
        decoded = allocate(acc, len(target)) if largest_shuffled else target
        statuses = self._codec.decode(acc, source, streams, decoded)
        if largest_shuffled:
            unshuffle(decoded, blocks, largest_shuffled, target)
        remaining = len(self._chunks) - wave.start
        _launch("check_streams", len(chunks), table, remaining, streams, statuses, self._verdict)

    def require_sound(self, numbers: NDArray[np.int64]) -> None:
        """Wait for all waves. Raises `Damage`, with one of the chunks' `numbers`, or `ForHost`."""
        damaged, for_host = self._verdict.tolist()
        if damaged:
            raise error_for(BAD_STREAM, numbers[-damaged])
        if for_host:
            raise ForHost


def _launch(name: str, chunks: int, *arguments: Any) -> None:
    kernel_beside(__file__, f"{name}.cu", name)(chunks, THREADS, arguments)


def decoded_ranges(chunks: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The start and the end of the bytes that the wanted blocks of each chunk decode to."""
    size, blocked = chunks["block_size"], chunks["blocked_bytes"]
    has_rest = (chunks["end_block"] - 1) * size >= blocked
    ends = np.where(has_rest, chunks["nbytes"], np.minimum(chunks["end_block"] * size, blocked))
    return np.minimum(chunks["first_block"] * size, blocked), ends


def _expected_sizes(stage: Stage, chunk_bytes: int) -> tuple[int, int, int]:
    """That of the smallest stream, that of a usual one, and that of the largest block."""
    if stage.kind == Kind.BLOSC:
        least, most = SPLIT_BLOCKS
        least = min(stage.block_size or least, chunk_bytes)
        smallest = max(least // MOST_SPLITS, min(least, SHORTEST_SPLIT))
        return smallest, stage.block_size or _USUAL_IN_BLOSC, max(stage.block_size, most)
    default = bitshuffle_block(stage.item_size) if stage.kind == Kind.BITSHUFFLE else chunk_bytes
    return (stage.block_size or default,) * 3

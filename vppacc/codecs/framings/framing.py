"""Decoding chunks on a device. The host checks their headers, and the device does the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._kernel import HostCode, kernel_beside
from vppacc.codecs.codec import FOR_HOST, Codec, allocate, to_host
from vppacc.codecs.framings.plan import MOST_SPLITS, SHORTEST_SPLIT, SPLIT_BLOCKS, bitshuffle_block
from vppacc.codecs.shuffles import THREADS, unshuffle
from vppacc.codecs.stages import BAD_STREAM, Kind, Stage, error_for, table_of

VECTOR = 16
"""The kernels read this many bytes at once, so a source is a multiple of it."""

# The columns of a `Chunk` in chunk.cuh, and of a `Summary` in headers.cpp.
_CHUNK_COLUMNS, _ORIGIN = 14, 12
_SUMMARY_COLUMNS, _FIRST_ROW, _END_ROW, _SHUFFLED_BLOCK = 5, 2, 3, 4

_HEADERS = HostCode(__file__, "headers.cpp")
_STORED_BLOCK = 64 << 10  # as in header.h
_TABLE_BYTES = 192  # for a stream: its rows, its status, and at worst a `Chunk` of its own
_USUAL_IN_BLOSC = 256 << 10
_STREAMS_OF_A_CARD = 16384  # a few for each warp that it holds, so that its last ones matter little


class ForHost(Exception):
    """A chunk has a stream that the device does not decode, which may yet be sound."""


class Framing:
    """That of one array's chunks, which each decode to `chunk_bytes`.

    Args:
        stages: One that has the codec. If that is bare, a shuffle of bytes may come before it.
    """

    def __init__(self, stages: Sequence[Stage], codec: Codec, chunk_bytes: int) -> None:
        self.stages, self.codec, self.chunk_bytes = stages, codec, chunk_bytes
        sizes = _expected_sizes(stages[-1], chunk_bytes)
        smallest, usual, largest = (min(size, chunk_bytes) for size in sizes)
        self._smallest_stream = min(smallest, _STORED_BLOCK)
        self.block_size = largest
        """The largest that the array's metadata leads one to expect."""
        self.fewest_chunks = -(-codec.fewest_streams(usual) // -(-chunk_bytes // usual))
        """So many must be decoded at once for a GPU to be quicker than the host."""
        self.filling_bytes = _STREAMS_OF_A_CARD * usual
        """So many must be decoded at once to fill a large GPU."""

    def status_bytes(self, nbytes: int) -> int:
        """Those of the statuses of the streams that decode to so many."""
        return 8 * self._most_streams(nbytes)

    def scratch_bytes(self, nbytes: int) -> int:
        """The most that `Decoding` allocates, for a target of this size."""
        may_shuffle = self.stages[0].kind in (Kind.BLOSC, Kind.BITSHUFFLE, Kind.SHUFFLE)
        streams = self._most_streams(nbytes)
        tables = _TABLE_BYTES * streams
        return may_shuffle * nbytes + tables + self.codec.scratch_bytes(nbytes, streams)

    def _most_streams(self, nbytes: int) -> int:
        return 2 + nbytes // self._smallest_stream


class Decoding:
    """Some chunks, which are decoded in any number of waves. The host waits once, after them all.

    Making one checks the chunks' headers, which raises `Damage` and `Foreign`.

    Args:
        entries: For each, its `number`, its `offset` and `size` in `source`, and which stages it
            has `skipped`.
        wanted: For each number, the start and the end of the decoded bytes that are wanted.
    """

    def __init__(
        self,
        framing: Framing,
        source: NDArray[np.uint8],
        entries: NDArray[Any],
        wanted: NDArray[np.int64],
    ) -> None:
        self._codec, self._numbers, count = framing.codec, entries["number"], len(entries)
        self._chunks = np.empty((count, _CHUNK_COLUMNS), np.int64)
        self._summaries = np.empty((count, _SUMMARY_COLUMNS), np.int64)
        self._statuses: list[Any] = []
        stages = table_of(framing.stages), len(framing.stages) - 1
        given = self._codec.most_expansion, framing.chunk_bytes, source, entries, count, wanted
        found = self._chunks, self._summaries, (culprit := np.zeros(1, np.int64))
        if fault := _HEADERS.call("read_headers", *stages, *given, *found):
            raise error_for(fault, self._numbers[culprit[0]])

    @property
    def ranges(self) -> NDArray[np.int64]:
        """For each chunk, the start and the end of the bytes that its wanted blocks decode to."""
        return self._summaries[:, :2]

    @property
    def origins(self) -> NDArray[np.int64]:
        """Where in its target each would begin. Until they are set, the chunks go by number."""
        return self._chunks[:, _ORIGIN]

    def decode(self, acc: vpp.VPP_ACC, source: Any, wave: slice, target: Any) -> None:
        """Waves come in order. No kernel may rely on `target` before `require_sound` returns."""
        chunks, summaries = self._chunks[wave], self._summaries[wave]
        tables = acc.xp.empty((2, summaries[-1, _END_ROW] - summaries[0, _FIRST_ROW], 4), np.int64)
        streams, blocks = tables[0], tables[1]
        arguments = source, acc.xp.asarray(chunks), streams, blocks
        kernel_beside(__file__, "list_streams.cu", "list_streams")(len(chunks), THREADS, arguments)

        largest_shuffled = int(summaries[:, _SHUFFLED_BLOCK].max())
        decoded = allocate(acc, len(target)) if largest_shuffled else target
        self._statuses.append(self._codec.decode(acc, source, streams, decoded))
        if largest_shuffled:
            unshuffle(decoded, blocks, largest_shuffled, target)

    def require_sound(self, xp: Any) -> None:
        """Wait for all waves. Raises `Damage` and `ForHost`."""
        waves, self._statuses = self._statuses, []
        if not waves:
            return
        statuses = to_host(xp.concatenate(waves) if len(waves) > 1 else waves[0])
        # No stream gives more than its room, so their sum is right only if each of them is.
        sizes = np.add.reduceat(statuses, self._summaries[:, _FIRST_ROW])
        if (is_short := sizes != self.ranges[:, 1] - self.ranges[:, 0]).any():
            if FOR_HOST in statuses:
                raise ForHost
            raise error_for(BAD_STREAM, self._numbers[is_short.argmax()])


def _expected_sizes(stage: Stage, chunk_bytes: int) -> tuple[int, int, int]:
    """That of the smallest stream, that of a usual one, and that of the largest block."""
    if stage.kind == Kind.BLOSC:
        least, most = SPLIT_BLOCKS
        least = min(stage.block_size or least, chunk_bytes)
        smallest = max(least // MOST_SPLITS, min(least, SHORTEST_SPLIT))
        return smallest, stage.block_size or _USUAL_IN_BLOSC, max(stage.block_size, most)
    default = bitshuffle_block(stage.item_size) if stage.kind == Kind.BITSHUFFLE else chunk_bytes
    return (stage.block_size or default,) * 3

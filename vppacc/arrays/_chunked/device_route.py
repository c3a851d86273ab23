"""Chunks that cross the link compressed, and are decoded on the job's device.

Their framing decodes them, and the wanted items are then put in their places. Only those blocks of
a chunk are decoded that hold such items. Here a block is always part of a chunk, and the array
that is being made is the output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._chunked.coding import Coding
from vppacc.arrays._chunked.cover import Cover
from vppacc.arrays._chunked.holders import ENTRY, InMemory, Located, end_to_end
from vppacc.arrays._chunked.host_route import HostReading
from vppacc.arrays._source import Reading
from vppacc.codecs.codec import allocate
from vppacc.codecs.framings.framing import VECTOR, Decoding, ForHost, Framing, decoded_ranges

# Chunks that need placing are decoded in waves. A GPU wants many streams in a launch, so a wave may
# be a little larger than the output. It is no larger than that, since a tile with a halo touches
# chunks of many times its own size, and every block on its way keeps room for a wave.
_WAVE_PER_OUTPUT = 1.25
_SMALLEST_WAVE = 2 << 20
_LARGEST_WAVE = 256 << 20
_MOST_SCRATCH = 4 * _LARGEST_WAVE  # Whole chunks that would need more go in waves too.


class _CompressedReading(Reading):
    """The chunks are located now, since their sizes decide how much is uploaded."""

    def __init__(self, coding: Coding, cover: Cover, located: Sequence[Located]) -> None:
        self._coding, self._cover, self._located = coding, cover, located
        self._entries = end_to_end(np.concatenate([np.empty(0, ENTRY), *(e for _, e in located)]))
        nbytes = int(self._entries["size"].sum())
        self.nbytes = nbytes + -nbytes % VECTOR

    def load(self, memory: NDArray[np.uint8]) -> None:
        for holder, entries in self._located:
            holder.read(entries, memory)
            memory = memory[entries["size"].sum() :]
        memory[...] = 0

    def _decode_on_host(self, data: NDArray[np.uint8], output: NDArray[np.uint8]) -> None:
        located = Located(InMemory(data), self._entries)
        HostReading(self._coding, self._cover, lambda: [located]).load(output)


class CpuReading(_CompressedReading):
    """The host's decoders run in the job, so that the blocks that wait for one stay small."""

    def __init__(self, coding: Coding, cover: Cover, located: Sequence[Located]) -> None:
        super().__init__(coding, cover, located)
        self.unpacked_nbytes = cover.nbytes

    def unpack(self, data: Any, acc: Any) -> Any:
        self._decode_on_host(data, output := allocate(acc, self._cover.nbytes))
        return output


class DeviceReading(_CompressedReading):
    def __init__(
        self, framing: Framing, coding: Coding, cover: Cover, located: Sequence[Located]
    ) -> None:
        super().__init__(coding, cover, located)
        self._framing = framing
        self._has_all = len(self._entries) == len(cover.chunks)
        is_in_place = self._has_all and cover.is_whole_chunks and coding.stored == coding.native
        scratch = framing.scratch_bytes(cover.nbytes)
        self._is_direct = is_in_place and scratch <= _MOST_SCRATCH
        if self._is_direct:
            self.unpacked_nbytes = cover.nbytes + scratch
            return
        spans = cover.spans[:, 1] - cover.spans[:, 0]
        rooms = 2 * VECTOR + np.minimum(spans + 2 * framing.block_size, coding.chunk_bytes)
        wanted = min(max(_SMALLEST_WAVE, int(_WAVE_PER_OUTPUT * cover.nbytes)), _LARGEST_WAVE)
        self._wave_bytes = wave = min(int(rooms.sum()), max(wanted, int(rooms.max())))
        tables = cover.boxes.nbytes + cover.owners.nbytes
        self.unpacked_nbytes = cover.nbytes + wave + framing.scratch_bytes(wave) + tables

    def load(self, memory: NDArray[np.uint8]) -> None:
        super().load(memory)
        wanted = self._cover.spans[self._entries["number"]]
        self._chunks = self._framing.read_headers(memory, self._entries, wanted)

    def unpack(self, data: Any, acc: Any) -> Any:
        """It waits for the stream, so that no kernel sees damaged data."""
        output = allocate(acc, self._cover.nbytes)
        decoding = Decoding(self._framing, acc, data, self._chunks)
        self._decode(decoding, acc, output)
        try:
            decoding.require_sound(self._entries["number"])
        except ForHost:
            items = np.empty(self._cover.nbytes, np.uint8)
            self._decode_on_host(data if acc.xp is np else data.get(), items)
            return acc.xp.asarray(items)
        return output

    def _decode(self, decoding: Decoding, acc: Any, output: Any) -> None:
        chunks, numbers = self._chunks, self._entries["number"]
        if self._is_direct:
            chunks["origin"] = numbers * self._coding.chunk_bytes
            decoding.decode(slice(0, len(chunks)), output)
            return
        if not self._has_all:
            self._fill(acc.xp, output)
        for wave, nbytes in self._waves():
            decoding.decode(wave, decoded := allocate(acc, nbytes))
            boxes = self._boxes_in(numbers[wave], chunks["origin"][wave])
            self._coding.place(acc.xp, decoded, self._cover, boxes, output)
            del decoded

    def _fill(self, xp: Any, output: Any) -> None:
        item = self._coding.filled(1, self._coding.native)
        words = item.view(f"u{math.gcd(len(item), 8)}")
        output.view(words.dtype).reshape(-1, len(words))[...] = xp.asarray(words)

    def _waves(self) -> Iterator[tuple[slice, int]]:
        """The chunks in each, which are given their origins in it, and the bytes that they take."""
        starts, ends = decoded_ranges(self._chunks)
        starts -= starts % VECTOR  # so that the items are aligned
        rooms = ends - starts + -ends % VECTOR
        places = np.append(0, rooms.cumsum())
        first = 0
        while first < len(rooms):
            fitting = int(places.searchsorted(places[first] + self._wave_bytes, "right")) - 1
            wave = slice(first, max(fitting, first + 1))
            self._chunks["origin"][wave] = places[wave] - places[first] - starts[wave]
            yield wave, int(places[wave.stop] - places[first])
            first = wave.stop

    def _boxes_in(self, numbers: NDArray[np.int64], origins: NDArray[np.int64]) -> Any:
        """Those of some chunks, with their offsets in the wave."""
        firsts = self._cover.owners.searchsorted(numbers)
        counts = self._cover.owners.searchsorted(numbers, "right") - firsts
        rows = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
        boxes = self._cover.boxes[rows]
        boxes[:, 0] += origins.repeat(counts)
        return boxes

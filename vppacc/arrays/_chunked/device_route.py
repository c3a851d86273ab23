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
from vppacc.arrays._chunked.holders import InMemory, Located, all_entries, end_to_end
from vppacc.arrays._chunked.host_route import HostReading
from vppacc.arrays._source import Reading
from vppacc.codecs.codec import allocate, to_host
from vppacc.codecs.framings.framing import VECTOR, Decoding, ForHost, Framing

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
        self._entries = end_to_end(all_entries(located))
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
        least = max(_SMALLEST_WAVE, int(rooms[: framing.fewest_chunks].sum()))
        wanted = min(max(least, int(_WAVE_PER_OUTPUT * cover.nbytes)), _LARGEST_WAVE)
        self._wave_bytes = wave = min(int(rooms.sum()), max(wanted, int(rooms.max())))
        tables = cover.boxes.nbytes + cover.owners.nbytes
        tables += 2 * framing.status_bytes(int(rooms.sum()))  # All waves keep theirs to the end.
        self.unpacked_nbytes = cover.nbytes + wave + framing.scratch_bytes(wave) + tables

    def load(self, memory: NDArray[np.uint8]) -> None:
        super().load(memory)
        self._decoding = Decoding(self._framing, memory, self._entries, self._cover.spans)

    def unpack(self, data: Any, acc: Any) -> Any:
        """It waits for the stream, so that no kernel sees damaged data."""
        output = allocate(acc, self._cover.nbytes)
        if self._is_direct:
            self._decoding.decode(acc, data, slice(None), output)
        else:
            self._decode_and_place(acc, data, output)
        try:
            self._decoding.require_sound(acc.xp)
        except ForHost:
            del output
            items = np.empty(self._cover.nbytes, np.uint8)
            self._decode_on_host(to_host(data), items)
            return acc.xp.asarray(items)
        return output

    def _decode_and_place(self, acc: Any, data: Any, output: Any) -> None:
        if not self._has_all:
            self._fill(acc.xp, output)
        for wave, nbytes in self._waves():
            self._decoding.decode(acc, data, wave, decoded := allocate(acc, nbytes))
            boxes = self._boxes_in(self._entries["number"][wave], self._decoding.origins[wave])
            self._coding.place(acc.xp, decoded, self._cover, boxes, output)
            del decoded

    def _fill(self, xp: Any, output: Any) -> None:
        item = self._coding.filled(1, self._coding.native)
        words = item.view(f"u{math.gcd(len(item), 8)}")
        output.view(words.dtype).reshape(-1, len(words))[...] = xp.asarray(words)

    def _waves(self) -> Iterator[tuple[slice, int]]:
        """The chunks in each, which are given their origins in it, and the bytes that they take."""
        starts, ends = self._decoding.ranges.T
        starts = starts - starts % VECTOR  # so that the items are aligned
        rooms = ends - starts + -ends % VECTOR
        places = np.append(0, rooms.cumsum())
        first = 0
        while first < len(rooms):
            fitting = int(places.searchsorted(places[first] + self._wave_bytes, "right")) - 1
            wave = slice(first, max(fitting, first + 1))
            self._decoding.origins[wave] = places[wave] - places[first] - starts[wave]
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

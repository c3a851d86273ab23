"""From uploaded chunks to a kernel's argument, on the job's device.

The steps are to list the chunks' streams, decode them, unshuffle each block, and put the wanted
items in their places. Only those blocks of a chunk are decoded that hold such items. Here and in
the kernels, a block is always part of a chunk, and the array that is being made is the output.
"""

from __future__ import annotations

import bisect
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

import vppacc as vpp
from vppacc.arrays._cover import Box, Cover
from vppacc.arrays._headers import LARGEST_STREAM, Header
from vppacc.filters import lz4

VECTOR = 16
"""The kernels read this many bytes at once, so the upload is a multiple of it."""

_THREADS = 256
_BYTES_PER_THREAD_BLOCK = 16 << 10
_MOST_SHARERS = 1024  # thread blocks that work on one block or box
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}

# Chunks that need placing are decoded in waves of about this many bytes. A GPU wants many streams
# in a launch, and a CPU wants what it has just written to be still in its cache.
_GPU_WAVE = 256 << 20
_CPU_WAVE = 4 << 20

_choosing = threading.Lock()  # or every compute unit would compile a kernel of its own


class Uploaded(NamedTuple):
    """A chunk among the uploaded bytes."""

    number: int
    """Its position in `Cover.chunks`."""
    start: int
    size: int
    header: Header


class Undecodable(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class _Part(NamedTuple):
    """The blocks of a chunk that are decoded."""

    chunk: Uploaded
    first_block: int
    end_block: int
    origin: int
    """Where the chunk's first byte goes, or would go. It may be negative."""


def scratch_bytes(cover: Cover, output_bytes: int, chunk_bytes: int) -> int:
    """About the most that decoding needs besides the output, on any device."""
    if cover.is_whole_chunks:
        return output_bytes
    spans = [min(end - start + 2 * LARGEST_STREAM, chunk_bytes) for start, end in cover.spans()]
    return 2 * min(sum(spans), max(_GPU_WAVE, *spans))


class Decoder:
    def __init__(
        self, acc: Any, data: Any, cover: Cover, chunk_bytes: int, stored: np.dtype[Any]
    ) -> None:
        self._acc = acc
        self._xp = acc.xp
        self._on_cpu = acc.device.kind == "cpu"
        self._data = data
        self._cover = cover
        self._chunk_bytes = chunk_bytes
        self._stored = stored
        self._native = stored.newbyteorder("=")

    def decode(self, chunks: list[Uploaded], nbytes: int, fill: Any) -> Any:
        """The output's bytes. It waits for the stream, so that no kernel sees damaged data."""
        output, chunk_bytes = self._allocate(nbytes), self._chunk_bytes
        if len(chunks) < len(self._cover.chunks):
            self._fill(output, fill)
            is_direct = False
        else:
            is_direct = self._cover.is_whole_chunks and self._stored == self._native
        if is_direct:
            parts = [
                _Part(chunk, 0, chunk.header.block_of(chunk_bytes - 1) + 1, number * chunk_bytes)
                for number, chunk in enumerate(chunks)
            ]
            self._decode(parts, output)
            return output
        boxes = self._cover.boxes()
        for parts, wave_bytes in self._waves(chunks):
            self._decode(parts, decoded := self._allocate(wave_bytes))
            moved = [
                Box(part.origin + source, place, counts)
                for part in parts
                for source, place, counts in boxes[part.chunk.number]
            ]
            (self._place_on_cpu if self._on_cpu else self._place)(decoded, moved, output)
            del decoded
        return output

    def _allocate(self, nbytes: int) -> Any:
        if self._xp is np:  # the device's cache spares the system clearing new pages every time
            return self._acc.device.allocate(nbytes).array
        return self._xp.empty(nbytes, np.uint8)

    def _fill(self, output: Any, value: Any) -> None:
        item = np.zeros(1, self._native)
        if value is not None:
            item[0] = value
        words = item.view(f"u{math.gcd(item.itemsize, 8)}")
        output.view(words.dtype).reshape(-1, len(words))[...] = self._xp.asarray(words)

    def _waves(self, chunks: list[Uploaded]) -> Iterator[tuple[list[_Part], int]]:
        spans, limit = list(self._cover.spans()), _CPU_WAVE if self._on_cpu else _GPU_WAVE
        parts: list[_Part] = []
        used = 0
        for chunk in chunks:
            header, (start, end) = chunk.header, spans[chunk.number]
            first, last = header.block_of(start), header.block_of(end - 1)
            start = header.start_of(first)
            end = header.start_of(last + 1) if end <= header.blocked_bytes else self._chunk_bytes
            if parts and used + end - start > limit:
                yield parts, used
                parts, used = [], 0
            origin = used - start + (start - used) % VECTOR  # so that its items are aligned
            parts.append(_Part(chunk, first, last + 1, origin))
            used = origin + end
        if parts:
            yield parts, used

    def _decode(self, parts: list[_Part], target: Any) -> None:
        xp, table, first_rows, rows = self._xp, [], [], 0
        for (_, start, size, header), first, end, origin in parts:
            # In the order of the fields of `Chunk`, in chunks.cuh.
            table.append(
                (*header, start, start + size, self._chunk_bytes, first, end, origin, rows)
            )
            first_rows.append(rows)
            rows += (end - first) * header.streams
        streams, blocks = xp.empty((2, rows, 4), np.int64)
        arguments = self._data, xp.asarray(np.array(table, np.int64)), streams, blocks
        _kernel("list_streams.cu")(len(parts), 1 if self._on_cpu else _THREADS, arguments)

        headers = [part.chunk.header for part in parts]
        largest_shuffled = max(header.block_size * bool(header.shuffle) for header in headers)
        if not largest_shuffled:
            sizes = lz4.decompress_bare_blocks(self._acc, self._data, streams, target)
        elif self._on_cpu:
            sizes = self._decode_shuffled_on_cpu(streams, blocks, largest_shuffled, target)
        else:
            shuffled = self._allocate(len(target))
            sizes = lz4.decompress_bare_blocks(self._acc, self._data, streams, shuffled)
            grid = rows, _sharers(largest_shuffled)
            _kernel("unshuffle.cu")(grid, _THREADS, (shuffled, blocks, target))
        if (is_damaged := sizes != streams[:, 3]).any():
            row = is_damaged.tolist().index(True)
            raise Undecodable(parts[bisect.bisect(first_rows, row) - 1].chunk.number)

    def _decode_shuffled_on_cpu(self, streams: Any, blocks: Any, largest: int, target: Any) -> Any:
        """In place, and a stretch at a time, so that memory is crossed only once."""
        unshuffle, spare = _kernel("unshuffle.cpp"), np.empty(largest, np.uint8)
        step, sizes = max(1, len(streams) * _CPU_WAVE // len(target)), []
        for first in range(0, len(streams), step):
            rows = slice(first, first + step)
            sizes.append(lz4.decompress_bare_blocks(self._acc, self._data, streams[rows], target))
            unshuffle(1, 1, (target, blocks[rows], len(sizes[-1]), spare))
        return np.concatenate(sizes)

    def _place(self, decoded: Any, boxes: Sequence[Box], output: Any) -> None:
        """An item is moved as a few words, which are one more axis of its box."""
        itemsize, swaps = self._stored.itemsize, self._stored != self._native
        word = self._stored.alignment if swaps else math.gcd(itemsize, 8)
        strides = zip(self._cover.box_strides, self._cover.output_strides, strict=True)
        axes = self._xp.asarray(np.array([*strides, (word, word)], np.int64))
        rows = [(source, place, *counts, itemsize // word) for source, place, counts in boxes]
        table = np.array(rows, np.int64)
        grid = len(boxes), _sharers(int(table[:, 2:].prod(axis=1).max()) * word)
        arguments = decoded, self._xp.asarray(table), axes, len(axes), swaps, output
        _kernel("place.cu", f"<{_WORDS[word]}>")(grid, _THREADS, arguments)

    def _place_on_cpu(self, decoded: Any, boxes: Sequence[Box], output: Any) -> None:
        cover = self._cover
        for source, place, counts in boxes:
            items: Any = np.ndarray(counts, self._stored, decoded, source, cover.box_strides)
            np.ndarray(counts, self._native, output, place, cover.output_strides)[...] = items


def _sharers(nbytes: int) -> int:
    return min(-(-nbytes // _BYTES_PER_THREAD_BLOCK), _MOST_SHARERS)


def _kernel(file: str, instance: str = "") -> vpp.Kernel:
    with _choosing:
        return _cached_kernel(file, instance)


@functools.cache
def _cached_kernel(file: str, instance: str) -> vpp.Kernel:
    folder = resources.files(__package__)
    source = "".join(folder.joinpath(name).read_text() for name in ("chunks.cuh", file))
    options = [f"-DUNCOMPRESSED={lz4.UNCOMPRESSED}ll"]
    return vpp.Kernel(source, file.partition(".")[0] + instance, options=options)

"""Zarr arrays and filtered HDF5 datasets as targets. A chunk is written once it is whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc._threads.sharing import share_out
from vppacc.arrays._boxes import Box, cells_in, rounded_out, shares_of, slices_of
from vppacc.arrays._chunked.sink import Sink
from vppacc.arrays._handle import Handle
from vppacc.arrays._outputs.converting import converted
from vppacc.arrays._outputs.leftovers import Leftovers
from vppacc.arrays._outputs.targets import ArrayTarget, Encoded, Kind, Packed
from vppacc.arrays._selection import Shape
from vppacc.codecs.encoder import Encoder

_WAVE = 2 << 20  # enough that Python's share does not show, and little enough to stay in a cache


class Spare(NamedTuple):
    """Where the parts of unfinished chunks wait: see `Leftovers`."""

    room: int
    folder: str | None


class GatheringTarget(ArrayTarget):
    """Its library encodes. That would rewrite a shard for each chunk, so it gets whole shards."""

    def __init__(self, handle: Handle, chunks: Shape, files: Shape, spare: Spare) -> None:
        super().__init__(handle)
        self.chunks, self.files = chunks, files
        assert self.shape is not None and self.dtype is not None
        self._leftovers = Leftovers(self.shape, self.dtype, self._cell, *spare)

    @property
    def _cell(self) -> Shape:
        return self.files

    def write(self, place: Box, items: Any) -> None:
        for box, whole in self._leftovers.completed_by(place, items):
            self._write_whole(box, whole)

    def _write_whole(self, box: Box, items: NDArray[Any]) -> None:
        super().write(box, items)

    def close(self) -> None:
        self._leftovers.close()


class EncodingTarget(GatheringTarget):
    """We encode: on the device as far as it can, and the rest on all the host's idle cores."""

    shape: Shape
    dtype: np.dtype[Any]

    def __init__(
        self, handle: Handle, chunks: Shape, files: Shape, spare: Spare, sink: Sink, by: Encoder
    ) -> None:
        super().__init__(handle, chunks, files, spare)
        self._sink, self._encoder = sink, by
        self._chunk_bytes = math.prod(chunks) * self.dtype.itemsize

    @property
    def _cell(self) -> Shape:
        return self.chunks

    def room_for(self, kind: Kind, place: Box, nbytes: int, is_on_device: bool) -> int:
        count = self._count(place)
        if is_on_device and self._is_for_device(kind, place):
            return nbytes + count * self._chunk_bytes + self._encoder.device_bytes(count)
        is_encoded = self._is_whole(place)  # and then the chunks take the result's place
        return max(nbytes, is_encoded * count * self._encoder.most_stored)

    def _count(self, place: Box) -> int:
        return math.prod(-(-len(n) // size) for n, size in zip(place, self.chunks, strict=True))

    def _is_whole(self, place: Box) -> bool:
        return place == rounded_out(place, self.chunks, self.shape)

    def _is_for_device(self, kind: Kind, place: Box) -> bool:
        return (
            self._encoder.starts_on_device
            and self._is_whole(place)
            and all(map(_is_plain_number, (kind.dtype, self.dtype, self._sink.encoding.dtype)))
        )

    def pack(self, kind: Kind, place: Box, items: Any, acc: Any) -> Packed | None:
        if not self._is_for_device(kind, place):
            return None
        chunks = self._in_chunks(acc.xp, converted(items, self.dtype))
        return Packed(self._encoder.start(acc, chunks))

    def encode(self, place: Box, items: Any) -> Encoded | None:
        if isinstance(items, Packed):
            numbers = range(self._count(place))
            step = max(1, _WAVE // self._chunk_bytes)
            waves = [numbers[first : first + step] for first in numbers[::step]]
            return _in_waves(partial(self._encoder.finish, items.parts), waves)
        return self._encoded(place, self.prepare(items)) if self._is_whole(place) else None

    def _encoded(self, box: Box, items: NDArray[Any]) -> Encoded:
        def encode(wave: Box) -> list[NDArray[np.uint8]]:
            return self._encoder.encode(self._in_chunks(np, items[slices_of(wave, box)]))

        return _in_waves(encode, [*shares_of(box, self.chunks, _WAVE // items.itemsize)])

    def write(self, place: Box, items: Any) -> None:
        if isinstance(items, Encoded):
            self._sink.write(cells_in(place, self.chunks), items.parts)
        else:
            super().write(place, items)

    def _write_whole(self, box: Box, items: NDArray[Any]) -> None:
        self.write(box, self._encoded(box, items))

    def _in_chunks(self, xp: Any, items: Any) -> Any:
        """A row of bytes for each chunk. Those at the array's edges are filled up."""
        _, stored, fill, order = self._sink.encoding
        rank, sizes = len(self.chunks), self.chunks
        counts = [-(-length // size) for length, size in zip(items.shape, sizes, strict=True)]
        if (shape := tuple(map(int.__mul__, counts, sizes))) != items.shape:
            items, unpadded = xp.zeros(shape, stored), items
            if fill is not None:
                items[...] = fill
            items[tuple(map(slice, unpadded.shape))] = unpadded
        split = items.reshape(
            [length for pair in zip(counts, sizes, strict=True) for length in pair]
        )
        axes = *range(0, 2 * rank, 2), *(2 * axis + 1 for axis in order or range(rank))
        chunks = xp.ascontiguousarray(split.transpose(axes), stored)
        return chunks.reshape(math.prod(counts), -1).view(np.uint8)

    def close(self) -> None:
        super().close()
        self._sink.close()


def _in_waves(encode: Callable[[Any], list[NDArray[np.uint8]]], waves: Sequence[Any]) -> Encoded:
    """On the idle cores. The chunks keep their order, so that a shard's bytes do not vary."""
    stored: dict[int, list[NDArray[np.uint8]]] = {}

    def note(numbered: tuple[int, Any]) -> None:
        stored[numbered[0]] = encode(numbered[1])

    share_out(note, enumerate(waves), len(waves))
    return Encoded(tuple(chunk for number in range(len(waves)) for chunk in stored[number]))


def _is_plain_number(dtype: np.dtype[Any]) -> bool:
    """Whether CuPy can compute with it."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQefdFD"

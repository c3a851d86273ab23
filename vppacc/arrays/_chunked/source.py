"""Arrays in chunks, and the choice of a route for each of their blocks."""

from __future__ import annotations

import contextlib
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc.arrays._chunked.coding import Coding
from vppacc.arrays._chunked.cover import Cover, Integers, cover_of
from vppacc.arrays._chunked.device_route import CpuReading, DeviceReading
from vppacc.arrays._chunked.holders import GATHER, InMemory, LeftToLibrary, Located
from vppacc.arrays._chunked.host_route import ASSEMBLE, HostReading, WholeChunkReading
from vppacc.arrays._library import LibrarySource
from vppacc.arrays._selection import Selection, Shape, strides_of
from vppacc.arrays._source import Appetite, Reading, Unpacker, most_held_for
from vppacc.arrays._tiles.defaults import Wishes, default_tile
from vppacc.arrays._tiles.layout import Layout
from vppacc.codecs.choosing import Step, Unsupported, framing_for, stages_for
from vppacc.codecs.framings.framing import Framing
from vppacc.codecs.stages import Damage, Foreign, table_of

_THIN = 4  # bytes of chunks for each byte that is wanted
# The link is dearer than the host's copy once the chunks have more than this for a wanted byte.
_MOST_UPLOADED_PER_BYTE = 1.25
_LARGE_CHUNK = 1 << 20


class Encoding(NamedTuple):
    """How the chunks of an array are stored, as its format says it."""

    steps: Sequence[Step]
    """What their bytes went through when they were written."""
    dtype: np.dtype[Any]
    fill: Any
    """As in `Coding`."""
    axis_order: Sequence[int] | None = None


class ChunkedSource(LibrarySource):
    """An array in storage, whose chunks we may be able to decode, and may be damaged."""

    locates_when_planned = False
    """Whether `locate` must run on the thread that submits a block, and not on a reader's."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.chunk_bytes = math.prod(self.chunks or ()) * self.dtype.itemsize
        self._framing: Framing | None = None
        try:
            self._coding = self._find_coding()
            self.route = "host"
            framing = self._framing = self._find_framing()
            self._require_enough_work(framing)
            self.route, self.reason = "device", ""
        except (LeftToLibrary, Unsupported) as reason:
            self.reason = str(reason)

    @abstractmethod
    def _find_encoding(self) -> Encoding:
        """Raises `LeftToLibrary`."""

    @abstractmethod
    def locate(self, chunks: Integers) -> Iterable[Located]:
        """Where the chunks with these rows of coordinates are now, numbered as those rows.

        Those that were never written are left out. Raises `Damage` and `LeftToLibrary`.
        """

    @abstractmethod
    def name_of(self, chunk: Shape) -> str:
        """What an error calls the chunk at these coordinates, beginning with its file."""

    def _find_coding(self) -> Coding:
        steps, stored, fill, axis_order = self._find_encoding()
        stages = stages_for(steps, self.chunk_bytes)
        if stored != self.dtype and (stored.names or stored.alignment > 8):
            raise LeftToLibrary("Its records or long floats have the other byte order.")
        if not self.chunk_bytes:
            raise LeftToLibrary("Its items have no bytes.")
        try:
            GATHER.compile(), ASSEMBLE.compile(), table_of(stages)
        except vpp.CompileError as error:
            message = f"Decoding with the array's own library, which is slower: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise LeftToLibrary("vppacc's decoders could not be built by a compiler.") from None
        self._strides = strides_of(self.chunks or (), stored.itemsize, axis_order)
        return Coding(stages, self.chunk_bytes, stored, fill)

    def _find_framing(self) -> Framing:
        """Raises `Unsupported`, or `LeftToLibrary`, if the chunks are for the host to decode."""
        return framing_for(self._coding.stages, self.chunk_bytes)

    def _require_enough_work(self, framing: Framing) -> None:
        """A larger block than the default may go to the device all the same."""
        chunks = self.chunks or ()
        if framing.fewest_chunks <= self._count_chunks(self.shape):
            self.appetite = Appetite(framing.codec.is_heavy, framing.filling_bytes)
        if framing.fewest_chunks == 1:
            return
        layout = Layout(self.shape, self.dtype.itemsize, chunks)
        tile = default_tile(layout, (0,) * len(chunks), Wishes())
        if (count := self._count_chunks(tuple(map(min, tile, self.shape)))) < framing.fewest_chunks:
            raise Unsupported(
                f"A default block of iter_blocks has {count:,} of its chunks, and the host is "
                f"quicker for fewer than {framing.fewest_chunks:,}."
            )

    def _count_chunks(self, tile: Shape) -> int:
        axes = zip(tile, self.chunks or (), strict=True)
        return math.prod(max(1, -(-length // size)) for length, size in axes)

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        if self.route != "library":
            cover = cover_of(selection, self.chunks or (), self._strides, self.dtype.itemsize)
            with contextlib.suppress(LeftToLibrary), self.naming_damage(cover):
                return _ChunkReading(self, selection, cover, self._choose(cover, unpacker))
        return super().plan(selection, unpacker)

    def _choose(self, cover: Cover, unpacker: Unpacker) -> Reading:
        coding, touched = self._coding, len(cover.chunks) * self.chunk_bytes
        if (
            self._is_thin(cover)
            and not coding.stages
            and self.chunk_bytes > _LARGE_CHUNK
            and self._reads_parts()
        ):
            raise LeftToLibrary
        locate = partial(self._locate_sound, cover)
        framing = self._framing_for(cover, unpacker)
        if framing or self.locates_when_planned:
            allowed = most_held_for(max(cover.nbytes, self.chunk_bytes))
            located = list(_within(allowed, locate()))
            if framing and sum(entries["size"].sum() for _, entries in located) <= allowed:
                if unpacker == "cpu":
                    return CpuReading(coding, cover, located)
                return DeviceReading(framing, coding, cover, located)
            locate = partial(iter, located)
        if unpacker != "device" or touched > _MOST_UPLOADED_PER_BYTE * cover.nbytes:
            return HostReading(coding, cover, locate)
        return WholeChunkReading(coding, cover, locate)

    def _framing_for(self, cover: Cover, unpacker: Unpacker) -> Framing | None:
        """It is `None` if the readers' threads are to decode the block, and not its job."""
        if not (framing := self._framing) or not unpacker:
            return None
        if unpacker == "cpu":  # With few units, a heavy codec would keep the kernel waiting.
            return None if framing.codec.is_heavy else framing
        # The device would need waves of many times a thin block's size to be quicker.
        is_enough = len(cover.chunks) >= framing.fewest_chunks and not self._is_thin(cover)
        return framing if is_enough or framing.fewest_chunks == 1 else None

    def _is_thin(self, cover: Cover) -> bool:
        return len(cover.chunks) * self.chunk_bytes > _THIN * cover.nbytes

    def _reads_parts(self) -> bool:
        """Whether the library reads only the wanted part of a chunk that is not compressed."""
        return False

    def _locate_sound(self, cover: Cover) -> Iterator[Located]:
        # Even a size word for each byte would not make a chunk larger than this.
        largest = 8 * self.chunk_bytes + _LARGE_CHUNK
        for located in self.locate(cover.chunks):
            if len(entries := located.entries):
                if (size := entries["size"].max()) > largest:
                    number = entries["number"][entries["size"].argmax()]
                    raise Damage(number, f"it has {size:,} bytes")
                yield located

    @contextlib.contextmanager
    def naming_damage(self, cover: Cover) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            name = self.name_of(tuple(cover.chunks[damage.number].tolist()))
            message = f"{name} is damaged: {damage.cause}. Get a new copy of the file."
            raise ValueError(message) from None

    def read_with_library(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
        try:
            super().read_with_library(selection, memory)
        except Exception as error:
            if _may_be_damage(error) and self.chunks:
                self._blame_a_chunk(selection, self.chunks[: self._rank])
            raise

    def _blame_a_chunk(self, selection: Selection, sizes: Shape) -> None:
        """The libraries do not say which chunk they could not decode, so try each."""
        for chunk in selection.chunks_touched(sizes):
            corner = [number * size for number, size in zip(chunk, sizes, strict=True)]
            try:
                self._read(tuple(slice(start, start + 1) for start in corner))
            except Exception as error:
                if _may_be_damage(error):
                    raise ValueError(f"{self.name_of(chunk)} cannot be decoded: {error}") from error
                raise

    def _takes_lists(self) -> bool:
        return self._rank > 0


def _within(allowed: int, located: Iterable[Located]) -> Iterator[Located]:
    """Chunks that had to be fetched to be located are held until their block is read."""
    for each in located:
        if isinstance(each.holder, InMemory) and (allowed := allowed - len(each.holder.data)) < 0:
            raise LeftToLibrary
        yield each


def _may_be_damage(error: Exception) -> bool:
    is_the_systems = isinstance(error, OSError) and error.errno is not None
    others = vpp.Error | MemoryError | ConnectionError | TimeoutError
    return not (is_the_systems or isinstance(error, others))


class _ChunkReading(Reading):
    """One of our routes, with the library behind it.

    Some things come to light only after the memory has been taken: a file has been rewritten, or a
    chunk has another codec than its array declares. The library then reads the block, which is
    slow but right.
    """

    def __init__(
        self, source: ChunkedSource, selection: Selection, cover: Cover, ours: Reading
    ) -> None:
        self._source, self._selection, self._cover, self._ours = source, selection, cover, ours
        self.nbytes, self.unpacked_nbytes = ours.nbytes, ours.unpacked_nbytes
        self._is_left = False

    def load(self, memory: NDArray[np.uint8]) -> None:
        try:
            with self._source.naming_damage(self._cover):
                self._ours.load(memory)
        except (LeftToLibrary, Foreign):
            self._is_left = True
        if self._is_left and self._has_room:
            self._source.read_with_library(self._selection, memory[: self._cover.nbytes])

    def unpack(self, data: Any, acc: Any) -> Any:
        if not self._is_left:
            with contextlib.suppress(Foreign), self._source.naming_damage(self._cover):
                return self._ours.unpack(data, acc)
        elif self._has_room:
            return data[: self._cover.nbytes]
        items = np.empty(self._cover.nbytes, np.uint8)
        self._source.read_with_library(self._selection, items)
        return acc.xp.asarray(items)

    @property
    def _has_room(self) -> bool:
        """Whether the items fit in the memory that is uploaded."""
        return self.nbytes >= self._cover.nbytes

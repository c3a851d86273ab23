"""Walks the frames of an LZ4 file and cuts them into batches of blocks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from vppacc.filters._output import name_of
from vppacc.filters.lz4 import _format, _host
from vppacc.filters.lz4._blocks import BAD_CHECKSUM, BAD_DATA, Blocks, Content, Layout
from vppacc.filters.lz4._format import STORED, WORD, FrameError, damaged, word
from vppacc.filters.lz4._io import extent, read_up_to

_MOST_BLOCKS = 1 << 14  # in a batch, however small they are
_MOST_EXPANSION = 255  # no byte of a block stands for more bytes than this
_HISTORY = 64 << 10  # how far back a linked block may reach
_READ_AHEAD = 8 << 20


class _Input:
    """A file or a stream, read once from front to back."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.name = name_of(file)
        self.extent = extent(file)
        self.position = self.extent.start if self.extent else 0
        self._read_ahead_to = 0

    def read(self, count: int) -> memoryview:
        data = self._read_up_to(count)
        if len(data) < count:
            raise self._cut(self.position)
        return data

    def number(self, count: int = WORD) -> int:
        return int.from_bytes(self.read(count), "little")

    def word_or_end(self) -> int | None:
        first = self._read_up_to(WORD)
        if not first:
            return None
        if len(first) < WORD:
            raise self._cut(self.position)
        return int.from_bytes(first, "little")

    def skip(self, count: int) -> None:
        if not self.extent:
            for done in range(0, count, _READ_AHEAD):
                self.read(min(_READ_AHEAD, count - done))
            return
        self.position += count
        if self.position > self.extent.stop:
            raise self._cut(self.extent.stop)
        if self.position > self._read_ahead_to - _READ_AHEAD:
            # Hops from size word to size word do not look sequential to the operating system.
            os.posix_fadvise(
                self.file.fileno(), self.position, 2 * _READ_AHEAD, os.POSIX_FADV_WILLNEED
            )
            self._read_ahead_to = self.position + 2 * _READ_AHEAD

    def _read_up_to(self, count: int) -> memoryview:
        if self.extent:
            data = memoryview(os.pread(self.file.fileno(), count, self.position))
        else:
            data = read_up_to(self.file, count)
        self.position += len(data)
        return data

    def _cut(self, end: int) -> FrameError:
        return FrameError(
            f"{self.name}: cut short at byte {end}, inside a frame; get the whole file"
        )


@dataclass
class _Frame:
    block_size: int
    content: Content
    has_checksums: bool = False
    linked: bool = False
    legacy: bool = False
    history: bytes = b""


class FrameReader:
    """An iterator of `Blocks` over any LZ4 file or stream, from its position to its end.

    Every frame gives at least one batch, which may be empty. Of a regular file only the blocks'
    sizes are read here, and `Blocks.load` leaves the rest to the runtime. Linked blocks depend on
    each other, so they are decoded here, and handed on uncompressed.

    Args:
        file: A binary file, which must stay open until the batches have been used.
        batch_size: The most bytes that a batch decodes to, unless it is a single block.

    Raises:
        FrameError: While iterating, if the file is not LZ4, or is cut or damaged.

    Example:
        >>> pool = acc.create_bufpool(vpp.input, vpp.h2c)
        >>> acc.send_each(FrameReader(file), lambda b: acc.compute(b.load(acc, pool), b))
    """

    def __init__(self, file: BinaryIO, batch_size: int = 32 << 20) -> None:
        self._input = _Input(file)
        self._batch_size = batch_size
        self._next_magic: int | None = None
        self._batches = self._read_frames()

    def __iter__(self) -> FrameReader:
        return self

    def __next__(self) -> Blocks:
        return next(self._batches)

    @property
    def position(self) -> int:
        """How far the file has been walked, in bytes."""
        return self._input.position

    def _read_frames(self) -> Iterator[Blocks]:
        source = self._input
        start = source.position
        magic = source.word_or_end()
        if magic is None:
            raise FrameError(f"{source.name}: empty, so not an LZ4 file; check how it was made")
        while magic is not None:
            if magic == _format.MAGIC:
                yield from self._read_blocks(self._read_header())
            elif magic == _format.LEGACY_MAGIC:
                frame = _Frame(_format.LEGACY_BLOCK_SIZE, Content(), legacy=True)
                yield from self._read_blocks(frame)
            elif magic in _format.SKIPPABLE_MAGICS:
                source.skip(source.number())
                yield Blocks(Layout(source.name, source.position, [], False, []), Content())
            elif source.position - WORD == start:
                raise FrameError(
                    f"{source.name}: not an LZ4 file: no frame starts at byte {start}; "
                    "check its format"
                )
            else:
                raise damaged(source.name, source.position - WORD, "no frame starts here")
            magic, self._next_magic = self._next_magic or source.word_or_end(), None

    def _read_header(self) -> _Frame:
        source = self._input
        start = source.position
        flags, size_code = descriptor = bytes(source.read(2))
        if flags & _format.FIXED_FLAGS != _format.VERSION or size_code not in _format.BLOCK_SIZES:
            raise damaged(source.name, start, "the frame's header is not valid")
        content_size = None
        if flags & _format.CONTENT_SIZE:
            descriptor += source.read(8)
            content_size = int.from_bytes(descriptor[2:], "little")
        if flags & _format.DICTIONARY:
            descriptor += source.read(WORD)
        if source.number(1) != _format.descriptor_checksum(descriptor):
            raise damaged(source.name, start, "the checksum of the frame's header does not match")
        if flags & _format.DICTIONARY:
            raise FrameError(
                f"{source.name}: the frame at byte {start - WORD} needs a dictionary; "
                "decompress it with `lz4 -d -D DICTIONARY`"
            )
        return _Frame(
            _format.BLOCK_SIZES[size_code],
            Content(content_size, bool(flags & _format.CONTENT_CHECKSUM)),
            has_checksums=bool(flags & _format.BLOCK_CHECKSUMS),
            linked=not flags & _format.INDEPENDENT,
        )

    def _size_words(self, frame: _Frame) -> Iterator[int]:
        source = self._input
        if frame.legacy:
            # It has no end mark: a word too large for a size is the next frame's magic number.
            largest = _format.encoded_bound(frame.block_size)
            while (size_word := source.word_or_end()) is not None and size_word <= largest:
                yield size_word
            self._next_magic = size_word
            return
        while size_word := source.number():
            if size_word & ~STORED > frame.block_size:
                cause = "a block is larger than its frame allows"
                raise damaged(source.name, source.position - WORD, cause)
            yield size_word

    def _read_blocks(self, frame: _Frame) -> Iterator[Blocks]:
        source = self._input
        has_checksum = frame.content.hash is not None
        layout = self._new_layout(frame, source.position)
        for size_word in self._size_words(frame):
            size = size_word & ~STORED
            room = size if size_word & STORED else min(frame.block_size, _MOST_EXPANSION * size)
            full = layout.capacity + room > self._batch_size or len(layout.rows) == _MOST_BLOCKS
            if full and layout.rows:
                yield Blocks(layout, frame.content)
                layout = self._new_layout(frame, source.position - WORD)

            nbytes = size + WORD * frame.has_checksums
            if not isinstance(layout.source, list):
                source.skip(nbytes)
            elif frame.linked:
                data = self._decode_linked(frame, size_word, room)
                size_word, nbytes, room = len(data) | STORED, len(data), len(data)
                layout.source += word(size_word), data
            else:
                layout.source += word(size_word), source.read(nbytes)
            layout.add(size_word, nbytes, room)
        if has_checksum:
            frame.content.declared_checksum = source.number()
        yield Blocks(layout, frame.content, frame_end=source.position)

    def _new_layout(self, frame: _Frame, position: int) -> Layout:
        source = self._input
        in_file = source.extent and not frame.linked
        has_checksums = frame.has_checksums and not frame.linked
        return Layout(source.name, position, source.file if in_file else [], has_checksums, [])

    def _decode_linked(self, frame: _Frame, size_word: int, room: int) -> bytes | memoryview:
        source = self._input
        start = source.position - WORD
        block = source.read(size_word & ~STORED)
        if frame.has_checksums and source.number() != _format.checksum(block):
            raise damaged(source.name, start, BAD_CHECKSUM)
        data = block if size_word & STORED else _host.decode_linked(block, room, frame.history)
        if data is None:
            raise damaged(source.name, start, BAD_DATA)
        frame.history = (frame.history + data[-_HISTORY:])[-_HISTORY:]
        return data

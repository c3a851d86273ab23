"""A batch of a frame's blocks, as the reader hands it to the codec."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc.filters.lz4._format import STORED, WORD, FrameError, damaged
from vppacc.filters.lz4._table import UNCOMPRESSED

BAD_DATA = "a block does not decode"
BAD_CHECKSUM = "a block's checksum does not match"


class Content:
    """What a frame has decoded to so far, to compare with what the frame declares."""

    def __init__(self, declared_size: int | None = None, has_checksum: bool = False) -> None:
        from xxhash import xxh32

        self.declared_size = declared_size
        self.declared_checksum = 0  # known once the reader is at the frame's end
        self.size = 0
        self.hash = xxh32() if has_checksum else None


@dataclass
class Layout:
    """Where a batch's blocks are."""

    name: str
    position: int
    """In the file, of the first block's size word."""
    source: BinaryIO | list[bytes | memoryview]
    """The file, or the bytes if they have been read."""
    has_checksums: bool
    rows: list[tuple[int, int, int, int]]
    """The table for `decompress_bare_blocks`, with the blocks' rooms end to end."""
    nbytes: int = 0
    capacity: int = 0

    def add(self, size_word: int, nbytes: int, room: int) -> None:
        size = size_word & ~STORED | (UNCOMPRESSED if size_word & STORED else 0)
        self.rows.append((self.nbytes + WORD, size, self.capacity, room))
        self.nbytes += WORD + nbytes
        self.capacity += room

    def error(self, index: int, cause: str) -> FrameError:
        return damaged(self.name, self.position + self.rows[index][0] - WORD, cause)


class Blocks:
    """Consecutive blocks of one frame, for one call of `decompress_blocks`.

    Only `FrameReader` makes them.
    """

    def __init__(self, layout: Layout, content: Content, frame_end: int | None = None) -> None:
        self._layout = layout
        self._content = content
        self._frame_end = frame_end

    @property
    def nbytes(self) -> int:
        """The size in bytes of the buffer that `load` makes."""
        return self._layout.nbytes

    @property
    def capacity(self) -> int:
        """The most bytes that the blocks can decode to. They may fill less."""
        return self._layout.capacity

    @property
    def on_host(self) -> bool:
        """Whether the bytes have been read already, so that `load` cannot use a `p2p` pool."""
        return isinstance(self._layout.source, list)

    @property
    def has_content_checksum(self) -> bool:
        """Whether the frame has a checksum that only `verify`, given the data, can check."""
        return self._content.hash is not None

    def load(self, acc: vpp.VPP_ACC, pool: vpp.BufferPool) -> vpp.Buffer:
        """In a send body: the compressed blocks, as the iteration's buffer.

        Args:
            acc: The accelerator whose send body is running.
            pool: An input pool of bytes with a file mode, which must not be `p2p` if `on_host`.
        """
        source = self._layout.source
        if not isinstance(source, list):
            return acc.file_buf(pool, source, self.nbytes, self._layout.position)
        buffer = acc.alloc_buf(pool, self.nbytes)
        if source:
            np.concatenate([np.frombuffer(part, np.uint8) for part in source], out=buffer.host)
        return buffer

    def verify(self, size: int, data: NDArray[Any] | None = None) -> None:
        """Check the frame's content size and checksum. Call it for every batch, in order.

        Args:
            size: What `decompress_blocks` returned, in bytes.
            data: Its output, as bytes on the host. Without it the content checksum goes unchecked.

        Raises:
            FrameError: The frame ends here, and its content is not what it declares.
        """
        content = self._content
        content.size += size
        if data is None:
            content.hash = None
        elif content.hash:
            content.hash.update(data[:size].data)
        if self._frame_end is None:
            return
        if content.declared_size not in (None, content.size):
            cause = f"the frame holds {content.size} bytes, but declares {content.declared_size}"
            raise damaged(self._layout.name, self._frame_end, cause)
        if content.hash and content.hash.intdigest() != content.declared_checksum:
            cause = "the checksum of the frame that ends here does not match"
            raise damaged(self._layout.name, self._frame_end, cause)

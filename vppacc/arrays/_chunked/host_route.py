"""Chunks that the readers' threads decode, straight into the memory that is uploaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc._kernel import HostCode
from vppacc._threads.sharing import share_out
from vppacc.arrays._chunked.coding import Coding, Locate
from vppacc.arrays._chunked.cover import Cover, Integers
from vppacc.arrays._chunked.holders import InMemory, Located, entries_of
from vppacc.arrays._selection import select
from vppacc.arrays._source import Reading
from vppacc.codecs.codec import allocate
from vppacc.codecs.shuffles import unshuffle
from vppacc.codecs.stages import CHECKSUM_LIBRARY, Kind, error_for, table_of

ASSEMBLE = HostCode(__file__, "assemble.cpp", links=[CHECKSUM_LIBRARY])

_WAVE = 4 << 20  # enough that Python's share does not show, and little enough to stay in a cache
_SMALLEST_LEFT = 4 << 10  # the host unshuffles smaller blocks, whose table would be large
_EVERY_STAGE = -1


class HostReading(Reading):
    """The host also unshuffles and places each chunk, while that is still in its cache."""

    def __init__(self, coding: Coding, cover: Cover, locate: Locate) -> None:
        self._coding, self._cover, self._locate = coding, cover, locate
        self.nbytes = cover.nbytes

    def load(self, memory: NDArray[np.uint8]) -> None:
        coding = self._coding
        _Assembler(coding, self._cover, memory).run(self._locate())
        if coding.stored != coding.native:
            memory.view(coding.stored).byteswap(inplace=True)


class WholeChunkReading(Reading):
    """Whole chunks are uploaded as their codec left them. The device unshuffles and places them."""

    def __init__(self, coding: Coding, cover: Cover, locate: Locate) -> None:
        self._coding, self._cover, self._locate = coding, cover, locate
        self.nbytes = len(cover.chunks) * coding.chunk_bytes
        first = coding.stages[0].kind if coding.stages else None
        in_blocks = first in (Kind.BLOSC, Kind.BITSHUFFLE)
        self._most_left = (
            coding.chunk_bytes // _SMALLEST_LEFT + 2 if in_blocks else first == Kind.SHUFFLE
        )
        self._is_placed = cover.is_whole_chunks and coding.stored == coding.native
        unshuffling = self.nbytes + 32 * len(cover.chunks) * self._most_left
        placing = cover.nbytes + cover.boxes.nbytes + cover.owners.nbytes
        self.unpacked_nbytes = bool(self._most_left) * unshuffling + (not self._is_placed) * placing

    def load(self, memory: NDArray[np.uint8]) -> None:
        count, size = len(self._cover.chunks), self._coding.chunk_bytes
        end_to_end = Cover(select((self.nbytes,), ...), (size,), (1,), 1)
        # A chunk that lists no blocks of its own is one block that is not shuffled: see block.cuh.
        left = np.zeros((count, int(self._most_left), 4), np.int64)
        left[:, :1] = 0, size, 1, 0
        _Assembler(self._coding, end_to_end, memory, left).run(self._locate())
        left[..., 0] += np.arange(0, self.nbytes, size)[:, None]
        self._blocks = left[left[..., 1] > 0]

    def unpack(self, data: Any, acc: Any) -> Any:
        if self._blocks[:, 3].any():
            shuffled, data = data, allocate(acc, self.nbytes)
            unshuffle(shuffled, acc.xp.asarray(self._blocks), int(self._blocks[:, 1].max()), data)
        if self._is_placed:
            return data
        boxes, output = self._cover.boxes.copy(), allocate(acc, self._cover.nbytes)
        boxes[:, 0] += self._cover.owners * self._coding.chunk_bytes
        self._coding.place(acc.xp, data, self._cover, boxes, output)
        return output


class _Assembler:
    """Fills `output` with the items of a cover.

    Args:
        left: For each chunk, rows in which to list the blocks that may stay shuffled.
    """

    def __init__(
        self,
        coding: Coding,
        cover: Cover,
        output: NDArray[np.uint8],
        left: NDArray[np.int64] | None = None,
    ) -> None:
        self._coding, self._cover, self._output, self._left = coding, cover, output, left
        self._is_missing = np.ones(len(cover.chunks), bool)

    def run(self, located: Iterable[Located]) -> None:
        cover, size, count = self._cover, self._coding.chunk_bytes, len(self._is_missing)
        assemble = self._assembling(size, cover.axes, cover.boxes)
        share_out(assemble, self._waves(located), min(count * size // _WAVE, count))
        if self._is_missing.any():
            self._fill(np.flatnonzero(self._is_missing))

    def _fill(self, numbers: Integers) -> None:
        """A chunk may be far larger than the output, so one row stands for all of its rows."""
        cover, stored = self._cover, self._coding.stored
        axes, boxes = cover.axes * (0, 1), cover.boxes.copy()
        axes[-1:, 0], boxes[:, 0] = cover.itemsize, 0
        size = int(boxes[:, 2:][:, -1:].max(initial=1)) * cover.itemsize
        row = InMemory(self._coding.filled(size // stored.itemsize, stored))
        assemble = self._assembling(size, axes, boxes)
        assemble(Located(row, entries_of(numbers, 0, size, _EVERY_STAGE)))

    def _waves(self, located: Iterable[Located]) -> Iterator[Located]:
        for holder, entries in located:
            self._is_missing[entries["number"]] = False
            largest = max(int(entries["size"].max(initial=0)), self._coding.chunk_bytes)
            step = max(1, _WAVE // largest)
            for first in range(0, len(entries), step):
                yield Located(holder, entries[first : first + step])

    def _assembling(
        self, chunk_bytes: int, axes: Integers, boxes: Integers
    ) -> Callable[[Located], None]:
        cover, stages, left = self._cover, self._coding.stages, self._left
        first_boxes = cover.owners.searchsorted(np.arange(len(cover.chunks) + 1))
        fields = [  # those of `Job` in assemble.cpp, which only points to the arrays
            *(table_of(stages), len(stages), chunk_bytes, cover.itemsize),
            *(len(axes), axes, cover.spans, boxes, first_boxes, self._output),
            *((0, 0) if left is None else (left, left.shape[1])),
        ]

        def assemble(wave: Located) -> None:
            # Taking the addresses here keeps `fields` alive for as long as they are used.
            job = np.array([f.ctypes.data if isinstance(f, np.ndarray) else f for f in fields])
            data, entries = wave.holder.in_memory(wave.entries)
            culprit = np.zeros(1, np.int64)
            if fault := ASSEMBLE.call("assemble", job, data, entries, len(entries), culprit):
                raise error_for(fault, entries["number"][culprit[0]])

        return assemble

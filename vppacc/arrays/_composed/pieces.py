"""Reading a block that is put together from selections of other arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Axis, Selection, Shape, key_for, strides_of
from vppacc.arrays._source import Reading, Source, Unpacker, most_held_for
from vppacc.codecs.codec import allocate

_ALIGNMENT = 256  # what the runtime gives a whole block, and so what a reading may count on


class Piece(NamedTuple):
    source: Source
    selection: Selection
    place: tuple[Axis, ...]
    """Where its items go in the block, once they are in the order that the selection asks for."""

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.place))

    @property
    def nbytes(self) -> int:
        return math.prod(self.counts) * self.source.dtype.itemsize


def plan_pieces(
    pieces: Sequence[Piece], counts: Shape, dtype: np.dtype[Any], fill: Any, unpacker: Unpacker
) -> Reading:
    """Later pieces cover earlier ones. `fill` is for the gaps, or `None` if there can be none."""
    if unpacker == "cpu" and len(pieces) != 1:  # they are then decoded straight into their places
        unpacker = None
    readings = [piece.source.plan(piece.selection, unpacker) for piece in pieces]
    most = most_held_for(sum(piece.nbytes for piece in pieces))
    if unpacker and len(pieces) > 1 and sum(reading.nbytes for reading in readings) > most:
        return plan_pieces(pieces, counts, dtype, fill, unpacker=None)
    if len(pieces) == 1 and pieces[0].counts == counts:
        fill = None
        if pieces[0].source.dtype == dtype and not pieces[0].selection.count_copies(False):
            return readings[0]
    kind = _JoinedOnDevice if unpacker else _JoinedOnHost
    return kind(list(zip(pieces, readings, strict=True)), counts, dtype, fill)


class _Joined(Reading):
    def __init__(
        self, parts: list[tuple[Piece, Reading]], counts: Shape, dtype: np.dtype[Any], fill: Any
    ) -> None:
        self._parts, self._counts, self._dtype, self._fill = parts, counts, dtype, fill
        self._output_bytes = self.nbytes = math.prod(counts) * dtype.itemsize

    def needs_this_thread(self, is_whole_job: bool) -> bool:
        return any(reading.needs_this_thread(is_whole_job) for _, reading in self._parts)

    def _fill_gaps(self, xp: ModuleType, output: Any) -> None:
        if self._fill is not None:
            words = self._as_words(np.full(1, self._fill, self._dtype).view(np.uint8), ())
            self._as_words(output, self._counts)[...] = xp.asarray(words)

    def _put(self, xp: ModuleType, piece: Piece, reading: Reading, data: Any, output: Any) -> None:
        dtype, key = piece.source.dtype, tuple(map(key_for, piece.place))
        data = piece.selection.arrange(xp, data, dtype.itemsize, reading.is_transposed)
        if dtype != self._dtype:
            data = data.view(dtype).astype(self._dtype).view(np.uint8)
        self._as_words(output, self._counts)[(*key, ...)] = self._as_words(data, piece.counts)

    def _as_words(self, data: Any, counts: Shape) -> Any:
        """CuPy cannot move every dtype, so each item is moved as a few unsigned words."""
        return data.view(f"u{math.gcd(self._dtype.itemsize, 8)}").reshape(*counts, -1)


class _JoinedOnHost(_Joined):
    def load(self, memory: NDArray[np.uint8]) -> None:
        self._fill_gaps(np, memory)
        for piece, reading in self._parts:
            is_as_wanted = not piece.selection.count_copies(reading.is_transposed)
            start = self._start_of_stretch(piece)
            if is_as_wanted and piece.source.dtype == self._dtype and start is not None:
                reading.load(memory[start : start + piece.nbytes])
            else:
                reading.load(data := np.empty(reading.nbytes, np.uint8))
                self._put(np, piece, reading, data, memory)

    def _start_of_stretch(self, piece: Piece) -> int | None:
        """In bytes, if the piece has no gaps in the block."""
        strides = strides_of(self._counts, self._dtype.itemsize)
        first, last = (
            sum(axis[end] * stride for axis, stride in zip(piece.place, strides, strict=True))
            for end in (0, -1)
        )
        return first if last + self._dtype.itemsize - first == piece.nbytes else None


class _JoinedOnDevice(_Joined):
    """Each piece crosses the link as it would alone."""

    def __init__(
        self, parts: list[tuple[Piece, Reading]], counts: Shape, dtype: np.dtype[Any], fill: Any
    ) -> None:
        super().__init__(parts, counts, dtype, fill)
        rooms = (reading.nbytes + -reading.nbytes % _ALIGNMENT for _, reading in parts)
        *self._starts, self.nbytes = itertools.accumulate(rooms, initial=0)
        needs = (
            reading.unpacked_nbytes
            + piece.selection.count_copies(reading.is_transposed) * piece.nbytes
            + (piece.source.dtype != dtype) * math.prod(piece.counts) * dtype.itemsize
            for piece, reading in parts
        )
        self.unpacked_nbytes = self._output_bytes + max(needs, default=0)

    def load(self, memory: NDArray[np.uint8]) -> None:
        for (_, reading), start in zip(self._parts, self._starts, strict=True):
            reading.load(memory[start : start + reading.nbytes])

    def unpack(self, data: Any, acc: Any) -> Any:
        self._fill_gaps(acc.xp, output := allocate(acc, self._output_bytes))
        for (piece, reading), start in zip(self._parts, self._starts, strict=True):
            own = data[start : start + reading.nbytes]
            self._put(acc.xp, piece, reading, reading.unpack(own, acc), output)
        return output

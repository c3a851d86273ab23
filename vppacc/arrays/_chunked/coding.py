"""How the chunks of one array are coded, for both of the routes that decode them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc._kernel import kernel_beside
from vppacc.arrays._chunked.cover import Cover, Integers
from vppacc.arrays._chunked.holders import Located
from vppacc.codecs.shuffles import THREADS, sharers
from vppacc.codecs.stages import Stage

Locate: TypeAlias = Callable[[], Iterable[Located]]
"""Finds those of a cover's chunks that were ever written."""


class Coding(NamedTuple):
    stages: Sequence[Stage]
    chunk_bytes: int
    stored: np.dtype[Any]
    fill: Any
    """The value of the items in a chunk that was never written. `None` stands for zero bytes."""

    @property
    def native(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=")

    def filled(self, count: int, dtype: np.dtype[Any]) -> NDArray[np.uint8]:
        """The bytes of so many items that were never written."""
        items = np.zeros(count, dtype)
        if self.fill is not None:
            items[...] = self.fill
        return items.view(np.uint8)

    def place(self, xp: Any, decoded: Any, cover: Cover, boxes: Integers, output: Any) -> None:
        """Copy boxes on the device. An item is moved as a few words, which are one more axis."""
        itemsize, swaps = self.stored.itemsize, self.stored != self.native
        word = self.stored.alignment if swaps else math.gcd(itemsize, 8)
        axes = xp.asarray(np.vstack([cover.axes, (word, word)]))
        table = np.column_stack([boxes, np.full(len(boxes), itemsize // word)])
        grid = len(table), sharers(int(table[:, 2:].prod(axis=1).max()) * word)
        arguments = decoded, xp.asarray(table), axes, len(axes), swaps, output
        kernel_beside(__file__, "place.cu", f"place<u{8 * word}>")(grid, THREADS, arguments)

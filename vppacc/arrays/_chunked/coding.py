"""How the chunks of one array are coded, for both of the routes that decode them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc._kernel import kernel_beside
from vppacc.arrays._chunked.cover import Cover, Integers
from vppacc.arrays._chunked.holders import Located
from vppacc.codecs.codec import WARP
from vppacc.codecs.shuffles import THREADS, sharers
from vppacc.codecs.stages import Stage

Locate: TypeAlias = Callable[[], Iterable[Located]]
"""Finds those of a cover's chunks that were ever written."""

_BYTES_PER_WARP = 1 << 10  # every warp works out how to copy its box, so a small box gets few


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
        """Copy boxes on the device: see place.cu."""
        itemsize = self.stored.itemsize
        swapped = self.stored.alignment if self.stored != self.native else 0
        table = xp.asarray(np.concatenate([cover.axes, boxes], axis=None))
        largest = int(boxes[:, 2:].prod(axis=1).max()) * itemsize
        grid = len(boxes), sharers(largest)
        threads = min(WARP * -(-largest // _BYTES_PER_WARP), THREADS)
        arguments = decoded, table, len(cover.axes), itemsize, swapped, output
        kernel_beside(__file__, "place.cu", "place")(grid, threads, arguments)

"""What every kind of array provides: a way to read a selection of its items."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._boxes import Box, selection_of, shape_of
from vppacc.arrays._places import Whereabouts
from vppacc.arrays._selection import Selection, Shape

Route: TypeAlias = Literal["device", "host", "direct", "library"]
Unpacker: TypeAlias = Literal["device", "cpu"] | None
"""What runs a reading's `unpack`. With `None` nothing does, so `load` must give the items."""

_ALWAYS_HELD = 128 << 20
_MOST_HELD_PER_BYTE = 4
_ROUTES = {
    "device": "It is decoded on the device.",
    "host": "vppacc decodes it on the readers' threads.",
    "direct": "It is read straight into pinned memory.",
    "library": "It is read by its own library.",
}


def most_held_for(nbytes: int) -> int:
    """How many stored bytes a block of this size may hold, and upload, at once.

    A thin slice through many chunks would need far more than it yields. It is decoded on the host
    instead, a few chunks at a time.
    """
    return max(_MOST_HELD_PER_BYTE * nbytes, _ALWAYS_HELD)


class Reading(ABC):
    """One selection on its way: what a `Block` does as a `vpp.Loadable`, for one kind of source.

    It is loaded once.
    """

    nbytes: int
    """Those that are uploaded."""
    unpacked_nbytes = 0
    """The most that `unpack` allocates."""
    is_transposed = False
    """Whether the unpacked bytes are in Fortran's order."""

    @abstractmethod
    def load(self, memory: NDArray[np.uint8]) -> None:
        """Fill in the bytes that are uploaded."""

    def unpack(self, data: Any, acc: Any) -> Any:
        """From those, make the items' bytes, in the machine's byte order."""
        return data

    def needs_this_thread(self, is_whole_job: bool) -> bool:
        """Whether `load` must run now, on the thread that planned it: see `Handle`."""
        return False


class LoadedReading(Reading):
    """Another, which is loaded now, so that a reader's thread only has to copy."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.nbytes, self.unpacked_nbytes = reading.nbytes, reading.unpacked_nbytes
        self.is_transposed = reading.is_transposed
        self._loaded = np.empty(self.nbytes, np.uint8)
        reading.load(self._loaded)

    def load(self, memory: NDArray[np.uint8]) -> None:
        memory[...] = self._loaded

    def unpack(self, data: Any, acc: Any) -> Any:
        return self._reading.unpack(data, acc)


class Appetite(NamedTuple):
    """What decoding a source on a GPU asks of its blocks."""

    needs_scratch: bool = False
    """Whether its codec takes several times a block's size, which the host's decoder does not."""
    filling_bytes: int = 0
    """The size of a block that keeps a large GPU busy."""


class Source(ABC):
    route: Route
    reason: str
    """A sentence that says why it takes no quicker route. It is empty for the device's."""
    appetite = Appetite()
    whereabouts: Whereabouts
    attrs: Mapping[str, Any] = {}
    dims: tuple[str | None, ...] | None = None
    """The names of its axes."""
    leads: Shape = ()
    """For a view, how much of the first chunk lies before each axis begins."""
    is_rescaled = False
    """Whether it gives other numbers than those that are stored."""
    steps: Sequence[tuple[str | int, Any]] = ()
    """What the bytes of its chunks went through, as its format names the codecs."""

    def __init__(self, shape: Any, dtype: np.dtype[Any], chunks: Shape | None = None) -> None:
        if dtype.hasobject:
            raise TypeError(
                f"The array's dtype, {dtype}, holds Python objects, which cannot go to a device. "
                "Store numbers, or text of a fixed length."
            )
        self.shape: Shape = tuple(map(int, shape))
        self.dtype = dtype.newbyteorder("=")
        # An array with no items may have chunks with none, which say nothing.
        self.chunks = None if 0 in self.shape and 0 in (chunks or ()) else chunks
        is_sound = all(0 <= length <= sys.maxsize for length in self.shape)
        if not is_sound or min(self.chunks or [1]) < 1:
            raise ValueError(
                f"An array cannot have the shape {self.shape} in chunks of {chunks}. "
                "Its metadata is damaged: get a new copy."
            )

    @property
    def route_in_words(self) -> str:
        return f"{self.reason} {_ROUTES[self.route]}".strip()

    def made_of(self) -> tuple[object, Sequence[Source]]:
        """For a view: plain data that says how it is made, and the sources that it is made of."""
        return None, ()

    @abstractmethod
    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        """Called on the thread that submits a block. The selection is not empty."""

    def bytes_in(self, box: Box) -> NDArray[np.uint8]:
        """`read_into` new memory. That is cleared first, since records may have gaps."""
        memory = np.zeros(math.prod(shape_of(box)) * self.dtype.itemsize, np.uint8)
        if len(memory):
            self.read_into(selection_of(box), memory)
        return memory

    def read_into(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
        """Read its items on the host, now, in C order and in the machine's byte order."""
        (reading := self.plan(selection, unpacker=None)).load(memory)
        if selection.count_copies(reading.is_transposed):
            memory[...] = selection.arrange(np, memory, self.dtype.itemsize, reading.is_transposed)

"""What every kind of array provides: a way to read a selection of its items."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.arrays._selection import Selection, Shape


class Reading(vpp.Loadable):
    """One selection on its way. It unpacks to the items' bytes, in the machine's byte order."""

    is_transposed = False
    """Whether those bytes are in Fortran's order."""


class Source(ABC):
    why_not_on_device: str | None
    path: str | None = None
    """The one file that holds the array, if there is one."""

    def __init__(self, shape: Any, dtype: np.dtype[Any], chunks: Shape | None = None) -> None:
        if dtype.hasobject:
            raise TypeError(
                f"The array's dtype, {dtype}, holds Python objects, which cannot go to a device. "
                "Store numbers, or text of a fixed length."
            )
        self.shape: Shape = tuple(map(int, shape))
        self.dtype = dtype.newbyteorder("=")
        self.chunks = chunks

    @abstractmethod
    def plan(self, selection: Selection) -> Reading:
        """Called on the thread that submits a block. The selection is not empty."""

    @abstractmethod
    def overlaps(self, out: Any, is_harmless_in_place: bool) -> bool:
        """Whether assigning to the array `out` would change items that are still to be read.

        Args:
            is_harmless_in_place: Whether an item may be changed once its own block has been read.
        """

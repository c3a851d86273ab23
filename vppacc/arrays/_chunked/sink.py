"""Where a format puts chunks that we have encoded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.source import Encoding


class Sink(ABC):
    """Making one raises `LeftToLibrary` if only the array's library can write it."""

    encoding: Encoding

    @abstractmethod
    def write(self, chunks: Integers, stored: Sequence[NDArray[np.uint8]]) -> None:
        """Store the chunks with these rows of coordinates. Each comes once."""

    def close(self) -> None:
        """Drop whatever is still incomplete."""
        return

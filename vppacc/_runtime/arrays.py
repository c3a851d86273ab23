"""What the runtime accepts as a host array."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from vppacc._backends.host import HostArray


def plain_array(array: ArrayLike) -> HostArray:
    """The same memory, without the behaviour of a subclass, which no device would have."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, np.ndarray) and hasattr(array, "filled"):
        raise TypeError("A masked array would lose its mask. Pass its data and its mask apart.")
    return np.asarray(array)

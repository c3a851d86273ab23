"""Using an array again, or giving it away uncopied, when nothing else refers to it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from sys import getrefcount

from vppacc._backends.host import HostArray, set_writable
from vppacc._backends.interface import Shape
from vppacc._runtime.pools import BufferPool

SMALL = 64 << 10
"""Up to here, a trip to the cache is a real share of what an array costs."""
_MOST_POOLS = 64  # a program may make new pools in every iteration

_SOLE_REFERENCE = (lambda holder: getrefcount(holder[0]))([object()])


def is_only_in(holder: Sequence[object]) -> bool:
    """Whether nothing else refers to `holder[0]`. An array's views do refer to it."""
    return getrefcount(holder[0]) == _SOLE_REFERENCE


class Recycler:
    """Keeps each pool's latest small arrays through a run, for buffers of the same shape."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._rings: dict[BufferPool, deque[tuple[HostArray, int]]] = {}

    def take(self, pool: BufferPool, shape: Shape) -> tuple[HostArray, int] | None:
        """The pool's oldest array and its address, if that is free and fits."""
        ring = self._rings.get(pool)
        if not ring or not is_only_in(ring[0]):
            return None
        entry = ring.popleft()
        array = entry[0]
        if array.shape != shape or array.dtype is not pool._dtype:
            return None
        set_writable(array, True)
        ring.append(entry)
        return entry

    def keep(self, pool: BufferPool, array: HostArray, address: int) -> None:
        if pool not in self._rings:
            if len(self._rings) >= _MOST_POOLS:
                self.clear()
            self._rings[pool] = deque(maxlen=self._depth)
        self._rings[pool].append((array, address))

    def clear(self) -> None:
        self._rings = {}

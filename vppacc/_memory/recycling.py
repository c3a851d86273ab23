"""Using an array again as it is, once nothing else refers to it.

A trip to the cache and a new view cost several microseconds, twice for each buffer on a GPU. Most
runs ask for the same shapes again and again, so they can skip both.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from sys import getrefcount
from typing import Any, TypeAlias

import numpy as np

from vppacc._backends.interface import Shape

Located: TypeAlias = tuple[Any, int]
"""An array and its address."""

_MOST_KEPT = 32  # each miss looks at them all
_SOLE_REFERENCE = (lambda holder: getrefcount(holder[0]))([object()])


def is_only_in(holder: Sequence[object]) -> bool:
    """Whether nothing else refers to `holder[0]`. An array's views do refer to it."""
    return getrefcount(holder[0]) == _SOLE_REFERENCE


class Recycler:
    """The latest `most` arrays of each kind, oldest first. Any thread may call `forget`."""

    def __init__(self, most: int) -> None:
        self._most = min(most, _MOST_KEPT)
        self._kinds: dict[Hashable, deque[Located]] = {}
        _recyclers.add(weakref.ref(self, _recyclers.discard))

    def take(self, kind: Hashable, shape: Shape, dtype: np.dtype[Any]) -> Located | None:
        """The oldest array of that kind, if it is unused and fits.

        If not, every unused array goes back to its cache. So the memory in use grows only at a
        time when none of it idles here, and recycling never raises its peak.
        """
        arrays = self._kinds.get(kind)
        if arrays and getrefcount((oldest := arrays[0])[0]) == _SOLE_REFERENCE:
            if oldest[0].shape == shape and oldest[0].dtype == dtype:
                arrays.rotate(-1)
                return oldest
            del oldest
        self._drop_unused()
        return None

    def keep(self, kind: Hashable, located: Located) -> None:
        self._kinds.setdefault(kind, deque(maxlen=self._most)).append(located)

    def forget(self) -> None:
        """Let every array return to its cache as soon as it is unused."""
        self._kinds = {}

    def _drop_unused(self) -> None:
        kinds = self._kinds
        for kind, arrays in list(kinds.items()):
            if any(map(is_only_in, arrays)):
                arrays = kinds[kind] = deque((a for a in arrays if not is_only_in(a)), self._most)
            if not arrays:
                del kinds[kind]


_recyclers: set[weakref.ref[Recycler]] = set()


def forget_all() -> None:
    """For when memory has run out."""
    for reference in _recyclers.copy():
        if recycler := reference():
            recycler.forget()

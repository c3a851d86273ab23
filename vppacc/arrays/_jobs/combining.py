"""Combining the results of `reduce` in pairs, on whichever unit has the second of a pair.

The pairs are fixed: 0 with 1, 2 with 3, then those two with each other, and so on. So the bits do
not depend on which job ends first or where it runs, no job waits for another, and the rounding
error of a sum grows only with the logarithm of the number of blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vppacc.arrays._selection import Shape

Combine: TypeAlias = "str | Callable[[Any, Any], Any] | Sequence[str | Callable[[Any, Any], Any]]"

_UFUNCS = {"sum": "add", "min": "minimum", "max": "maximum"}


class Node(NamedTuple):
    """The results of `2 ** level` blocks in a row, or of those that are left at the end."""

    tile: Shape
    """The part of the answer that they belong to, by the position of its first block."""
    level: int
    number: int


class Pairs:
    """Keeps each node until its partner comes.

    Args:
        count: Of the blocks for one tile.
        top: The level at which nodes are given back. By default, there is only one on it.
    """

    def __init__(self, count: int, top: int | None = None) -> None:
        self._count = count
        self._top = (count - 1).bit_length() if top is None else top
        self._waiting: dict[Node, Any] = {}
        self._lock = threading.Lock()

    def add(self, node: Node, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Returns the value of the node at the top, if this has completed one; or else `None`."""
        while node.level < self._top:
            partner = node._replace(number=node.number ^ 1)
            if partner.number << node.level < self._count:
                with self._lock:
                    if (other := self._waiting.pop(partner, None)) is None:
                        self._waiting[node] = value
                        return None
                value = combine(other, value) if node.number & 1 else combine(value, other)
            node = Node(node.tile, node.level + 1, node.number >> 1)
        return value

    def clear(self) -> None:
        self._waiting.clear()


class Combiner:
    """What the caller's `combine` stands for."""

    def __init__(self, combine: Combine) -> None:
        self._steps: list[Any] = list(combine) if isinstance(combine, tuple | list) else [combine]
        for step in self._steps or [None]:
            if not callable(step) and not (isinstance(step, str) and step in _UFUNCS):
                raise ValueError(
                    f"combine is {combine!r}. Pass 'sum', 'min' or 'max', a tuple of those, or a "
                    "function of two results. For a mean, return a sum and a count."
                )
        self._is_for_each = isinstance(combine, tuple | list)
        self._takes_whole_results = callable(combine)

    def steps_for(self, result: Any) -> list[Any]:
        """The name or the function for each of its arrays."""
        count = len(listed(result))
        if self._is_for_each and count != len(self._steps):
            raise ValueError(
                f"The kernel returned {count} arrays, and combine has {len(self._steps)} parts. "
                "Pass one for each."
            )
        return self._steps if self._is_for_each else self._steps * count

    def __call__(self, xp: Any, earlier: Any, later: Any) -> Any:
        earlier, later = moved(earlier, xp), moved(later, xp)
        if self._takes_whole_results:
            return moved(self._steps[0](earlier, later), xp)
        firsts, seconds = listed(earlier), listed(later)
        steps = self.steps_for(earlier)
        functions = [step if callable(step) else getattr(xp, _UFUNCS[step]) for step in steps]
        pairs = zip(functions, firsts, seconds, strict=True)
        return moved(like(earlier, [function(*pair) for function, *pair in pairs]), xp)


def moved(result: Any, xp: Any) -> Any:
    """As arrays on the current device. An accelerator may have several, and of several kinds."""
    arrays = []
    for array in listed(result):
        if array is None:
            raise TypeError("combine returned None. Return what its two arguments make.")
        is_cupys = hasattr(array, "__cuda_array_interface__") and hasattr(array, "get")
        arrays.append(xp.asarray(array.get() if xp is np and is_cupys else array))
    return like(result, arrays)


def listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def like(result: Any, arrays: list[Any]) -> Any:
    """The arrays in the form of a result: one, a tuple, or a named tuple."""
    if not isinstance(result, tuple | list):
        return arrays[0]
    return getattr(type(result), "_make", tuple)(arrays)

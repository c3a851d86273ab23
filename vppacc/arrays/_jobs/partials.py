"""The results of `reduce` on the devices. Those that wait belong to no job, and to no stream."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import vppacc as vpp
from vppacc.arrays._boxes import shape_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._handle import masked_items
from vppacc.arrays._jobs.combining import Pairs, like, listed, moved
from vppacc.arrays._jobs.reduction import Reduction
from vppacc.arrays._selection import Shape


@contextlib.contextmanager
def combined(
    reduction: Reduction,
    acc: vpp.VPP_ACC,
    watches: Sequence[Watch],
    positions: Iterable[Shape],
    top: int | None = None,
) -> Iterator[Iterator[tuple[Shape, Any]]]:
    """Each position, with the value of the node on the level `top` that it completes, or `None`."""
    partials = _Partials(reduction, pairs := Pairs(reduction.count, top))
    try:
        with reduction.feed.results(acc, watches, positions, partial(_Part, partials)) as results:
            yield results
    finally:
        pairs.clear()  # or a traceback would keep them on the device


class _Partials:
    def __init__(self, reduction: Reduction, pairs: Pairs) -> None:
        self._reduction, self._pairs = reduction, pairs
        self._kinds: list[object] = []
        self.nbytes: int | None = None
        """Of the largest result so far."""

    def add(self, position: Shape, returned: Any, acc: Any) -> Any:
        reduction = self._reduction
        value = self._copied(returned, acc.xp)
        if reduction.has_axes:
            self._require_reduced(position, returned)
        self._require_same_kind(value)
        self.nbytes = max(self.nbytes or 0, sum(array.nbytes for array in listed(value)))
        acc.stream.synchronize()
        return self._pairs.add(reduction.node_at(position), value, partial(self._combine, acc))

    def _copied(self, returned: Any, xp: Any) -> Any:
        """It may be a view of the block, or of the unit's state. A sum counts bools."""
        _require_numbers(returned)
        steps, arrays = self._reduction.combiner.steps_for(returned), listed(moved(returned, xp))
        counts = [step == "sum" and a.dtype == bool for step, a in zip(steps, arrays, strict=True)]
        copies = (a.astype(int) if c else a.copy() for a, c in zip(arrays, counts, strict=True))
        return like(returned, [*copies])

    def _combine(self, acc: Any, earlier: Any, later: Any) -> Any:
        try:
            return self._reduction.combiner(acc.xp, earlier, later)
        finally:
            acc.stream.synchronize()  # before another unit reads the result, or reuses the two

    def _require_reduced(self, position: Shape, returned: Any) -> None:
        block = shape_of(self._reduction.feed.tiling.covered(position))
        kept = shape_of(self._reduction.place_of(position))
        for shape in (tuple(each.shape) for each in listed(returned) if hasattr(each, "shape")):
            # A later block may be cut short to the shape of its result by chance.
            is_unreduced = (
                not any(position) and shape == block and math.prod(block) > math.prod(kept)
            )
            if shape[: len(kept)] != kept or is_unreduced:
                raise ValueError(
                    f"The kernel made {shape} of a block of {block}, and axis calls for {kept}. "
                    "Reduce the block over the same axes as you pass to reduce, and return a count "
                    "as a Python int."
                )

    def _require_same_kind(self, value: Any) -> None:
        rank = len(self._reduction.kept)
        steps = zip(self._reduction.combiner.steps_for(value), listed(value), strict=True)
        # A function may well join results of any length.
        kinds = [(part.shape[rank:], str(part.dtype)) for step, part in steps if not callable(step)]
        if not self._kinds:
            self._kinds.append(kinds)
        if kinds != self._kinds[0]:
            raise ValueError(
                f"One result has the further axes and dtypes {kinds}, but another "
                f"{self._kinds[0]}. Return the same kind each time, or pass the axis that the "
                "kernel reduces."
            )


def _require_numbers(result: Any) -> None:
    for array in listed(result):
        if not (hasattr(array, "shape") or isinstance(array, int | float | complex)):
            raise TypeError(
                f"A result is a {type(array).__name__}. For reduce, return an array or a number, "
                "or a tuple of them, without vpp.on_device."
            )
        if masked_items(array).any():
            raise TypeError("A result has masked items, which would be combined. Fill them.")


class _Part(vpp.Storable):
    """Only a result that completes a node at the top is downloaded."""

    def __init__(self, partials: _Partials, position: Shape) -> None:
        self._partials, self._position = partials, position

    @property
    def nbytes(self) -> int | None:
        """The result, its copy, and what that is combined into."""
        return None if (nbytes := self._partials.nbytes) is None else 3 * nbytes

    def pack(self, result: Any, acc: Any) -> Any:
        return self._partials.add(self._position, result, acc)

    def store(self, data: Any) -> tuple[Shape, Any]:
        return self._position, data

"""The sources of a job, broadcast against each other as NumPy would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vppacc.arrays._array import open
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.layout import Layout, layout_of


class Inputs:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.shape = _broadcast([source.shape for source in sources])
        self.dims = _common_dims(sources, self.shape)
        """A name or `None` for each axis."""
        self.lead = max(sources, key=lambda source: (math.prod(source.shape), len(source.shape)))
        """The first of the largest. Blocks follow its chunks, and a new array takes after it."""
        self.whole = [source for source in sources if self.is_whole(source)] or [self.lead]
        """Those that are not repeated, or else the lead."""
        self.itemsize = sum(source.dtype.itemsize for source in self.whole)
        """The bytes that are read for each item, apart from those of sources that are repeated."""

    @classmethod
    def of(cls, given: Any) -> Inputs:
        """For one source, or a tuple of them."""
        if not (several := given if isinstance(given, tuple | list) else [given]):
            raise ValueError("There is no source. Pass at least one.")
        return cls([open(source)._source for source in several])

    def is_whole(self, source: Source) -> bool:
        """Whether none of its items is repeated."""
        return math.prod(source.shape) == math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        if not self.is_whole(self.lead):
            return Layout(self.shape, self.itemsize)
        _, _, chunks, shards, leads = layout_of(self.lead)
        missing = len(self.shape) - len(self.lead.shape)
        chunks, shards = (lengths and (1,) * missing + lengths for lengths in (chunks, shards))
        return Layout(self.shape, self.itemsize, chunks, shards, leads and (0,) * missing + leads)

    def nbytes_in(self, box: Sequence[range]) -> int:
        return math.prod(map(len, box)) * self.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    """`np.broadcast_shapes` refuses a shape with more items than memory could have."""
    whole = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(whole) - len(shape)):
            if length != whole[axis] and 1 not in (length, whole[axis]):
                raise ValueError(
                    f"Sources of the shapes {' and '.join(map(str, shapes))} cannot be broadcast. "
                    "Counted from the last, their axes must be equal or 1. To add an axis, pass a "
                    "view such as arrays.open(source)[:, None]."
                )
            whole[axis] = length if whole[axis] == 1 else whole[axis]
    return tuple(whole)


def _common_dims(sources: Sequence[Source], shape: Shape) -> list[str | None]:
    """Where lengths happen to be equal, only the names can show that axes are mixed up."""
    dims: list[str | None] = [None] * len(shape)
    for source in sources:
        axes = range(len(shape) - len(source.shape), len(shape))
        earlier = dims.copy()
        for axis, name, length in zip(axes, source.dims or (), source.shape, strict=False):
            if name is None or length != shape[axis]:
                continue
            if name in earlier and earlier[axis] != name and length > 1:
                raise ValueError(
                    f"A source of {source.shape} has the axes {source.dims}, which do not line up "
                    f"with the others' {tuple(earlier)} of {shape}. Sources are broadcast from the "
                    "last axis. To add one, pass a view such as arrays.open(source)[:, None]."
                )
            dims[axis] = dims[axis] or name
    return dims


def axes_in(axis: Any, rank: int, name: str) -> frozenset[int]:
    """One axis or several, which may count from the end."""
    axes = axis if np.ndim(axis) else (axis,)
    return frozenset(np.lib.array_utils.normalize_axis_tuple(tuple(axes), rank, name))

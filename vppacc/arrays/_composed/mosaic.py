"""One array that is made of many, each of which has its place in it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from vppacc.arrays._composed.pieces import Piece, plan_pieces
from vppacc.arrays._places import whereabouts_of_parts
from vppacc.arrays._selection import Axis, Selection, Shape
from vppacc.arrays._source import Reading, Route, Source, Unpacker


class Part(NamedTuple):
    source: Source
    place: tuple[range, ...]
    """As long as the source is, along each axis."""


class MosaicSource(Source):
    """Later parts cover earlier ones. There is at least one.

    Args:
        fill: The value of the items that no part covers, or `None` if there are none.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], parts: Sequence[Part], fill: Any = None
    ) -> None:
        sources = [part.source for part in parts]
        chunks = [source.chunks for source in sources if source.chunks]
        super().__init__(shape, dtype, max(chunks, key=math.prod, default=None))
        self.parts, self.fill = parts, fill
        self.is_rescaled = any(source.is_rescaled for source in sources)
        self.leads = sources[0].leads  # those of the others may differ, which costs some reads
        slowest = max(sources, key=lambda source: get_args(Route).index(source.route))
        self.route, self.reason = slowest.route, slowest.reason
        self.appetite = max(source.appetite for source in sources)
        self.whereabouts = whereabouts_of_parts([source.whereabouts for source in sources])
        bounds = [(axis.start, axis.stop) for part in parts for axis in part.place]
        self._starts, self._stops = np.reshape(bounds, (len(parts), len(shape), 2)).T

    def made_of(self) -> tuple[object, Sequence[Source]]:
        return (self.fill, [part.place for part in self.parts]), [p.source for p in self.parts]

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        is_near = np.ones(len(self.parts), bool)
        for axis, starts, stops in zip(selection.axes, self._starts, self._stops, strict=True):
            is_near &= (starts <= axis[-1]) & (stops > axis[0])
        near = (self.parts[number] for number in np.flatnonzero(is_near).tolist())
        pieces = [piece for part in near if (piece := _piece_of(part, selection))]
        return plan_pieces(pieces, selection.counts, self.dtype, self.fill, unpacker)


def _piece_of(part: Part, selection: Selection) -> Piece | None:
    shared = list(map(_shared, selection.axes, part.place))
    if not all(place for place, _ in shared):
        return None
    axes = tuple(own for _, own in shared)
    return Piece(part.source, Selection(axes, tuple(map(len, axes))), tuple(p for p, _ in shared))


def _shared(axis: Axis, place: range) -> tuple[Axis, Axis]:
    """The positions that both have: as numbered along `axis`, and as numbered along `place`."""
    near = range(bisect.bisect_left(axis, place.start), bisect.bisect_left(axis, place.stop))
    if isinstance(axis, list):
        numbers = [number for number in near if axis[number] in place]
        return numbers, [place.index(axis[number]) for number in numbers]
    # Two ranges meet at even distances, so the first two meetings tell the rest.
    meetings = (number for number in near if axis[number] in place)
    if (first := next(meetings, None)) is None:
        return range(0), range(0)
    own = place.index(axis[first])
    if (second := next(meetings, None)) is None:
        return range(first, first + 1), range(own, own + 1)
    both, step = range(first, near.stop, second - first), place.index(axis[second]) - own
    return both, range(own, own + len(both) * step, step)

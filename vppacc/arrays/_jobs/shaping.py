"""Where a block's result lies in the whole, given `zoom` and `drop_axis`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from vppacc.arrays._boxes import Box, shape_of
from vppacc.arrays._jobs.inputs import axes_in
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.defaults import Wishes
from vppacc.arrays._tiles.tiling import Tiling

Zoom: TypeAlias = float | Fraction | Sequence[float | Fraction]

_FINEST_STEP = 100_000
_ROUNDING = 1e-7  # of a float32


class Shaping:
    """Axis `n` of a result stands for the sources' axis `kept[n]`, unless the kernel changes it."""

    def __init__(self, shape: Shape, zoom: Zoom, drop_axis: Any) -> None:
        self._shape = shape
        self.dropped = axes_in(() if drop_axis is None else drop_axis, len(shape), "drop_axis")
        self.kept = [axis for axis in range(len(shape)) if axis not in self.dropped]
        self.zooms = _checked_zooms(zoom, self.kept, len(shape))
        """For each axis of a result."""
        self.lengths = [
            _rounded(shape[n] * by) for n, by in zip(self.kept, self.zooms, strict=True)
        ]
        """Likewise: the one or two that the whole may have."""
        self.steps = self.unit_for([(1,) * len(self.kept)])
        """The smallest block whose result has whole items."""

    @property
    def keeps_places(self) -> bool:
        return not self.dropped and all(zoom == 1 for zoom in self.zooms)

    def wishes(self, chunks: Sequence[Shape] = (), files: Sequence[Shape] = ()) -> Wishes:
        """For results that have those chunks and files."""
        aligned = (self.unit_for(chunks), self.unit_for(files)) if chunks else ((), ())
        return Wishes(self.dropped, self.steps, *aligned)

    def unit_for(self, cells: Sequence[Shape]) -> Shape:
        """The smallest block whose result is made of whole cells, of each of these shapes."""
        unit = [1] * len(self._shape)
        for cell in cells:
            for axis, zoom, length in zip(self.kept, self.zooms, cell, strict=False):
                unit[axis] = math.lcm(unit[axis], (length / zoom).numerator)
        return tuple(unit)

    def require_fit(self, tiling: Tiling) -> None:
        for axis, zoom in zip(self.kept, self.zooms, strict=True):
            if (length := tiling.tile[axis]) < self._shape[axis] and length % zoom.denominator:
                raise ValueError(
                    f"Blocks of {tiling.tile} would give results of {float(length * zoom):g} items "
                    f"along their axis {axis}. With a zoom of {zoom}, pass a shape that is a "
                    f"multiple of {zoom.denominator} there."
                )

    def _fixed(self, tiling: Tiling) -> list[int]:
        """The axes of a result whose lengths are not left to the kernel."""
        axes = enumerate(zip(self.kept, self.zooms, strict=True))
        return [
            n for n, (axis, zoom) in axes if axis in tiling.cut_axes or zoom != 1 or self.dropped
        ]

    def is_rounded(self, tiling: Tiling) -> bool:
        """Whether only the last block can show the shape of the whole."""
        counts, axes = tiling.bands.whole, zip(self.kept, self.lengths, strict=True)
        return any(len(lengths) > 1 and counts[axis] > 1 for axis, lengths in axes)

    def require_suitable(self, shape: Shape, tiling: Tiling) -> None:
        """For the shape of an `out`, before there is any result."""
        if not self._agrees(shape, self.lengths, tiling):
            raise ValueError(
                f"out has the shape {shape}, but the results make up {_in_words(self.lengths)}. "
                "Create it with that shape, or pass the zoom and drop_axis that give out's. Only "
                "an axis that is not cut may change otherwise: if the kernel needs whole rows, "
                "pass a number of them as shape."
            )

    def _agrees(self, shape: Shape, lengths: Sequence[set[int]], tiling: Tiling) -> bool:
        if self.dropped and len(shape) != len(self.kept):
            return False
        return all(n < len(shape) and shape[n] in lengths[n] for n in self._fixed(tiling))

    def whole_of(
        self, result: Shape, tiling: Tiling, position: Shape, known: Shape | None
    ) -> Shape:
        """The shape that a result is a part of.

        Args:
            known: That shape from elsewhere. Any block but the last needs it if it `is_rounded`.
        """
        block = tiling.widened(position)
        axes = [(block[axis], zoom) for axis, zoom in zip(self.kept, self.zooms, strict=True)]
        if not self._agrees(result, lengths := [_rounded(len(n) * by) for n, by in axes], tiling):
            raise self._misfit(result, shape_of(block), lengths, tiling)
        whole = list(result)
        for n in self._fixed(tiling):
            axis, zoom = axes[n]
            if axis.stop == self._shape[self.kept[n]]:
                whole[n] += int(axis.start * zoom)
            else:
                whole[n] = known[n] if known and len(self.lengths[n]) > 1 else min(self.lengths[n])
        return tuple(whole)

    def _misfit(
        self, result: Shape, block: Shape, lengths: Sequence[set[int]], tiling: Tiling
    ) -> ValueError:
        made = f"The kernel made {result} of a block of {block}"
        if not self.keeps_places:
            return ValueError(
                f"{made}, and zoom and drop_axis call for {_in_words(lengths)}. Make those match "
                "the kernel, and have it leave the halo on."
            )
        axis = next(n for n in self._fixed(tiling) if result[n : n + 1] != block[n : n + 1])
        return ValueError(
            f"{made}. Keep the length of axis {axis}, with any halo, since the array is cut along "
            "it; or pass zoom or drop_axis. If the kernel needs whole rows, pass a number of them "
            "as shape. For results of other shapes, use reduce, or acc.map(array.iter_blocks())."
        )

    def place_of(self, box: Box, whole: Shape) -> Box:
        """Where the result of a box of the sources lies in a whole of this shape."""
        place = [*map(range, whole)]
        for n, (axis, zoom) in enumerate(zip(self.kept, self.zooms, strict=True)):
            if len(own := box[axis]) < self._shape[axis]:
                stop = whole[n] if own.stop == self._shape[axis] else int(own.stop * zoom)
                place[n] = range(int(own.start * zoom), stop)
        return tuple(place)


def _checked_zooms(zoom: Any, kept: list[int], rank: int) -> list[Fraction]:
    if not np.ndim(zoom):
        return [_as_fraction(zoom)] * len(kept)
    if len(zoom) not in (rank, len(kept)):
        raise ValueError(f"zoom is {zoom!r}. Pass one number, or one for each of the {rank} axes.")
    return [*map(_as_fraction, [zoom[axis] for axis in kept] if len(zoom) == rank else zoom)]


def _as_fraction(zoom: Any) -> Fraction:
    """A float such as 1 / 3 stands for the fraction that it is nearest to."""
    if not isinstance(zoom, numbers.Real):
        raise TypeError(f"zoom has {zoom!r}. Pass numbers, such as 0.5 or 2.")
    if not 0 < (value := float(zoom)) < math.inf:
        raise ValueError(f"zoom has {zoom!r}. Pass numbers above 0, or use drop_axis.")
    if isinstance(zoom, numbers.Rational):
        return Fraction(int(zoom.numerator), int(zoom.denominator))
    limits = (10**digits for digits in range(1, len(str(_FINEST_STEP))))
    for fraction in map(Fraction(value).limit_denominator, limits):
        if math.isclose(fraction, value, rel_tol=_ROUNDING):
            return fraction
    raise ValueError(f"zoom has {zoom!r}, which is no simple ratio. Pass a fractions.Fraction.")


def _rounded(length: Fraction) -> set[int]:
    return {math.floor(length), math.ceil(length)}


def _in_words(lengths: Sequence[set[int]]) -> str:
    axes = [" or ".join(map(str, sorted(each))) for each in lengths]
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"

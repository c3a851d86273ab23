"""`concatenate` and `stack`: one lazy array over many."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from vppacc._files.inspecting import PATH_TYPES
from vppacc.arrays._array import Array, open
from vppacc.arrays._composed.mosaic import MosaicSource, Part
from vppacc.arrays._composed.views import ViewSource
from vppacc.arrays._selection import select
from vppacc.arrays._source import Source


def concatenate(arrays: Iterable[Any], axis: SupportsIndex = 0) -> Array:
    """Join arrays along an axis that they have, as NumPy would. Nothing is read.

    A block may span several of them, and each keeps its route.

    Args:
        arrays: `Array`s, or what `open` takes. Their other axes must match. Numbers of different
            dtypes are promoted as in NumPy.
        axis: The number of that axis, which may count from the end.

    Raises:
        TypeError: Their dtypes differ, and are not all numbers.
        ValueError: There are none, they lack the axis, or their shapes or the orders of their
            named axes differ.

    Example:
        >>> both = arrays.concatenate([np.arange(3), np.arange(10, 12)])
        >>> acc.submit(both[2:4]).result().tolist()
        [3, 11]
    """
    sources = _sources_of(arrays)
    axis = normalize_axis_index(operator.index(axis), len(sources[0].shape))
    _require_match(sources, but_along=axis)
    return Array(_joined(sources, axis))


def stack(arrays: Iterable[Any], axis: SupportsIndex = 0) -> Array:
    """Join arrays of one shape along a new axis, as NumPy would. Nothing is read.

    Args:
        arrays: As for `concatenate`.
        axis: The number that the new axis gets, which may count from the end.

    Raises:
        TypeError: As for `concatenate`.
        ValueError: Likewise.

    Example:
        >>> arrays.stack([np.zeros((4, 3))] * 2, axis=-1).shape
        (4, 3, 2)
    """
    sources = _sources_of(arrays)
    axis = normalize_axis_index(operator.index(axis), len(sources[0].shape) + 1)
    _require_match(sources, but_along=None)
    widened = select(sources[0].shape, (*[slice(None)] * axis, None))
    return Array(_joined([ViewSource(source, widened) for source in sources], axis))


def _sources_of(arrays: Iterable[Any]) -> list[Source]:
    if isinstance(arrays, (*PATH_TYPES, Array)):
        raise TypeError("That is one array. Pass a list of them.")
    if not (sources := [open(array)._source for array in arrays]):
        raise ValueError("There are no arrays to join. Pass at least one.")
    return sources


def _require_match(sources: Sequence[Source], but_along: int | None) -> None:
    def others(source: Source) -> list[int]:
        return [-1 if axis == but_along else n for axis, n in enumerate(source.shape)]

    first = sources[0]
    for number, source in enumerate(sources):
        if others(source) != others(first):
            rule = "" if but_along is None else f", except along axis {but_along}"
            raise ValueError(
                f"Array {number} has the shape {source.shape}, and the first {first.shape}. They "
                f"must be the same{rule}."
            )
        if source.dims != first.dims and set(source.dims or ()) == set(first.dims or ()):
            raise ValueError(
                f"Array {number} has the axes {source.dims}, and the first {first.dims}. They must "
                "be in the same order."
            )


def _joined(sources: Sequence[Source], axis: int) -> MosaicSource:
    dtypes = {source.dtype for source in sources}
    if len(dtypes) > 1 and not all(dtype.kind in "biufc" for dtype in dtypes):
        names = ", ".join(sorted(map(str, dtypes)))
        raise TypeError(f"The arrays have the dtypes {names}. Only numbers may differ.")
    dtype = np.result_type(*dtypes) if len(dtypes) > 1 else sources[0].dtype
    parts, length = [], 0
    for source in sources:
        for inner, place in _parts_of(source, dtype):
            along = range(place[axis].start + length, place[axis].stop + length)
            parts.append(Part(inner, (*place[:axis], along, *place[axis + 1 :])))
        length += source.shape[axis]
    shape = sources[0].shape
    joined = MosaicSource((*shape[:axis], length, *shape[axis + 1 :]), dtype, parts)
    joined.dims = sources[0].dims if len({source.dims for source in sources}) == 1 else None
    joined.attrs = _common_attrs(sources)
    return joined


def _parts_of(source: Source, dtype: np.dtype[Any]) -> Sequence[Part]:
    """An array that grows by one more in each round of a loop must not nest ever deeper.

    It stays whole only if its parts are converted twice, which may round otherwise than once.
    """
    if (
        isinstance(source, MosaicSource)
        and source.fill is None
        and (source.dtype == dtype or all(p.source.dtype == source.dtype for p in source.parts))
    ):
        return source.parts
    return [Part(source, tuple(map(range, source.shape)))]


def _common_attrs(sources: Sequence[Source]) -> dict[str, Any]:
    """They are compared as text, since they may be arrays, NaN, or nested lists of any shape."""
    common = dict(sources[0].attrs)
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        for name, value in sources[0].attrs.items():
            text = repr(value)
            if any(repr(source.attrs.get(name)) != text for source in sources):
                del common[name]
    return common

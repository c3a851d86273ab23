"""Any array that can be sliced, read by its own library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._handle import Handle, is_lazy_in_dask, masked_items
from vppacc.arrays._places import is_xarrays, library_of, wrapped_by_xarray
from vppacc.arrays._selection import Axis, Selection, Shape, key_for, runs_of
from vppacc.arrays._source import Reading, Source, Unpacker


class LibrarySource(Source):
    def __init__(self, array: Any) -> None:
        """It takes the array, or a `Handle` on it."""
        if isinstance(array, np.ma.MaskedArray):
            raise _masked("is masked", "array.astype(float).filled(np.nan)")
        self.route, self.reason = "library", "vppacc does not know this kind of array."
        self.handle = array if isinstance(array, Handle) else Handle(array)
        self.whereabouts = self.handle.whereabouts
        with self.handle.turn():
            array = self.handle.array
            shape, chunks = tuple(array.shape), _regular_chunks(array)
            dtype = _dtype_of(self.handle)
            if is_xarrays(array):
                self.attrs, self.dims = dict(array.attrs), tuple(map(str, array.dims)) or None
        # An item that is itself an array adds axes, as it does in NumPy.
        super().__init__((*shape, *dtype.shape), dtype.base, chunks and (*chunks, *dtype.shape))
        self._rank = len(shape)

    @property
    def array(self) -> Any:
        return self.handle.array

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        return LibraryReading(self, selection)

    def read_with_library(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
        target: NDArray[Any] = np.ndarray(selection.counts, self.dtype, memory)
        first, others = selection.axes[:1], selection.axes[1:]
        if not first or isinstance(first[0], range) or self._takes_lists():
            self._copy(selection.axes, target)
            return
        for run in runs_of(first[0]):
            self._copy((run, *others), target[: len(run)])
            target = target[len(run) :]

    def _copy(self, axes: Sequence[Axis], target: NDArray[Any]) -> None:
        key = tuple(map(key_for, axes))
        items = self._read(key[: self._rank])
        if masked_items(items).any():
            raise _masked("has masked items", "dask.array.ma.filled(array.astype(float), np.nan)")
        items = np.asarray(items)[..., *key[self._rank :]]
        if items.shape != target.shape or not np.can_cast(items.dtype, target.dtype):
            raise ValueError(
                f"The array gave {items.shape} of {items.dtype}, where its shape and dtype promise "
                f"{target.shape} of {target.dtype}. If it has changed, open it again."
            )
        target[...] = items

    def _read(self, key: tuple[Any, ...]) -> Any:
        return self.handle.read(key)

    def _takes_lists(self) -> bool:
        return isinstance(self.array, np.ndarray)


def _masked(state: str, filling: str) -> TypeError:
    return TypeError(
        f"The array {state}, and a kernel would not see that. Fill the gaps with NaN, as by "
        f"{filling}, and have the kernel leave those out."
    )


def _regular_chunks(array: Any) -> Shape | None:
    """The shape of its chunks, if all have the same."""
    try:
        sizes = getattr(array, "chunks", None)
    except NotImplementedError:  # zarr's answer for a rectilinear grid
        return None
    if is_lazy_in_dask(array) and isinstance(sizes, tuple):
        # One chunk says nothing of how the array is stored, and may be far too large for a block.
        sizes = tuple(map(_common_length, sizes)) if math.prod(map(len, sizes)) > 1 else None
    elif is_xarrays(array) and library_of(wrapped_by_xarray(array)) == "xarray":  # still in a file
        sizes = tuple(map(array.encoding.get("preferred_chunks", {}).get, array.dims))
    is_regular = isinstance(sizes, tuple) and all(type(size) is int for size in sizes)
    return sizes if sizes and is_regular else None


def _common_length(lengths: Sequence[int]) -> int | None:
    """That of Dask's chunks along one axis, of which the last may be shorter."""
    is_regular = len(set(lengths[:-1])) <= 1 and 0 < lengths[-1] <= lengths[0]
    return int(lengths[0]) if is_regular else None


def _dtype_of(handle: Handle) -> np.dtype[Any]:
    """That of its slices. PyTorch has dtypes of its own, and netCDF converts what it has stored."""
    array = handle.array

    def of_corner(length: int) -> np.dtype[Any]:
        return np.asarray(handle.read((slice(0, length),) * len(array.shape))).dtype

    is_converted = any(hasattr(array, name) for name in ("scale_factor", "add_offset", "_Unsigned"))
    try:
        return of_corner(1) if is_converted else np.dtype(array.dtype)
    except TypeError:
        return of_corner(0)


class LibraryReading(Reading):
    def __init__(self, source: LibrarySource, selection: Selection) -> None:
        self._source = source
        self._selection = selection
        self.nbytes = math.prod(selection.counts) * source.dtype.itemsize

    def needs_this_thread(self, is_whole_job: bool) -> bool:
        return self._source.handle.needs_this_thread(is_whole_job)

    def load(self, memory: NDArray[np.uint8]) -> None:
        self._source.read_with_library(self._selection, memory)

"""Any array that can be sliced, read by its own library."""

from __future__ import annotations

import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Axis, Selection, Shape, key_for, runs_of
from vppacc.arrays._source import Reading, Source


class LibrarySource(Source):
    why_not_on_device: str | None = "Only its own library can read this kind of array."

    def __init__(self, array: Any) -> None:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("The array is masked, and a kernel would not see that. Pass its data.")
        try:
            dtype = np.dtype(array.dtype)
        except TypeError:  # the library has dtypes of its own, as PyTorch does
            dtype = np.asarray(array[(slice(0, 0),) * len(array.shape)]).dtype
        chunks = getattr(array, "chunks", None)
        is_regular = isinstance(chunks, tuple) and all(type(size) is int for size in chunks)
        # An item that is itself an array adds axes, as it does in NumPy.
        shape = *array.shape, *dtype.shape
        super().__init__(
            shape, dtype.base, (*chunks, *dtype.shape) if chunks and is_regular else None
        )
        self.array = array
        self._rank = len(array.shape)
        if isinstance(array, np.memmap) and array.filename:
            self.path = os.fspath(array.filename)

    def plan(self, selection: Selection) -> Reading:
        return _LibraryReading(self, selection)

    def overlaps(self, out: Any, is_harmless_in_place: bool) -> bool:
        array = self.array
        if isinstance(array, np.ndarray) and isinstance(out, np.ndarray):
            is_in_place = (array.ctypes.data, array.strides) == (out.ctypes.data, out.strides)
            if not is_in_place and np.shares_memory(array, out):
                return True
        else:
            is_in_place = self._is_same_array(out)
        return (is_in_place or maps_file(out, self.path)) and not is_harmless_in_place

    def read_into(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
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
        items = np.asarray(self._read(key[: self._rank]))[..., *key[self._rank :]]
        if items.shape != target.shape or not np.can_cast(items.dtype, target.dtype):
            raise ValueError(
                f"The array gave {items.shape} of {items.dtype}, where its shape and dtype promise "
                f"{target.shape} of {target.dtype}. If it has changed, open it again."
            )
        target[...] = items

    def _read(self, key: tuple[Any, ...]) -> Any:
        return self.array[key]

    def _takes_lists(self) -> bool:
        return isinstance(self.array, np.ndarray)

    def _is_same_array(self, other: Any) -> bool:
        return other is self.array


class StoredSource(LibrarySource):
    """An array in storage, where a chunk may be damaged."""

    @abstractmethod
    def name_of(self, chunk: Shape) -> str:
        """What an error calls the chunk at these coordinates, beginning with its file."""

    def damaged(self, chunk: Shape, cause: str) -> ValueError:
        return ValueError(f"{self.name_of(chunk)} is damaged: {cause}. Get a new copy of the file.")

    def read_into(self, selection: Selection, memory: NDArray[np.uint8]) -> None:
        try:
            super().read_into(selection, memory)
        except Exception as error:
            if _may_be_damage(error) and self.chunks:
                self._blame_a_chunk(selection, self.chunks[: self._rank])
            raise

    def _blame_a_chunk(self, selection: Selection, sizes: Shape) -> None:
        """The libraries do not say which chunk they could not decode, so try each."""
        touched = [
            dict.fromkeys(position // size for position in axis)
            for axis, size in zip(selection.axes, sizes, strict=False)
        ]
        for chunk in itertools.product(*touched):
            corner = [number * size for number, size in zip(chunk, sizes, strict=True)]
            try:
                self._read(tuple(slice(start, start + 1) for start in corner))
            except Exception as error:
                if _may_be_damage(error):
                    raise ValueError(f"{self.name_of(chunk)} cannot be decoded: {error}") from error
                raise

    def _takes_lists(self) -> bool:
        return self._rank > 0


def _may_be_damage(error: Exception) -> bool:
    is_the_systems = isinstance(error, OSError) and error.errno is not None
    return not (is_the_systems or isinstance(error, MemoryError | ConnectionError | TimeoutError))


def maps_file(array: Any, path: str | None) -> bool:
    """Whether `array` is a memory map of the file at `path`."""
    return isinstance(array, np.memmap) and is_same_file(array.filename, path)


def is_same_file(one: Any, other: Any) -> bool:
    exist = all(path and os.path.exists(path) for path in (one, other))
    return exist and os.path.samefile(one, other)


class _LibraryReading(Reading):
    def __init__(self, source: LibrarySource, selection: Selection) -> None:
        self._source = source
        self._selection = selection
        self.nbytes = math.prod(selection.counts) * source.dtype.itemsize

    def load(self, memory: NDArray[np.uint8]) -> None:
        self._source.read_into(self._selection, memory)

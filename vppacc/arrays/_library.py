"""Any array that can be sliced, read by its own library."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc.arrays._selection import Axis, Selection, Shape, key_for, runs_of
from vppacc.arrays._source import Reading, Source

_THREAD_SAFE_LIBRARIES = {"dask", "h5py", "numpy", "torch", "vppacc", "zarr"}
_one_at_a_time = threading.Lock()


def _renew_lock() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def turn_at(array: Any) -> contextlib.AbstractContextManager[object]:
    """Around each use of an array. netCDF, for one, crashes if two threads use it at once."""
    is_safe = type(array).__module__.partition(".")[0] in _THREAD_SAFE_LIBRARIES
    return contextlib.nullcontext() if is_safe else _one_at_a_time


class LibrarySource(Source):
    why_not_on_device: str | None = "Only its own library can read this kind of array."

    def __init__(self, array: Any) -> None:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("The array is masked, and a kernel would not see that. Pass its data.")
        dtype = _dtype_of(array)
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
        return LibraryReading(self, selection)

    def overlaps(self, out: Any, is_harmless_in_place: bool) -> bool:
        array = self.array
        if isinstance(array, np.ndarray) and isinstance(out, np.ndarray):
            is_in_place = (array.ctypes.data, array.strides) == (out.ctypes.data, out.strides)
            if not is_in_place and np.shares_memory(array, out):
                return True
        else:
            is_in_place = not is_harmless_in_place and self._is_same_array(out)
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
        items = self._read(key[: self._rank])
        if np.ma.is_masked(items):
            raise TypeError(
                "The array has masked items, and a kernel would not see that. Fill them, or turn "
                "its masking off."
            )
        items = np.asarray(items)[..., *key[self._rank :]]
        if items.shape != target.shape or not np.can_cast(items.dtype, target.dtype):
            raise ValueError(
                f"The array gave {items.shape} of {items.dtype}, where its shape and dtype promise "
                f"{target.shape} of {target.dtype}. If it has changed, open it again."
            )
        target[...] = items

    def _read(self, key: tuple[Any, ...]) -> Any:
        with turn_at(self.array):
            return np.asanyarray(self.array[key])

    def _takes_lists(self) -> bool:
        return isinstance(self.array, np.ndarray)

    def _is_same_array(self, other: Any) -> bool:
        """One may also wrap the other, as a tensor or an xarray object can wrap NumPy's memory."""
        if not (hasattr(other, "__array__") and hasattr(other, "__getitem__")):
            return other is self.array
        return other is self.array or np.shares_memory(_corner(self.array, 1), _corner(other, 1))


def _corner(array: Any, length: int) -> NDArray[Any]:
    with turn_at(array):
        return np.asarray(array[(slice(0, length),) * len(array.shape)])


def _dtype_of(array: Any) -> np.dtype[Any]:
    """That of its slices. PyTorch has dtypes of its own, and netCDF scales what it has stored."""
    is_scaled = hasattr(array, "scale_factor") or hasattr(array, "add_offset")
    try:
        return _corner(array, 1).dtype if is_scaled else np.dtype(array.dtype)
    except TypeError:
        return _corner(array, 0).dtype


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
    others = vpp.Error | MemoryError | ConnectionError | TimeoutError
    return not (is_the_systems or isinstance(error, others))


def maps_file(array: Any, path: str | None) -> bool:
    """Whether `array` is a memory map of the file at `path`."""
    return isinstance(array, np.memmap) and is_same_file(array.filename, path)


def is_same_file(one: Any, other: Any) -> bool:
    exist = all(path and os.path.exists(path) for path in (one, other))
    return exist and os.path.samefile(one, other)


class LibraryReading(Reading):
    def __init__(self, source: LibrarySource, selection: Selection) -> None:
        self._source = source
        self._selection = selection
        self._already_read: NDArray[np.uint8] | None = None
        self.nbytes = math.prod(selection.counts) * source.dtype.itemsize

    def read_now(self) -> None:
        """On this thread, so that `load` only has to copy."""
        self.load(memory := np.empty(self.nbytes, np.uint8))
        self._already_read = memory

    def load(self, memory: NDArray[np.uint8]) -> None:
        if self._already_read is None:
            self._source.read_into(self._selection, memory)
        else:
            memory[...] = self._already_read

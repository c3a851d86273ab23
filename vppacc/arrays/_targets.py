"""What `map_blocks` writes to: a new `.npy` file, or another library's array."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from abc import ABC, abstractmethod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vppacc._files import npy
from vppacc.arrays._converting import converted, require_packable
from vppacc.arrays._handle import Handle, is_lazy_in_dask, masked_items
from vppacc.arrays._places import (
    BYTES,
    Place,
    Whereabouts,
    is_xarrays,
    library_of,
    wrapped_by_xarray,
)
from vppacc.arrays._selection import Shape


class Target(ABC):
    whereabouts: Whereabouts
    needs_callers_thread: bool
    """Whether a writer's thread might wait for ever, where Ctrl-C could not reach it."""
    takes_tiles = True
    """Whether it can be written anywhere, and not only at its end."""

    @abstractmethod
    def begin(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        """The first result has shown what the whole will be."""

    @abstractmethod
    def write(self, place: tuple[slice, ...], items: NDArray[Any]) -> None:
        """The parts come once each. Whole rows come in order, and tiles in any."""


class FileTarget(Target):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        status = os.fstat(file.fileno())
        self.whereabouts = Whereabouts(Place((status.st_dev, status.st_ino), BYTES))
        self.needs_callers_thread = not stat.S_ISREG(status.st_mode)
        self.takes_tiles = npy.is_new_file(file)

    def begin(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._writer = npy.Writer(self._file, shape, dtype)

    def write(self, place: tuple[slice, ...], items: NDArray[Any]) -> None:
        self._writer[place] = _without_mask(items)


class ArrayTarget(Target):
    def __init__(self, out: Any) -> None:
        if not hasattr(type(out), "__setitem__"):
            raise TypeError(
                f"out is of type {type(out).__name__}. Pass a path, or an array that takes "
                "assignment."
            )
        is_lazy_in_xarray = is_xarrays(out) and library_of(wrapped_by_xarray(out)) == "xarray"
        if is_lazy_in_xarray or is_lazy_in_dask(out):
            raise TypeError(
                f"out is a lazy {type(out).__name__}, and assigning to that never reaches its "
                "store. Pass the Zarr array, HDF5 dataset or netCDF4 variable itself, or load it."
            )
        self.handle = Handle(out)
        self.whereabouts = self.handle.whereabouts
        self.needs_callers_thread = self.handle.needs_this_thread(is_whole_job=True)

    def begin(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        out = self.handle.array
        with self.handle.turn():
            if (found := tuple(getattr(out, "shape", shape))) != shape:
                raise ValueError(f"out has the shape {found}, but the results make up {shape}.")
            self._dtype = _dtype_of(out, len(shape), otherwise=dtype)
            self._keeps_masks = isinstance(out, np.ma.MaskedArray)
            if self._keeps_masks and out.hardmask and masked_items(out).any():
                raise TypeError("out has a hard mask, under which it stores nothing. Soften it.")
            self._packing: tuple[Any, Any, Any] | None = None
            if library_of(out) == "netCDF4":
                self._ask_netcdf(out)

    def _ask_netcdf(self, variable: Any) -> None:
        """It packs what it is given, and turns masked items into its fill value."""
        attributes, defaults = variable.__dict__, sys.modules["netCDF4"].default_fillvals
        fill = defaults.get(self._dtype.str[1:]) if self._dtype.itemsize > 1 else None
        fill = attributes.get("missing_value", attributes.get("_FillValue", fill))
        self._keeps_masks = variable.mask and variable.scale and fill is not None
        if not variable.scale:
            return
        if attributes.get("_Unsigned") in ("true", "True") and self._dtype.kind == "i":
            self._dtype = np.dtype(f"u{self._dtype.itemsize}")
        if attributes.keys() & {"scale_factor", "add_offset"}:
            self._packing = attributes.get("scale_factor", 1), attributes.get("add_offset", 0), fill

    def write(self, place: tuple[slice, ...], items: NDArray[Any]) -> None:
        if self._keeps_masks and masked_items(items).any():
            # What lies under the mask may be anything.
            self._checked(np.asarray(items)[~masked_items(items)])
        else:
            items = self._checked(_without_mask(items))
        with self.handle.turn():
            self.handle.array[place] = items

    def _checked(self, items: NDArray[Any]) -> NDArray[Any]:
        if self._packing is None:
            return converted(items, self._dtype)
        require_packable(items, *self._packing, self._dtype)
        return items


def _dtype_of(out: Any, rank: int, otherwise: np.dtype[Any]) -> np.dtype[Any]:
    """An object that neither tells it nor can be read gets the results as they are."""
    dtype: np.dtype[Any] = otherwise
    try:
        dtype = np.dtype(out.dtype).base
    except (AttributeError, TypeError):
        with contextlib.suppress(Exception):
            dtype = np.dtype(out[(slice(0, 0),) * rank].dtype)
    return dtype


def _without_mask(items: NDArray[Any]) -> NDArray[Any]:
    if masked_items(items).any():
        raise TypeError(
            "The result has masked items, and out cannot keep a mask. Fill them in the kernel."
        )
    return np.asarray(items)

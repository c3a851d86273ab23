"""What `map_blocks` asks of an `out`, and the two plain kinds: a `.npy` file, and any array."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from abc import ABC, abstractmethod
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc._files import npy
from vppacc.arrays._boxes import Box, slices_of
from vppacc.arrays._handle import Handle, masked_items
from vppacc.arrays._outputs.converting import converted, require_packable
from vppacc.arrays._places import BYTES, Place, Whereabouts, library_of
from vppacc.arrays._selection import Shape


class Kind(NamedTuple):
    """That of the whole array which one of the kernel's results is a part of."""

    shape: Shape
    dtype: np.dtype[Any]


class Packed(NamedTuple):
    """What a target has made of a result on the device: arrays that are downloaded in its place."""

    parts: tuple[Any, ...]


class Encoded(NamedTuple):
    """The stored bytes of each of a result's chunks, in C order."""

    parts: tuple[Any, ...]


def kind_mismatch(found: Kind, earlier: Kind) -> ValueError:
    return ValueError(
        f"One result is a part of {found.shape} of {found.dtype}, but an earlier one of "
        f"{earlier.shape} of {earlier.dtype}. Return the same kind each time."
    )


class Target(ABC):
    """A result goes through `pack` and `encode`, several at once, and then in turn to `write`."""

    whereabouts: Whereabouts
    needs_callers_thread: bool
    """Whether a writer's thread might wait for ever, where Ctrl-C could not reach it."""
    takes_tiles = True
    """Whether it can be written anywhere, and not only at its end."""
    shape: Shape | None = None
    dtype: np.dtype[Any] | None = None
    """Both are `None` until they are known."""
    chunks: Shape = ()
    files: Shape = ()
    """If blocks should follow its chunks: their shape, and that of its shards or else the same."""
    is_resumed = False
    """Whether an earlier call has begun it."""

    @property
    def array(self) -> Any:
        """What another process could write in its place, if there is such a thing."""
        return None

    @abstractmethod
    def begin(self, kind: Kind) -> None:
        """Before each other step, on any thread. It may refuse the kind that a result shows."""

    def lacks(self, place: Box) -> bool:
        """False if an earlier call has written all of this."""
        return True

    def room_for(self, kind: Kind, place: Box, nbytes: int, is_on_device: bool) -> int:
        """The most bytes that a result of this size needs on its way."""
        return nbytes

    def pack(self, kind: Kind, place: Box, items: Any, acc: Any) -> Packed | None:
        """On a device with memory of its own. `None` has the result downloaded as it is."""
        return None

    def encode(self, place: Box, items: Any) -> Encoded | None:
        """From a `Packed` or an array. `None` leaves the array for `prepare`."""
        return None

    def prepare(self, items: NDArray[Any]) -> NDArray[Any]:
        """The items as `write` takes them. It raises if storing them would change them."""
        return _without_mask(items)

    @abstractmethod
    def write(self, place: Box, items: Any) -> None:
        """Each part comes once, and is not empty. Unless it `takes_tiles`, they are in order."""

    def require_complete(self) -> None:
        """After the last write, and before any of the job's targets is published."""
        return

    def publish(self) -> None:
        return None

    def close(self) -> None:
        """However the job ends, and when nothing writes any more."""
        return


class Nowhere(Target):
    """For results that only have to show their kind."""

    whereabouts, needs_callers_thread = Whereabouts(Place(object())), False

    def begin(self, kind: Kind) -> None:
        """It takes any."""

    def write(self, place: Box, items: Any) -> None:
        """They are dropped."""


class FileTarget(Target):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._writer: npy.Writer | None = None
        status = os.fstat(file.fileno())
        self.whereabouts = Whereabouts(Place((status.st_dev, status.st_ino), BYTES))
        self.needs_callers_thread = not stat.S_ISREG(status.st_mode)
        self.takes_tiles = npy.is_new_file(file)

    def begin(self, kind: Kind) -> None:
        self._writer = self._writer or npy.Writer(self._file, *kind)

    def write(self, place: Box, items: Any) -> None:
        assert self._writer
        self._writer[slices_of(place)] = items


class ArrayTarget(Target):
    """It takes slice assignment."""

    def __init__(self, handle: Handle) -> None:
        self.handle, out = handle, handle.array
        self.whereabouts = handle.whereabouts
        self.needs_callers_thread = handle.needs_this_thread(is_whole_job=True)
        self._packing: tuple[Any, Any, Any] | None = None
        with handle.turn():
            self.shape = None if (shape := getattr(out, "shape", None)) is None else tuple(shape)
            with contextlib.suppress(AttributeError, TypeError):
                self.dtype = np.dtype(out.dtype).base
            self._keeps_masks = isinstance(out, np.ma.MaskedArray)
            if self._keeps_masks and out.hardmask and masked_items(out).any():
                raise TypeError("out has a hard mask, under which it stores nothing. Soften it.")
            if library_of(out) == "netCDF4" and self.dtype is not None:
                self._ask_netcdf(out, self.dtype)

    @property
    def array(self) -> Any:
        return self.handle.array

    def begin(self, kind: Kind) -> None:
        """An object that neither tells its dtype nor can be read gets the results as they are."""
        if self.shape not in (None, kind.shape):
            raise ValueError(
                f"out has the shape {self.shape}, but the results make up {kind.shape}. Create it "
                "with that shape."
            )
        if self.dtype is None:
            self.dtype = kind.dtype
            with self.handle.turn(), contextlib.suppress(Exception):
                self.dtype = np.dtype(self.handle.array[(slice(0, 0),) * len(kind.shape)].dtype)

    def _ask_netcdf(self, variable: Any, dtype: np.dtype[Any]) -> None:
        """It packs what it is given, and turns masked items into its fill value."""
        attributes, defaults = variable.__dict__, sys.modules["netCDF4"].default_fillvals
        fill = defaults.get(dtype.str[1:]) if dtype.itemsize > 1 else None
        fill = attributes.get("missing_value", attributes.get("_FillValue", fill))
        self._keeps_masks = variable.mask and variable.scale and fill is not None
        if not variable.scale:
            return
        if attributes.get("_Unsigned") in ("true", "True") and dtype.kind == "i":
            self.dtype = np.dtype(f"u{dtype.itemsize}")
        if attributes.keys() & {"scale_factor", "add_offset"}:
            self._packing = attributes.get("scale_factor", 1), attributes.get("add_offset", 0), fill

    def prepare(self, items: NDArray[Any]) -> NDArray[Any]:
        if not (self._keeps_masks and masked_items(items).any()):
            return self._checked(_without_mask(items))
        self._checked(np.asarray(items)[~masked_items(items)])  # under the mask may lie anything
        return items

    def _checked(self, items: NDArray[Any]) -> NDArray[Any]:
        assert self.dtype is not None
        if self._packing is None:
            return converted(items, self.dtype)
        require_packable(items, *self._packing, self.dtype)
        return items

    def write(self, place: Box, items: Any) -> None:
        with self.handle.turn():
            self.handle.array[slices_of(place)] = items


def _without_mask(items: NDArray[Any]) -> NDArray[Any]:
    if masked_items(items).any():
        raise TypeError(
            "The result has masked items, and out cannot keep a mask. Fill them in the kernel."
        )
    return np.asarray(items)

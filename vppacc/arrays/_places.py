"""Where the items of any array lie, whichever handle or view leads to them.

A library's own handle says so. For anything else, such as a Dask array or a user's class, we follow
its references as the garbage collector would, down to the handles and the paths that it holds.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import sys
import types
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from vppacc._files.inspecting import inode_of
from vppacc._files.versions import KnownFile
from vppacc.arrays._turns import one_at_a_time

BYTES, HDF5, NETCDF, ZARR = "bytes", "h5py", "netCDF4", "zarr"

_MEMORY = "memory"
_LONGEST_PATH = 4096
_DEAD_ENDS = type, types.ModuleType, types.FrameType, types.CodeType, int, float, bytes
_LIBRARIES = {"dask", "distributed", "h5py", "numpy", "toolz", "xarray", "zarr"}
_LIBRARIES |= sys.stdlib_module_names


class Place(NamedTuple):
    """A part of a file, of a folder or of the memory."""

    holder: Hashable
    """For a file its device and inode, and for a folder its real path."""
    kind: str = ""
    """What the parts of the holder are. With none, it stands for all of the holder."""
    part: Hashable = None
    """Which of them. Two arrays with the same holder, kind and part have the same items."""
    span: range = range(0)
    """For `BYTES`: those from its first to its last."""
    path: str | None = None
    """Where a change would show, if the array is known to be read from there."""
    name: str | None = None
    """What an error calls it, if not `path`."""

    def meets(self, other: Place) -> bool:
        """Whether a write to the one might change the other."""
        ours, theirs = self.holder, other.holder
        if isinstance(ours, PurePath) and isinstance(theirs, PurePath):
            return ours.is_relative_to(theirs) or theirs.is_relative_to(ours)
        if ours != theirs or self.kind != other.kind:
            return ours == theirs
        if self.kind == BYTES:
            return max(self.span.start, other.span.start) < min(self.span.stop, other.span.stop)
        return self.part == other.part

    def is_same(self, other: Place) -> bool:
        return (self.holder, self.kind, self.part) == (other.holder, other.kind, other.part)

    @property
    def is_memory(self) -> bool:
        return self.holder == _MEMORY

    @property
    def is_of_a_view(self) -> bool:
        """Whether it stands for an array that we have made of others, and so holds no items."""
        return type(self.holder) is object


class Whereabouts(NamedTuple):
    own: Place
    """The array itself. For a view of others, that is only the object."""
    behind: tuple[Place, ...] = ()
    """What it may be made of. We cannot tell which of their items go into which of its own."""
    libraries: frozenset[str] = frozenset()
    """Of `HDF5` and `NETCDF`, those that a read or a write may call."""
    zarr_arrays: Mapping[Place, Any] = {}
    """Those of the places that are Zarr arrays, with a handle on each."""

    @property
    def places(self) -> tuple[Place, ...]:
        return self.own, *self.behind

    def meets(self, other: Whereabouts) -> bool:
        """A view may have thousands of places, so not all pairs of them are tried."""
        groups: dict[Hashable, tuple[list[Place], list[Place]]] = defaultdict(lambda: ([], []))
        for side, whereabouts in enumerate((self, other)):
            for place in whereabouts.places:
                is_folder = isinstance(place.holder, PurePath)  # one may lie in another
                groups[PurePath if is_folder else place.holder][side].append(place)
        if _spans_meet(*groups.pop(_MEMORY, ([], []))):
            return True
        return any(a.meets(b) for ours, theirs in groups.values() for a in ours for b in theirs)


def _spans_meet(*sides: list[Place]) -> bool:
    spans = sorted((p.span.start, p.span.stop, n) for n, side in enumerate(sides) for p in side)
    reached = [0, 0]
    for start, stop, side in spans:
        if start < min(stop, reached[1 - side]):
            return True
        reached[side] = max(reached[side], stop)
    return False


def library_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def wrapped_by_xarray(value: Any) -> Any:
    """What a `DataArray` or a `Variable` holds. Its public `data` would read a lazy one whole."""
    return getattr(value, "variable", value)._data


def is_xarrays(value: object) -> bool:
    return _is(value, "xarray", "DataArray") or _is(value, "xarray", "Variable")


def is_zarr_array(value: object) -> bool:
    """Of zarr 3, and not of a subclass, which may do anything."""
    is_zarrs = type(value) is getattr(sys.modules.get(ZARR), "Array", None)
    return is_zarrs and hasattr(value, "metadata")


def is_dataset(value: object) -> bool:
    """Of h5py, and likewise not of a subclass."""
    return type(value) is getattr(sys.modules.get(HDF5), "Dataset", None)


def whereabouts_of(array: Any) -> Whereabouts:
    search = _Search()
    found = search.places_of_handle(array)
    own, *behind = found or [Place(id(array)), *search.places_behind(array)]
    # An object of another class may well hold files that it does not read, such as its log.
    if not found and library_of(array) not in _LIBRARIES:
        behind = [place._replace(path=None) for place in behind]
    watched = {place: search.zarr_arrays[place] for place in {own, *behind} & {*search.zarr_arrays}}
    return Whereabouts(own, tuple(dict.fromkeys(behind)), frozenset(search.libraries), watched)


def whereabouts_of_parts(parts: Sequence[Whereabouts]) -> Whereabouts:
    """Those of an array that is made of others."""
    places = dict.fromkeys(place for part in parts for place in part.places)
    libraries = frozenset(library for part in parts for library in part.libraries)
    zarr_arrays = {place: array for part in parts for place, array in part.zarr_arrays.items()}
    return Whereabouts(Place(object()), tuple(places), libraries, zarr_arrays)


def bytes_in_file(file: KnownFile, offset: int, shape: Any, strides: Any, itemsize: int) -> Place:
    """The place of items that lie in a file, from `offset` on."""
    place = _bytes(file.version.inode, offset, shape, strides, itemsize)
    return place._replace(path=file.path, name=file.name)


def place_of_path(path: str) -> Place | None:
    """That of a whole file or Zarr store, if there is one."""
    path = path.removeprefix("file://")
    if os.path.isfile(path):
        return Place(_identity(path))
    return Place(PurePath(os.path.realpath(path))) if has_zarr_metadata(path) else None


def has_zarr_metadata(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in ("zarr.json", ".zarray", ".zgroup"))


def _is(value: object, module: str, name: str) -> bool:
    """The libraries are optional. If the value is theirs, the program has imported them."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _identity(path: str) -> Hashable:
    return inode_of(path) or path


def _bytes(holder: Hashable, first: int, shape: Any, strides: Any, itemsize: int) -> Place:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    start = first + sum(reach for reach in reaches if reach < 0)
    stop = first + sum(reach for reach in reaches if reach > 0) + itemsize
    return Place(holder, BYTES, (first, tuple(strides)), range(start, stop if all(shape) else 0))


class _Search:
    def __init__(self) -> None:
        self.libraries: set[str] = set()
        self.zarr_arrays: dict[Place, Any] = {}
        self._shared_mappings: list[tuple[range, int, str, Hashable]] | None = None

    def places_behind(self, view: Any) -> Iterator[Place]:
        seen, todo = {id(view): view}, list(self._references(view))
        while todo:
            if issubclass(kind := type(value := todo.pop()), _DEAD_ENDS) or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(kind, str | PurePath):
                text = str(value)
                is_like_path = kind is not str or "/" in text or "." in text
                if is_like_path and len(text) < _LONGEST_PATH and (place := place_of_path(text)):
                    yield place
            elif found := self.places_of_handle(value):
                yield from found
            elif kind.__name__ == "CachingFileManager":
                yield from self._opened_by_xarray(value)
            else:
                if hasattr(kind, "__setitem__") and inspect.getattr_static(value, "shape", None):
                    yield Place(id(value))
                todo += self._references(value)

    def _references(self, value: Any) -> list[Any]:
        if is_xarrays(value):
            return [wrapped_by_xarray(value)]
        if type(value) is types.FunctionType:  # all of its globals would lead everywhere
            is_users = str(value.__module__).partition(".")[0] not in _LIBRARIES
            used = map(value.__globals__.get, value.__code__.co_names if is_users else ())
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, *used]
        methods = (getattr(type(value), name, None) for name in ("__getitem__", "__setitem__"))
        return [*gc.get_referents(value), *filter(inspect.isfunction, methods)]

    def _opened_by_xarray(self, manager: Any) -> Iterator[Place]:
        """Its own references lead to every file that xarray has open. Its pickle names one."""
        opener, arguments, *_ = manager.__getstate__()
        self.libraries.add(NETCDF if NETCDF in repr(opener) else HDF5)
        for path in arguments:
            if isinstance(path, str) and (place := place_of_path(path)):
                yield place._replace(path=os.path.realpath(path))

    def places_of_handle(self, value: Any) -> list[Place]:
        """Its own place and those behind it. There are none if it is no handle that we know."""
        if issubclass(type(value), np.ndarray):
            layout = value.ctypes.data, value.shape, value.strides, value.itemsize
            root = value.base if type(value.base) is np.ndarray else value
            return [_bytes(_MEMORY, *layout) if root.flags.owndata else self._mapped(*layout)]
        if _is(value, "torch", "Tensor") and str(value.layout) == "torch.strided":
            size = value.element_size()
            strides = [step * size for step in value.stride()]
            return [self._mapped(value.data_ptr(), value.shape, strides, size)]
        if _is(value, "h5py", "HLObject") and value.id.valid:
            self.libraries.add(HDF5)
            return _in_hdf5(value)
        if _is(value, "netCDF4", "Variable") or _is(value, "netCDF4", "Dataset"):
            self.libraries.add(NETCDF)
            return [_in_netcdf(value)]
        if _is(value, "zarr", "Array"):
            self.zarr_arrays[place := _in_zarr(value)] = value
            return [place]
        if _is(value, "tensorstore", "TensorStore"):  # it may be any view, and does not say which
            path = value.kvstore.path if value.kvstore else ""
            holder = PurePath(os.path.realpath(path)) if os.path.isdir(path) else "tensorstore"
            return [Place(id(value)), Place(holder)]
        is_in_memory = is_xarrays(value) and type(wrapped_by_xarray(value)) is np.ndarray
        return self.places_of_handle(wrapped_by_xarray(value)) if is_in_memory else []

    def _mapped(self, address: int, *layout: Any) -> Place:
        """Two mappings of a file, or of shared memory, have the same bytes at other addresses."""
        if self._shared_mappings is None:
            self._shared_mappings = list(_shared_mappings())
        for addresses, offset, path, holder in self._shared_mappings:
            if address in addresses:
                first = offset + address - addresses.start
                return _bytes(holder, first, *layout)._replace(path=path)
        return _bytes(_MEMORY, address, *layout)


def _shared_mappings() -> Iterator[tuple[range, int, str, Hashable]]:
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            addresses, access, offset, device, inode, *named = line.rstrip("\n").split(None, 5)
            # Code is mapped privately, and is no array. So is a file with NumPy's mode "c".
            if named and int(inode) and (access.endswith("s") or ".so" not in named[0]):
                start, stop = (int(bound, 16) for bound in addresses.split("-"))
                holder = _identity(named[0]) if os.path.exists(named[0]) else (device, inode)
                yield range(start, stop), int(offset, 16), named[0], holder


def _in_hdf5(item: Any) -> list[Place]:
    h5py, file = sys.modules["h5py"], item.file
    # This name leads to the open file even if that has been moved or removed.
    is_plain = file.driver == "sec2"
    path = f"/proc/self/fd/{file.id.get_vfd_handle()}" if is_plain else file.filename
    holder = _identity(path) if os.path.exists(path) else (HDF5, file.id.fileno)
    if not isinstance(item, h5py.Dataset):
        return [Place(holder)]
    may_grow = file.id.get_intent() & (h5py.h5f.ACC_SWMR_READ | h5py.h5f.ACC_SWMR_WRITE)
    watched = path if is_plain and not may_grow else None
    number = h5py.h5g.get_objinfo(item.id).objno
    places = [Place(holder, HDF5, number, path=watched, name=file.filename)]
    others = [each.file_name for each in item.virtual_sources()] if item.is_virtual else []
    for name in {*others, *(name for name, *_ in item.external or ())}:
        beside = os.path.join(os.path.dirname(os.path.realpath(path)), name)
        places += (
            [Place(holder)] if name == "." else filter(None, map(place_of_path, [name, beside]))
        )
    return places


def _in_netcdf(item: Any) -> Place:
    with one_at_a_time(), contextlib.suppress(RuntimeError, ValueError):  # it may be closed
        if not _is(item, "netCDF4", "Variable"):
            return Place(_identity(item.filepath()))
        path, part = os.path.realpath(item.group().filepath()), (item.group().path, item.name)
        return Place(_identity(path), NETCDF, part, path=path)
    return Place(id(item))


def _in_zarr(array: Any) -> Place:
    store = array.store
    while _is(store, "zarr.storage", "WrapperStore"):
        store = store._store  # its documentation names this attribute
    if _is(store, "zarr.storage", "LocalStore"):
        root = store.root
    elif _is(store, "zarr.storage", "FsspecStore") and "file" in np.atleast_1d(store.fs.protocol):
        root = store.path
    else:
        return Place(str(store), ZARR, array.path)
    folder = os.path.realpath(os.path.join(root, array.path))
    return Place(PurePath(folder), ZARR, path=folder)

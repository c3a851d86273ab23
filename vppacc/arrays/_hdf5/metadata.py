"""A dataset's attributes and axes as xarray shows them, by the conventions of netCDF-4."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from vppacc.arrays._selection import Shape

RENAMED = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable, if an unrelated dimension has that name."""

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_HIDDEN = {"DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST", "_nc3_strict"}
_HIDDEN |= {"_Netcdf4Coordinates", "_Netcdf4Dimid"}
_HIDDEN_IN_SCALES = _HIDDEN | {"CLASS", "NAME"}
_UNREADABLE = KeyError, OSError, RuntimeError, TypeError, ValueError


def attrs_of(dataset: h5py.Dataset) -> dict[str, Any]:
    """One that h5py cannot read is left out, so that it does not keep anyone from the items."""
    hidden, stored, attrs = _HIDDEN_IN_SCALES if dataset.is_scale else _HIDDEN, dataset.attrs, {}
    for key in stored:
        if key not in hidden:
            with contextlib.suppress(OSError, TypeError):
                attrs[key] = _plain(stored[key], is_text=key not in ("_FillValue", "missing_value"))
    return attrs


def _plain(value: Any, is_text: bool = True) -> Any:
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, np.ndarray) and value.shape == (1,):
        value = value[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        return [_plain(item) for item in value]
    if isinstance(value, h5py.Reference):  # it means nothing without its file
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) and is_text else value


def is_only_a_dimension(dataset: h5py.Dataset) -> bool:
    return bool(dataset.is_scale) and _ONLY_A_DIMENSION in str(dataset.attrs.get("NAME"))


def scales_of(dataset: h5py.Dataset) -> list[h5py.Dataset | None]:
    """For each axis, the dataset that stands for its dimension."""
    found: list[Any] = [None] * dataset.ndim
    with contextlib.suppress(*_UNREADABLE):  # a copy to another file leaves references dangling
        if not dataset.is_scale:
            file, attached = dataset.file, dataset.attrs.get("DIMENSION_LIST", ())
            found = [file[references[0]] if len(references) else None for references in attached]
        elif dataset.ndim == 1:
            found = [dataset]
        else:  # HDF5 attaches no scale to another, so netCDF notes their numbers
            numbered = dict(_numbered_scales(dataset.parent))
            found = [*map(numbered.get, dataset.attrs["_Netcdf4Coordinates"])]
    return found if len(found) == dataset.ndim else [None] * dataset.ndim


def _numbered_scales(group: h5py.Group) -> Iterator[tuple[int, h5py.Dataset]]:
    for item in map(group.get, list(group)):
        if isinstance(item, h5py.Dataset) and item.is_scale:
            yield item.attrs.get("_Netcdf4Dimid"), item
    if group.name != "/":
        yield from _numbered_scales(group.parent)


def dims_of(dataset: h5py.Dataset, scales: list[Any]) -> tuple[str | None, ...] | None:
    names = [None if scale is None else _name_of(scale, dataset) for scale in scales]
    if not all(names) and len(labels := _labels_of(dataset)) == len(names):
        names = [name or label for name, label in zip(names, labels, strict=True)]
    names += [None] * len(dataset.dtype.shape)  # an item that is itself an array adds axes
    return tuple(name or None for name in names) if any(names) else None


def _labels_of(dataset: h5py.Dataset) -> list[str | None]:
    """Any program may have put anything under this name."""
    with contextlib.suppress(*_UNREADABLE):
        labels = map(_plain, np.ravel(dataset.attrs["DIMENSION_LABELS"]).tolist())
        return [label if isinstance(label, str) else None for label in labels]
    return []


def _name_of(scale: h5py.Dataset, dataset: h5py.Dataset) -> str:
    """HDF5 searches the whole file for the name of what a reference led to, so guess it first."""
    with contextlib.suppress(*_UNREADABLE):
        guess = _plain(scale.attrs["NAME"])
        if guess and "/" not in guess and dataset.parent.get(guess) == scale:
            return str(guess)
    return posixpath.basename(scale.name or "")


def full_shape(dataset: h5py.Dataset, scales: list[Any]) -> Shape:
    """An unlimited dimension is as long as the longest variable that has it."""
    return tuple(
        max([length, *_lengths_along(scale)]) if limit is None and scale is not None else length
        for length, limit, scale in zip(dataset.shape, dataset.maxshape, scales, strict=True)
    )


def _lengths_along(scale: h5py.Dataset) -> Iterator[int]:
    if scale.maxshape[:1] != (None,):
        return
    if not is_only_a_dimension(scale):
        yield scale.shape[0]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        with contextlib.suppress(*_UNREADABLE, AttributeError, IndexError):
            yield h5py.h5r.dereference(reference, scale.id).shape[axis]


def fill_of(dataset: h5py.Dataset) -> Any:
    """What netCDF gives beyond a variable's end. Its default holds even where filling is off."""
    dtype, is_set = dataset.dtype, dataset.id.get_create_plist().fill_value_defined()
    if "_FillValue" in dataset.attrs:
        return np.ravel(dataset.attrs["_FillValue"])[0]
    if is_set == h5py.h5d.FILL_VALUE_USER_DEFINED or dtype.kind not in "iuf":
        return dataset.fillvalue
    if dtype.kind == "f":
        return 1.875 * 2.0**122
    limits, is_long = np.iinfo(dtype), dtype.itemsize == 8
    return limits.min + 1 + is_long if dtype.kind == "i" else limits.max - is_long

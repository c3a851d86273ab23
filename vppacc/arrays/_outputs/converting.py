"""A result is stored only if that keeps its values. Floats may be rounded to narrower floats."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

ADDED_DTYPE = 2  # `dtype.isbuiltin` for bfloat16 and its kin


def converted(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The same values with another dtype. Raises `ValueError` if one of them would change.

    It takes CuPy's arrays too.
    """
    if values.dtype == dtype or dtype.hasobject:
        return values
    if values.dtype.names or dtype.names:
        return _converted_records(values, dtype)
    if values.dtype.kind == "c" and dtype.kind != "c":
        _require(values.imag == 0, values, dtype)
        return converted(values.real, dtype)
    if _family(values.dtype) != _family(dtype):
        raise _refusal(f"The result holds {values.dtype}, and out {dtype}")
    with np.errstate(all="ignore"):
        try:
            new = values.astype(dtype)
        except OverflowError as error:  # newer versions of NumPy notice this for times
            raise _refusal(f"The result has a value that out's {dtype} cannot hold") from error
        if not np.can_cast(values.dtype, dtype) or values.dtype.kind in "iumM":
            _require(_is_kept(values, new), values, dtype)
    return new


def require_packable(
    values: NDArray[Any], scale: Any, offset: Any, fill: Any, dtype: np.dtype[Any]
) -> None:
    """For a netCDF variable, which stores `(value - offset) / scale` as its `dtype`."""
    with np.errstate(all="ignore"):
        packed = (values - offset) / scale
        if dtype.kind in "iu":
            packed, limits = np.around(packed), np.iinfo(dtype)
            is_kept = (limits.min <= packed) & (packed <= limits.max)
        else:
            is_kept = _is_kept(values.astype(float), packed.astype(dtype))
        if not _is_inexact(values.dtype):
            is_kept &= np.around(packed * scale + offset) == values
        is_kept &= ~np.isin(packed, [] if fill is None else fill)  # it would be read as missing
    if not is_kept.all():
        raise ValueError(
            f"The result has {values[~is_kept].flat[0]}, which out's {dtype} cannot hold with its "
            f"scale_factor {scale} and add_offset {offset}. Convert it in the kernel, or mask it."
        )


def _is_kept(old: NDArray[Any], new: NDArray[Any]) -> Any:
    if _is_inexact(old.dtype) and _is_inexact(new.dtype):
        return (np.isfinite(old) == np.isfinite(new)) & (np.isnan(old) == np.isnan(new))
    is_kept = (new.real if new.dtype.kind == "c" else new).astype(old.dtype) == old
    if old.dtype.kind in "mM":
        is_kept |= np.isnat(old)
    elif _family(old.dtype) == "number":
        is_kept &= new == old  # -3 becomes 65533 and then -3 again
    # Where a cast saturates, as on a GPU, the largest integer would pass for the float above it.
    for integers, floats in (old, new), (new, old):
        if integers.dtype.kind in "iu" and _is_inexact(floats.dtype):
            is_kept &= floats.real < float(np.iinfo(integers.dtype).max + 1)
    return is_kept


def _converted_records(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """By name, since some libraries match fields by position, and others drop those they lack."""
    shapes = [
        {name: each[name].shape for name in each.names or ()} for each in (values.dtype, dtype)
    ]
    if shapes[0] != shapes[1]:
        raise _refusal(f"The result holds {values.dtype}, and out {dtype}")
    new = np.zeros(values.shape, dtype)
    for name in shapes[0]:
        new[name] = converted(values[name], dtype[name].base)
    return new


def _is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or (dtype.isbuiltin == ADDED_DTYPE and "float" in dtype.name)


def _family(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "biufc" or dtype.isbuiltin == ADDED_DTYPE:
        return "number"
    return "text" if dtype.kind in "SU" else dtype.kind


def _require(is_kept: NDArray[np.bool_], values: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if not is_kept.all():
        value = values[~is_kept].flat[0]
        raise _refusal(
            f"The result has the {values.dtype} {value}, which out's {dtype} cannot hold"
        )


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{cause}. Convert it in the kernel, or give out another dtype.")

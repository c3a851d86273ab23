"""Checking the sizes and types that users give for memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vppacc._backends.interface import Shape

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def whole_number(value: SupportsIndex, name: str, least: int = 0) -> int:
    """Return `value` as an `int` of at least `least`. Errors call it `name`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def whole_shape(shape: ShapeLike) -> Shape:
    """Return a size, or a sequence of sizes, as a tuple of `int`."""
    if type(shape) is int and shape >= 0:
        return (shape,)
    sizes: Any = shape if np.ndim(shape) else [shape]  # type: ignore[arg-type]
    return tuple(whole_number(size, "A buffer's size") for size in sizes)


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype, or raise `TypeError` if its items cannot be copied as plain bytes."""
    found = np.dtype(dtype)
    if found.hasobject or found.shape or not found.itemsize:
        raise TypeError(f"A buffer cannot hold {found}. Use a numeric or fixed-size record dtype.")
    return found

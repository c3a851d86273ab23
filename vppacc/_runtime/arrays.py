"""Finding the arrays in what users pass to a kernel, and in what it returns."""

from __future__ import annotations

import array
import copy
import ctypes
import dataclasses
import mmap
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vppacc._backends.host import HostArray
from vppacc._memory.copying import is_on_gpu
from vppacc._memory.device import DeviceBuffer

CONTAINERS = (tuple, list, dict)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_DEEPEST = 16  # dataclasses may form a long list, which would exhaust the stack
_C_NUMBERS = frozenset("?cbBhHiIlLqQfdg")


def is_foreign_array(value: Any) -> bool:
    """Whether it is an array that says where its memory is, by DLPack or CUDA's interface."""
    speaks = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return speaks and not isinstance(value, type)


def is_on_host(value: Any) -> bool:
    return not isinstance(value, DeviceBuffer) and not is_on_gpu(value)


def plain_array(value: ArrayLike) -> HostArray:
    """The same memory, without the behaviour of a subclass, which no device would have."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "filled"):
        raise TypeError("A masked array would lose its mask. Pass its data and its mask apart.")
    return np.asarray(value)


def map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Convert what lies in nested tuples, lists and dicts.

    Containers keep their type, and are themselves if nothing in them changes.
    """
    if not isinstance(tree, CONTAINERS):
        return convert(tree)
    old = tree.values() if isinstance(tree, dict) else tree
    return _refilled(tree, old, [map_leaves(convert, item) for item in old])


def _refilled(tree: Any, old: Any, new: list[Any]) -> Any:
    if all(map(operator.is_, old, new)):
        return tree
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        for key, item in zip(tree, new, strict=True):
            changed[key] = item  # not `update`, which a `Counter` and others give another meaning
        return changed
    return getattr(tree, "_make", type(tree))(new)  # a named tuple takes no iterable


def snapshot(value: Any, seen: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """`value`, with a copy of each host buffer in it that its owner might fill again.

    Everything keeps its type, and is itself if it has no such buffer.
    """
    if type(value) in SCALARS:
        return value
    if not (isinstance(value, CONTAINERS) or hasattr(type(value), "__dataclass_fields__")):
        return _copy_if_buffer(value)
    seen = {} if seen is None else seen
    if id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value  # what a field that leads back to it will find
        seen[id(value)] = _snapshot_parts(value, lambda part: snapshot(part, seen, depth + 1))
    return seen.get(id(value), value)


def _snapshot_parts(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, CONTAINERS):
        old = value.values() if isinstance(value, dict) else value
        return _refilled(value, old, list(map(convert, old)))
    changed = value
    for field in dataclasses.fields(value):
        part = getattr(value, field.name, None)
        if (new := convert(part)) is not part:
            changed = copy.copy(value) if changed is value else changed
            object.__setattr__(changed, field.name, new)  # it may be frozen
    return changed


def _copy_if_buffer(value: Any) -> Any:
    """A mapped file is left alone: it is large, and is shared on purpose."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.hasobject or isinstance(value, np.memmap) else value.copy("K")
    if isinstance(value, bytearray | array.array):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return value if isinstance(value.obj, bytes | mmap.mmap) else _copy_memoryview(value)
    if isinstance(value, ctypes.Array):
        is_numeric = getattr(value._type_, "_type_", None) in _C_NUMBERS
        return type(value).from_buffer_copy(value) if is_numeric else value
    if hasattr(value, "clone") and is_foreign_array(value) and is_on_host(value):
        return value if getattr(value, "requires_grad", False) else value.clone()  # a tensor
    return value


def _copy_memoryview(view: memoryview) -> memoryview:
    copied: memoryview
    try:
        copied = memoryview(bytearray(view)).cast(view.format, view.shape)  # type: ignore[call-overload]
    except (TypeError, ValueError):  # `cast` takes only the plain C types, and no empty shape
        copied = np.array(view, order="C").data
    return copied.toreadonly() if view.readonly else copied

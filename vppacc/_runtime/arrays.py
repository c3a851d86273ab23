"""Finding the arrays in what users pass to a kernel, and in what it returns."""

from __future__ import annotations

import array
import copy
import ctypes
import dataclasses
import mmap
import operator
from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vppacc._backends import pytorch
from vppacc._backends.host import HostArray
from vppacc._memory.copying import is_on_gpu
from vppacc._memory.device import DeviceBuffer
from vppacc._runtime.loadable import Loadable

CONTAINERS = (tuple, list, dict)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

BATCH_CONTAINERS = (*CONTAINERS, UserDict)  # a tokenizer's output is the last
_DEEPEST = 16  # dataclasses may form a long list, which would exhaust the stack
_C_NUMBERS = frozenset("?cbBhHiIlLqQfdg")


def is_foreign_array(value: Any) -> bool:
    """Whether it is an array that says where its memory is, by DLPack or CUDA's interface."""
    speaks = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return speaks and not isinstance(value, type)


def is_on_host(value: Any) -> bool:
    return not isinstance(value, DeviceBuffer) and not is_on_gpu(value)


def holds_numbers(array: Any) -> bool:
    """Whether a device could hold a NumPy array's items: numbers, or records with no objects."""
    return array.dtype.kind in "biufcV" and not array.dtype.hasobject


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
    if isinstance(tree, dict | UserDict):
        changed = _shallow_copy(tree)
        for key, item in zip(tree, new, strict=True):
            changed[key] = item  # not `update`, which a `Counter` and others give another meaning
        return changed
    return getattr(tree, "_make", type(tree))(new)  # a named tuple takes no iterable


def _shallow_copy(container: Any) -> Any:
    copied = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # a dict whose keys are attributes too
        copied.__dict__ = copied
    return copied


def map_fields(
    convert: Callable[[Any], Any], tree: Any, containers: tuple[type, ...] = CONTAINERS
) -> Any:
    """Like `map_leaves`, but it looks into dataclasses too, and passes over scalars."""
    return _map_fields(convert, containers, {}, 0, tree)


def _map_fields(
    convert: Callable[[Any], Any],
    containers: tuple[type, ...],
    seen: dict[int, Any],
    depth: int,
    value: Any,
) -> Any:
    if type(value) in SCALARS:
        return value
    if not (isinstance(value, containers) or hasattr(type(value), "__dataclass_fields__")):
        return convert(value)
    if id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value  # what a field that leads back to it will find
        deeper = partial(_map_fields, convert, containers, seen, depth + 1)
        seen[id(value)] = _with_parts(value, deeper)
    return seen.get(id(value), value)


def rebuild(convert: Callable[[Any], Any], value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Like `map_fields`, but the result shares no container that the original's owner could change.

    `outer` has the identities of the containers around `value`. One that holds itself ends there.
    """
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is np.ndarray or not (
        isinstance(value, BATCH_CONTAINERS)
        or (hasattr(kind, "__dataclass_fields__") and not isinstance(value, Loadable))
    ):
        return convert(value)
    if id(value) in outer:
        return value
    outer = (*outer, id(value))
    if type(value) is dict:
        return {key: rebuild(convert, part, outer) for key, part in value.items()}
    if kind is tuple or kind is list:
        return kind([rebuild(convert, part, outer) for part in value])
    if pytorch.is_packed_sequence(value):  # PyTorch needs its second part, the sizes, on the host
        data, sizes, *indices = value
        return kind._make([convert(data), sizes, *rebuild(convert, indices)])
    changed = _with_parts(value, lambda part: rebuild(convert, part, outer))
    return _shallow_copy(value) if changed is value and not isinstance(value, tuple) else changed


def _with_parts(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A container or a dataclass with its parts converted, or itself if none of them changes."""
    if isinstance(value, BATCH_CONTAINERS):
        old = value if isinstance(value, tuple | list) else value.values()
        return _refilled(value, old, list(map(convert, old)))
    changed = value
    for field in dataclasses.fields(value):
        part = getattr(value, field.name, None)
        if (new := convert(part)) is not part:
            changed = copy.copy(value) if changed is value else changed
            object.__setattr__(changed, field.name, new)  # it may be frozen
    return changed


def copy_if_buffer(value: Any) -> Any:
    """A copy, of the same type, of a host buffer that its owner might fill again.

    A mapped file is left alone: it is large, and is shared on purpose.
    """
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

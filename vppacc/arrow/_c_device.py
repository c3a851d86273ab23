"""Arrow's C Device data interface.

pyarrow exports the host's shadow of the data. Each pointer in that export is then changed to the
same offset in device memory.
"""

from __future__ import annotations

import ctypes
from typing import Any

import pyarrow as pa

from vppacc.arrow._shadow import Shadow

_DEVICE_CUDA = 2
_EMPTY = pa.allocate_buffer(0).address  # where pyarrow puts every buffer of no bytes, on the host


class _Array(ctypes.Structure):
    pass


_Array._fields_ = [
    ("length", ctypes.c_int64),
    ("null_count", ctypes.c_int64),
    ("offset", ctypes.c_int64),
    ("n_buffers", ctypes.c_int64),
    ("n_children", ctypes.c_int64),
    ("buffers", ctypes.POINTER(ctypes.c_size_t)),
    ("children", ctypes.POINTER(ctypes.POINTER(_Array))),
    ("dictionary", ctypes.POINTER(_Array)),
    ("release", ctypes.c_void_p),
    ("private_data", ctypes.c_void_p),
]


class _DeviceArray(ctypes.Structure):
    _fields_ = [
        ("array", _Array),
        ("device_id", ctypes.c_int64),
        ("device_type", ctypes.c_int32),
        ("sync_event", ctypes.c_void_p),
        ("reserved", ctypes.c_int64 * 3),
    ]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def child_length(layout: pa.Array, index: int) -> int:
    """Return the length that an array's child is stored with, which pyarrow does not show."""
    _, capsule = layout.__arrow_c_array__()
    array = _Array.from_address(_capsule_pointer(capsule, b"arrow_array"))
    return int(array.children[index].contents.length)


def _move_pointers(array: _Array, shadow: Shadow, base: int) -> None:
    for index in range(array.n_buffers):
        if (offset := shadow.offset_of(array.buffers[index])) is not None:
            array.buffers[index] = base + offset
        elif array.buffers[index] == _EMPTY and shadow.data.device.kind == "cuda":
            array.buffers[index] = 0
    for index in range(array.n_children):
        _move_pointers(array.children[index].contents, shadow, base)
    if array.dictionary:
        _move_pointers(array.dictionary.contents, shadow, base)


def export(shadow: Shadow, layout: Any, options: dict[str, Any]) -> object:
    """Return the array capsule for `layout`, an array or a batch in the shadow.

    pyarrow's own release callback frees the export, and with it the hold on the device's memory.
    """
    _, capsule = layout.__arrow_c_device_array__(**options)
    device = shadow.data.device
    device.synchronize()  # so that the consumer needs no event
    exported = _DeviceArray.from_address(_capsule_pointer(capsule, b"arrow_device_array"))
    _move_pointers(exported.array, shadow, shadow.data.ptr)
    if device.kind == "cuda":
        exported.device_type, exported.device_id = _DEVICE_CUDA, device.index
    return capsule

"""Host arrays of bfloat16 that PyTorch can take.

NumPy has no bfloat16, and its DLPack export refuses the one from `ml_dtypes`, which CuPy's takes.
Without this, a kernel that calls `torch.from_dlpack` would run on a GPU and fail on the host.
"""

from __future__ import annotations

import ctypes
from typing import Any, SupportsIndex

import numpy as np

ADDED_DTYPE = 2
"""`dtype.isbuiltin` for a type that another library has added to NumPy."""

_DLPACK_BFLOAT = 4
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}  # within each kind of capsule

_python = ctypes.PyDLL(None)
_python.PyCapsule_GetName.argtypes = [ctypes.py_object]
_python.PyCapsule_GetName.restype = ctypes.c_char_p
_python.PyCapsule_GetPointer.argtypes = [ctypes.py_object, ctypes.c_char_p]
_python.PyCapsule_GetPointer.restype = ctypes.c_void_p


def matches(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == ADDED_DTYPE and dtype.name == "bfloat16"  # a name is slow to get


class Array(np.ndarray[Any, np.dtype[Any]]):
    """An ordinary NumPy array, but for its DLPack export."""

    def __dlpack__(self, **options: Any) -> Any:
        if not matches(self.dtype):
            return super().__dlpack__(**options)
        capsule = self.view(np.uint16, np.ndarray).__dlpack__(**options)
        name = _python.PyCapsule_GetName(capsule)
        type_code = _python.PyCapsule_GetPointer(capsule, name) + _TYPE_CODE_OFFSET[name]
        ctypes.c_uint8.from_address(type_code).value = _DLPACK_BFLOAT
        return capsule

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)  # a stored pickle needs no vppacc

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # NumPy would otherwise give this class for a sum or a comparison, too.
        return array[()] if return_scalar else exportable(array)


def exportable(array: Any) -> Any:
    """The same host array, as one that DLPack takes even if it holds bfloat16."""
    return array.view(Array) if matches(array.dtype) and type(array) is np.ndarray else array

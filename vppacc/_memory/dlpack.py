"""Taking another library's host array by DLPack, so that it can be written to as well."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from vppacc._backends import pytorch
from vppacc._backends.host import HostArray, from_dlpack

_NUMPY_FREEZES_IMPORTS = np.lib.NumpyVersion(np.__version__) < "2.2.5"


def host_view_by_dlpack(array: Any) -> HostArray:
    """Return a NumPy view that is writable if the array is, even where NumPy's own is never so."""
    view = from_dlpack(array)
    if not (_NUMPY_FREEZES_IMPORTS and _is_writable(array)):
        return view
    interface = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    holder = SimpleNamespace(__array_interface__=interface, view=view)
    return np.asarray(holder).view(view.dtype)  # the interface has no name for bfloat16


def _is_writable(array: Any) -> bool:
    """DLPack's first version has no read-only flag, so a library must refuse such an export."""
    if not pytorch.is_tensor(array):
        try:
            array.__dlpack__()
        except BufferError:
            return False
    return True

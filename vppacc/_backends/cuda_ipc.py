"""Opening another process's GPU memory."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable

from cupy.cuda import runtime

from vppacc._backends.interface import Backend
from vppacc._errors import DeviceError


class _IpcMemHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


def _open_by_driver(exported: bytes) -> int:
    """What `runtime.ipcOpenMemHandle` does. CuPy 14.3.0's refuses any byte above 127."""
    runtime.memGetInfo()  # makes the primary context this thread's current one
    address = ctypes.c_uint64()
    status = ctypes.CDLL("libcuda.so.1").cuIpcOpenMemHandle_v2(
        ctypes.byref(address),
        _IpcMemHandle.from_buffer_copy(exported),
        runtime.cudaIpcMemLazyEnablePeerAccess,
    )
    if status:
        raise runtime.CUDARuntimeError(status)
    return address.value


class IpcMemory:
    address = 0

    def __init__(self, backend: Backend, exported: bytes) -> None:
        self._backend = backend
        try:
            self.address = backend.call(runtime.ipcOpenMemHandle, exported)
        except OverflowError:
            self.address = backend.call(_open_by_driver, exported)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():
            with contextlib.suppress(DeviceError):
                self._backend.call(runtime.ipcCloseMemHandle, self.address)

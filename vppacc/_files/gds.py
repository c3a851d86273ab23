"""GPUDirect Storage, through NVIDIA's binding of cuFile."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

_KERNEL_DRIVER = "/proc/driver/nvidia-fs"
_opening = threading.Lock()


class Refused(Exception):
    """cuFile failed. The host's routes may work, or else give a clearer error."""


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the binding's have no common base: an errno is a ValueError
        reason = f"cuFile failed with {type(error).__name__}: {error}"
        if type(error).__name__ == "FunctionNotFoundError":  # a private class of the binding
            reason = f"this cuFile is too old ({error}), and that of CUDA 12.9 or newer is needed"
        raise Refused(reason) from None


@functools.cache
def kernel_driver_is_loaded() -> bool:
    """Check this first: without it cuFile seldom works, and takes a second to fail."""
    return os.path.exists(_KERNEL_DRIVER)


@functools.cache
def _library() -> Any:
    """The binding with its driver open or, as a string, why that cannot be had."""
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # else ./cufile.log
    try:
        with _refusing():
            cufile = importlib.import_module("cuda.bindings.cufile")
            _open_driver(cufile)
            flags = cufile.BoolConfigParameter
            modes = flags.PROPERTIES_ALLOW_COMPAT_MODE, flags.FORCE_COMPAT_MODE
            if any(cufile.get_parameter_bool(mode) for mode in modes):
                return "cuFile is in compatibility mode, where it may go through the host unseen"
    except Refused as refusal:
        return str(refusal)
    return cufile


def _open_driver(cufile: Any) -> None:
    """With compatibility mode off, cuFile fails where it would silently use the host."""
    compatibility = cufile.BoolConfigParameter.PROPERTIES_ALLOW_COMPAT_MODE
    try:
        cufile.set_parameter_bool(compatibility, False)
    except cufile.cuFileError as error:
        if error.status != cufile.OpError.DRIVER_ALREADY_OPEN:
            raise
        return
    try:
        cufile.driver_open()
    except cufile.cuFileError:
        cufile.set_parameter_bool(compatibility, True)  # another library may be content with it
        raise


class Handle:
    """A descriptor, opened with `O_DIRECT`, that cuFile has accepted.

    Its reads and writes follow no stream, and need the memory's device to be current.
    """

    __slots__ = ("_cufile", "_handle")

    def __init__(self, fd: int) -> None:
        with _opening:
            cufile = self._cufile = _library()
        if isinstance(cufile, str):
            raise Refused(cufile)
        with _refusing():
            description = cufile.Descr()
            description.type = cufile.FileHandleType.OPAQUE_FD
            description.handle["fd"] = fd
            self._handle = cufile.handle_register(description.ptr)

    def move(self, writing: bool, address: int, nbytes: int, offset: int) -> int:
        """Do one read or write of device memory, and return how many bytes it moved.

        Raises:
            Refused: It moved nothing, or what it did is unknown. The host can repeat all of it,
                and will then also tell a full disk or a file that has shrunk for what it is.
        """
        with _refusing():
            call = self._cufile.write if writing else self._cufile.read
            count: int | None = call(self._handle, address, nbytes, offset, 0)
        if count is None:
            raise Refused("this cuda-bindings reports no count, as 12.9.5, 13.1 and newer ones do")
        if count < 0:
            # The binding raises only for -1. Any other error comes back as its code, negated.
            with _refusing():
                raise self._cufile.cuFileError(-count)
        if not 0 < count <= nbytes:
            raise Refused(f"cuFile reported {count:,} bytes for a transfer of {nbytes:,}")
        return count

    def close(self) -> None:
        with contextlib.suppress(Refused), _refusing():
            self._cufile.handle_deregister(self._handle)

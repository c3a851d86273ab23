"""Finding the back ends that this machine has, and saying why a GPU is not among them."""

from __future__ import annotations

import ctypes
import importlib
import sys
from types import ModuleType

from vppacc._backends.cpu import CpuBackend
from vppacc._backends.interface import Backend
from vppacc._errors import DeviceError


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def gpu_is_plausible() -> bool:
    """Whether a GPU is worth the half second that importing CuPy takes."""
    return "cupy" in sys.modules or has_nvidia_driver()


def _cuda() -> ModuleType:
    try:
        return importlib.import_module("vppacc._backends.cuda")
    except Exception as error:  # a broken CuPy raises all kinds
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "CuPy is not installed" if missing else f"CuPy fails to import ({error})"
        driver = "" if has_nvidia_driver() else ", and there is no NVIDIA driver"
        raise DeviceError(
            f"{cause}{driver}. Install vppacc with one of its extras, cuda12 or cuda13, "
            "whichever matches the CUDA version that nvidia-smi shows."
        ) from error


def gpu_count() -> int:
    """How many GPUs CUDA shows. Raises `DeviceError` if CuPy or the driver does not work."""
    return int(_cuda().device_count())


def gpu_index_of(array: object) -> int:
    """The index of the GPU that holds another library's array."""
    return int(_cuda().device_of(array))


def open_backend(kind: str, index: int) -> Backend:
    if kind == "cpu":
        return CpuBackend(index)
    if kind == "emu":
        from vppacc._backends.emu import EmuBackend  # kept out of every other start-up

        return EmuBackend(index)
    if index >= (count := gpu_count()):
        raise DeviceError(
            f"There is no cuda:{index}: CUDA shows {count} GPU(s). Check CUDA_VISIBLE_DEVICES."
        )
    backend: Backend = _cuda().CudaBackend(index)
    return backend

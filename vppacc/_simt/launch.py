"""Launches a kernel that was built for the host."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vppacc._errors import DeviceError
from vppacc._simt.build import load_library
from vppacc._simt.signature import Parameter, Signature
from vppacc._simt.source import file_name, translate

Dim3 = tuple[int, int, int]

_HEADER = "=Q7I?"  # `Launch` in runner.cpp
_SCALAR_FORMATS = {
    "b": {1: "?"},
    "i": {1: "b", 2: "h", 4: "i", 8: "q"},
    "u": {1: "B", 2: "H", 4: "I", 8: "Q"},
    "f": {4: "f", 8: "d"},
}
_word_at = ctypes.c_uint64.from_address
_OBJECT_HEADER_BYTES = object.__basicsize__


def compile_kernel(
    source: str, name: str, options: Sequence[str], extra_flags: Sequence[str] = ()
) -> HostKernel:
    """Build the `__global__` function `name` for this processor, or raise `CompileError`."""
    files, flags = translate(source, file_name(name), options, {"simt_kernel": name})
    return HostKernel(load_library(files, [*flags, *extra_flags]), "simt_kernel", name)


class HostKernel:
    """A `Launcher` over NumPy arrays. It runs on the caller's thread, without the GIL."""

    def __init__(self, library: ctypes.CDLL, symbol: str, name: str) -> None:
        export = ctypes.addressof(ctypes.c_uint64.in_dll(library, symbol))  # `Export` in export.h
        self._entry, count = (ctypes.c_uint64 * 2).from_address(export)
        codes = (ctypes.c_uint64 * count).from_address(export + 16)
        self.library = library
        self._name = name
        self._signature = Signature(name, codes, np.ndarray, _address_of)
        formats = [_format(parameter) for parameter in self._signature.parameters]
        self._pack = struct.Struct(_HEADER + "".join(formats)).pack
        self.argument_sizes = [struct.calcsize(f"={code}") for code in formats]
        self._descending = _threads_descend()
        self._launch = _runner()

    def __call__(self, grid: Dim3, block: Dim3, args: tuple[Any, ...], shared_mem: int) -> None:
        values = self._signature.convert(args)
        self._run(self._pack(self._entry, *grid, *block, shared_mem, self._descending, *values))

    def run_packed(self, grid: Dim3, block: Dim3, arguments: bytes, shared_mem: int) -> None:
        """Launch with unchecked arguments that lie end to end."""
        header = struct.pack(_HEADER, self._entry, *grid, *block, shared_mem, self._descending)
        self._run(header + arguments)

    def _run(self, launch: bytes) -> None:
        if fault := self._launch(launch):
            raise DeviceError(f"kernel {self._name} stopped: {fault.decode(errors='replace')}")


@functools.cache
def _runner() -> Callable[[bytes], bytes | None]:
    source = Path(__file__).with_name("runner.cpp").read_text(encoding="utf-8")
    launch = load_library({"runner.cpp": source}).simt_launch
    launch.restype = ctypes.c_char_p
    return launch


def _threads_descend() -> bool:
    order = os.environ.get("VPPACC_THREAD_ORDER") or "ascending"
    if order not in ("ascending", "descending"):
        raise ValueError(f"VPPACC_THREAD_ORDER is {order!r}. Set it to ascending or descending.")
    return order == "descending"


def _address_of(array: np.ndarray[Any, Any]) -> int:
    """`PyArray_DATA`, whose place NumPy's ABI fixes. `array.ctypes.data` is ten times slower."""
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


def _format(parameter: Parameter) -> str:
    if parameter.is_pointer:
        return "Q"
    if parameter.kind == "V":
        return f"{parameter.size}s"
    return _SCALAR_FORMATS[parameter.kind][parameter.size]

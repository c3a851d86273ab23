"""A kernel's parameters as its compiler saw them, and the checks that every device makes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Converter = Callable[[Any], Any]


class Passing(enum.IntEnum):
    VALUE = 0
    CONST_POINTER = 1
    POINTER = 2


class Parameter:
    """One parameter. For a pointer, `kind`, `size` and `alignment` are those of its target."""

    def __init__(self, kernel: str, position: int, code: int) -> None:
        """Decode a number from `include/simt/signature.h`."""
        self.kind = chr(code & 0xFF)
        self.passing = Passing(code >> 8 & 0xFF)
        self.alignment = code >> 16 & 0xFFFF
        self.size = code >> 32
        self.dtype = np.dtype(f"{self.kind}{self.size}")
        self._label = f"args[{position}] of kernel {kernel}"

    def scalar_converter(self) -> Converter:
        """A function that checks a by-value argument and returns it as a scalar of `dtype`."""
        if self.kind == "V":
            return self._convert_struct
        exact = self.dtype.type
        plain = {"b": (bool,), "f": (float, int, bool)}.get(self.kind, (int, bool))
        lowest, highest = -np.inf, np.inf
        if self.kind in "iu":
            lowest, highest = np.iinfo(exact).min, np.iinfo(exact).max

        def convert(value: Any) -> Any:
            if type(value) is exact:
                return value
            if type(value) not in plain:
                value = self._as_plain(value, plain)
            if value < lowest or value > highest:
                raise ValueError(
                    f"{self._label} is {value}, which does not fit its parameter, {self.dtype}. "
                    "Declare a wider type in the kernel."
                )
            return exact(value)

        return convert

    def _as_plain(self, value: Any, plain: tuple[type, ...]) -> Any:
        if not isinstance(value, np.generic):
            if isinstance(value, plain):
                return value
        elif value.itemsize == self.size and {value.dtype.kind, self.kind} <= {"i", "u"}:
            return value.item()
        raise TypeError(
            f"{self._label} is {_describe(value)}, but its parameter is a scalar, {self.dtype}. "
            f"Pass a Python {plain[0].__name__} or a numpy.{self.dtype}."
        )

    def _convert_struct(self, value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.nbytes == self.size:
            return np.frombuffer(value.tobytes(), self.dtype)
        raise TypeError(
            f"{self._label} is {_describe(value)}, but its parameter is a struct of {self.size} "
            "bytes. Pass a NumPy scalar or array of that size."
        )

    def pointer_converter(self, array_type: type, address_of: Callable[[Any], int]) -> Converter:
        """A function that checks an array, or `None`, and returns its address."""
        # Bytes are raw memory, on either side. So is whatever a struct or a vector points to.
        typed = self.kind != "V" and self.size > 1
        exact = self.dtype
        alignment = self.alignment
        written = self.passing is Passing.POINTER and array_type is np.ndarray

        def convert(array: Any) -> int:
            if not isinstance(array, array_type):
                return self._null(array, array_type)
            flags = array.flags
            if not (flags.c_contiguous or flags.f_contiguous):
                raise ValueError(
                    f"{self._label} is a strided array, and a kernel gets only a pointer. "
                    "Pass a contiguous copy, from ascontiguousarray."
                )
            if written and not flags.writeable:
                raise ValueError(
                    f"{self._label} is read-only, as a job's inputs are, but its parameter can "
                    "write to it. Declare the pointer const, or pass an output."
                )
            if typed and array.dtype is not exact:
                self._check_items(array.dtype)
            address = address_of(array)
            if address % alignment and array.size:
                raise ValueError(
                    f"{self._label} does not start at a multiple of {alignment} bytes, as its "
                    "parameter's type needs. Pass an aligned array, or point to a narrower type."
                )
            return address

        return convert

    def _null(self, value: Any, array_type: type) -> int:
        if value is None:
            return 0
        raise TypeError(
            f"{self._label} is {_describe(value)}, but its parameter is a pointer. Pass an array "
            f"of this device, a {array_type.__module__}.ndarray, or None for a null pointer."
        )

    def _check_items(self, dtype: np.dtype[Any]) -> None:
        # An integer pointer may look at the bits of any items of its size.
        same = dtype.itemsize == self.size and (self.kind != "f" or dtype.kind == "f")
        if not (same and dtype.isnative) and dtype != np.uint8:
            raise TypeError(
                f"{self._label} is an array of {dtype}, but its parameter points to {self.dtype}. "
                f"Convert it with astype, or reinterpret it with view."
            )


class Signature:
    """The parameters of one kernel."""

    def __init__(self, name: str, codes: Iterable[int]) -> None:
        self.name = name
        self.parameters = [Parameter(name, i, code) for i, code in enumerate(codes)]

    def count_error(self, given: int) -> TypeError:
        return TypeError(
            f"kernel {self.name} takes {len(self.parameters)} arguments, but args holds {given}. "
            "Pass one for each parameter."
        )


def _describe(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return f"a {'Python ' if package == 'builtins' else package + '.'}{kind.__name__}"

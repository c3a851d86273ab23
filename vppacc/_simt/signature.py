"""A kernel's parameters as its compiler saw them, and the checks that every device makes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Converter: TypeAlias = Callable[[Any], Any]

_BY_VALUE, _POINTER = 0, 2  # 1 is a pointer to const
_FLOAT32_MAX = 3.4028235e38


class Signature:
    """Checks a launch's arguments, and gives each the form of its parameter.

    `codes` come from `include/simt/signature.h`; pointers take arrays of `array_type`.
    """

    def __init__(
        self, name: str, codes: Iterable[int], array_type: type[Any], address_of: Converter
    ) -> None:
        self._name = name
        self.parameters = [
            Parameter(f"args[{position}] of kernel {name}", code)
            for position, code in enumerate(codes)
        ]
        self._converters = [each.converter(array_type, address_of) for each in self.parameters]
        self._numpy_types = [each.numpy_type() for each in self.parameters]

    def convert(self, args: tuple[Any, ...]) -> Iterator[Any]:
        """Addresses for arrays, bytes for structs, and numbers that fit."""
        if len(args) != len(self._converters):
            raise TypeError(
                f"kernel {self._name} takes {len(self._converters)} arguments, but args holds "
                f"{len(args)}. Pass one for each parameter."
            )
        return map(operator.call, self._converters, args)

    def convert_to_numpy(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The same as NumPy values of the parameters' sizes, which CuPy passes on as they are."""
        return tuple(map(operator.call, self._numpy_types, self.convert(args)))


class Parameter:
    """One parameter. For a pointer, `kind` and `size` are those of what it points to."""

    def __init__(self, label: str, code: int) -> None:
        self.kind = chr(code & 0xFF)
        self.size = code >> 32
        self._passing = code >> 8 & 0xFF
        self._alignment = code >> 16 & 0xFFFF
        self._dtype = np.dtype(f"{self.kind}{self.size}")
        self._label = label
        self.is_pointer = self._passing != _BY_VALUE

    def converter(self, array_type: type[Any], address_of: Converter) -> Converter:
        if self.is_pointer:
            return self._pointer_converter(array_type, address_of)
        return self._convert_struct if self.kind == "V" else self._number_converter()

    def numpy_type(self) -> Converter:
        if self.is_pointer:
            return np.uint64
        return partial(np.frombuffer, dtype=self._dtype) if self.kind == "V" else self._dtype.type

    def _number_converter(self) -> Converter:
        exact = self._dtype.type
        plain: tuple[type, ...]
        if self.kind == "f":
            plain, highest = (float, int, bool), _FLOAT32_MAX if self.size == 4 else math.inf
            lowest = -highest
        else:
            plain, bits = ((bool,), 1) if self.kind == "b" else ((int, bool), 8 * self.size)
            lowest = -(1 << bits - 1) if self.kind == "i" else 0
            highest = lowest + (1 << bits) - 1

        def convert(value: Any) -> Any:
            if type(value) is exact:
                return value
            if type(value) not in plain:
                value = self._as_plain(value, plain)
            if (value < lowest or value > highest) and abs(value) != math.inf:
                raise ValueError(
                    f"{self._label} is {value}, which does not fit its parameter, {self._dtype}. "
                    "Declare a wider type in the kernel."
                )
            return value

        return convert

    def _as_plain(self, value: Any, plain: tuple[type, ...]) -> Any:
        if not isinstance(value, np.generic):
            if isinstance(value, plain):
                return value
        elif value.itemsize == self.size and {value.dtype.kind, self.kind} <= {"b", "i", "u"}:
            return value.item()
        raise TypeError(
            f"{self._label} is {_describe(value)}, but its parameter is a scalar, {self._dtype}. "
            f"Pass a Python {plain[0].__name__} or a numpy.{self._dtype}."
        )

    def _convert_struct(self, value: Any) -> bytes:
        if isinstance(value, np.generic | np.ndarray) and value.nbytes == self.size:
            return value.tobytes()
        raise TypeError(
            f"{self._label} is {_describe(value)}, but its parameter is a struct of "
            f"{self.size} bytes. Pass a NumPy scalar or array of that size."
        )

    def _pointer_converter(self, array_type: type[Any], address_of: Converter) -> Converter:
        # A pointer to bytes, void, a vector or a struct may look at any items.
        typed = self.kind != "V" and self.size > 1
        exact, alignment = self._dtype, self._alignment
        # Only NumPy has read-only arrays.
        must_be_writable = self._passing == _POINTER and array_type is np.ndarray

        def convert(array: Any) -> int:
            if not isinstance(array, array_type):
                return self._null(array, array_type)
            flags = array.flags
            if not flags.c_contiguous:
                raise ValueError(
                    f"{self._label} is a strided array, and a kernel gets only a pointer. "
                    "Pass a C-contiguous one, such as ascontiguousarray makes."
                )
            if must_be_writable and not flags.writeable:
                raise ValueError(
                    f"{self._label} is read-only, as a job's inputs are, but its parameter can "
                    "write to it. Declare the pointer const, or pass an output."
                )
            if typed and array.dtype is not exact:
                self._check_items(array.dtype)
            address: int = address_of(array)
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
            f"on this device, a {array_type.__module__}.ndarray, or None for a null pointer."
        )

    def _check_items(self, dtype: np.dtype[Any]) -> None:
        """Bytes are raw memory, and an integer pointer may look at any items of its size."""
        fits = dtype.itemsize == self.size and (self.kind != "f" or dtype.kind == "f")
        if not (fits and dtype.isnative) and dtype != np.uint8:
            raise TypeError(
                f"{self._label} is an array of {dtype}, but its parameter points to "
                f"{self._dtype}. Convert it with astype, or reinterpret it with view."
            )


def _describe(value: object) -> str:
    package = type(value).__module__.partition(".")[0]
    return f"a {'Python ' if package == 'builtins' else package + '.'}{type(value).__name__}"

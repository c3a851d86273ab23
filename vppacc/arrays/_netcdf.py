"""The variables of the netCDF4 library, which masks and scales what it reads."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vppacc.arrays._handle import Handle, masked_items
from vppacc.arrays._library import LibrarySource
from vppacc.arrays._packing import MASKING, SCALING, fill_values, with_room_for_nan


class NetcdfSource(LibrarySource):
    """Its masked items become NaN.

    As in xarray, integers make room for that only if they declare a fill value. So flags with a
    `valid_range` stay integers, and one of them that is masked is an error.
    """

    def __init__(self, variable: Any, decode: bool) -> None:
        super().__init__(Handle(variable) if decode else _UndecodedHandle(variable))
        self.reason = "It is a netCDF4 variable. To have vppacc decode it, open its file's path."
        with self.handle.turn():
            attrs = {key: variable.getncattr(key) for key in variable.ncattrs()}
            self._name, self.dims = variable.name, tuple(variable.dimensions) or None
            self.chunks = tuple(sizes) if isinstance(sizes := variable.chunking(), list) else None
            masks, scales = decode and variable.mask, decode and variable.scale
        if masks and any(fill_values(attrs, key) for key in MASKING):
            self.dtype = with_room_for_nan(self.dtype)
        applied = MASKING * (masks and self.dtype.kind in "fc") + SCALING * scales
        self.attrs = {key: value for key, value in attrs.items() if key not in applied}

    def _read(self, key: tuple[Any, ...]) -> Any:
        items = super()._read(key)
        if not (mask := masked_items(items)).any() or self.dtype.kind == "S":  # text is padded so
            return np.asarray(items)
        if self.dtype.kind not in "fc":
            raise TypeError(
                f"netCDF4 masks some items of {self._name!r}, as never written or out of range, "
                f"and {self.dtype} has no NaN. Give the variable a missing_value, and they arrive "
                "as NaN. Or pass decode=False, and have the kernel leave them out."
            )
        return np.where(mask, math.nan, np.asarray(items)).astype(self.dtype, copy=False)


class _UndecodedHandle(Handle):
    def read(self, key: tuple[Any, ...]) -> Any:
        """The variable is the caller's, so its settings are put back."""
        with self.turn():
            variable = self.array
            masks, scales = variable.mask, variable.scale
            try:
                variable.set_auto_maskandscale(False)
                return super().read(key)
            finally:
                variable.set_auto_mask(masks)
                variable.set_auto_scale(scales)

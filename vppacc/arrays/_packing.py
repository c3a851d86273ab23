"""Values that are packed by the CF conventions, decoded to the same bits as xarray gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._selection import Selection
from vppacc.arrays._source import Reading, Source, Unpacker
from vppacc.codecs.codec import allocate

MASKING = "_FillValue", "missing_value"
SCALING = "scale_factor", "add_offset", "_Unsigned"

# In items. On the host, a piece stays in a core's cache from the first step to the last.
_HOST_PIECE = 1 << 17
_GPU_PIECE = 1 << 24


class Packing(NamedTuple):
    stored: np.dtype[Any]
    """What the stored bytes stand for, after `_Unsigned`."""
    dtype: np.dtype[Any]
    fills: tuple[Any, ...] = ()
    """The values that become NaN, in `dtype`."""
    scale: Any = None
    offset: Any = None

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.offset is not None

    @property
    def changes_bytes(self) -> bool:
        return self.dtype != self.stored or bool(self.fills) or self.is_scaled

    def decode(self, xp: Any, packed: Any, output: Any) -> None:
        """From bytes to bytes. On the host, `packed` may be the end of `output`."""
        packed, output = packed.view(self.stored), output.view(self.dtype)
        step = _HOST_PIECE if xp is np else _GPU_PIECE
        with np.errstate(all="ignore"):  # a fill value may well overflow when it is scaled
            for start in range(0, len(output), step):
                source, items = packed[start : start + step], output[start : start + step]
                if xp is not np or not np.may_share_memory(source, items):
                    items[...] = source
                elif self.stored != self.dtype:
                    items[...] = source.copy()
                self._finish(xp, items)

    def _finish(self, xp: Any, items: Any) -> None:
        is_missing = items == self.fills[0] if self.fills else None
        for fill in self.fills[1:]:
            is_missing |= items == fill
        # In one kernel, a compiler would fuse these steps, and round once where xarray does twice.
        if self.scale is not None:
            items *= self.scale
        if self.offset is not None:
            items += self.offset
        # This comes last, since a GPU's arithmetic gives NaN other bits.
        if is_missing is not None and (xp is not np or is_missing.any()):
            nan = complex(math.nan, math.nan) if self.dtype.kind == "c" else math.nan
            xp.copyto(items, self.dtype.type(nan), where=is_missing)


def decoded(source: Source, where: str) -> Source:
    """The source with its packing attributes applied, and no longer among its `attrs`."""
    if source.dtype.kind not in "iufc":
        return source
    attrs = {key: value for key, value in source.attrs.items() if key not in MASKING + SCALING}
    packing = _packing_of(source.dtype, source.attrs, where)
    if str(attrs.get("dtype")) == "bool" and not packing.changes_bytes:  # as xarray stores bools
        packing = packing._replace(dtype=np.dtype(attrs.pop("dtype")))
    if packing.changes_bytes or packing.dtype != source.dtype:
        source = PackedSource(source, packing)
    source.attrs = attrs
    return source


def with_room_for_nan(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("f4" if dtype.itemsize <= 2 else "f8") if dtype.kind in "iu" else dtype


def fill_values(attrs: Mapping[str, Any], key: str) -> list[Any]:
    """NaN is left out, which needs no replacing."""
    return [fill for fill in np.ravel(attrs.get(key, [])) if fill is not None and fill == fill]


def _packing_of(dtype: np.dtype[Any], attrs: Mapping[str, Any], where: str) -> Packing:
    scale, offset = (_number(attrs, key, where) for key in SCALING[:2])
    fills, missing = (fill_values(attrs, key) for key in MASKING)
    is_masked, stored = bool(fills or missing), dtype
    fills, missing = (
        [x for x in each if np.asarray(x).dtype.kind in "iufc"] for each in (fills, missing)
    )
    if (dtype.kind, str(attrs.get("_Unsigned"))) in (("i", "true"), ("u", "false")):
        stored = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
        missing = [value for value in missing if value not in fills]
        fills = [fill.astype(dtype).view(stored) for fill in fills]

    has_only_nan = not is_masked and dtype.kind == "f" and attrs.keys() & MASKING
    if (scale is None and offset is None) or has_only_nan or dtype.kind == "c":
        result = with_room_for_nan(stored) if is_masked else stored
    else:
        result = _scaled_dtype(stored, scale, offset, is_masked)
    with np.errstate(all="ignore"):
        # xarray compares after converting, so a value that the result cannot hold matches nothing.
        held = {result.type(x) for x in fills + missing if result.type(x) == x}
        steps = (x if x is None else np.result_type(result, x).type(x) for x in (scale, offset))
        return Packing(stored, result, tuple(held), *steps)


def _number(attrs: Mapping[str, Any], key: str, where: str) -> Any:
    if (value := attrs.get(key)) is None:
        return None
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "iuf":
        raise ValueError(
            f"{where}: its {key} is {value!r}, and not one number. Correct the attribute, or pass "
            "decode=False and unpack the values in the kernel."
        )
    return np.asarray(value).item() if np.ndim(value) else value


def _scaled_dtype(stored: np.dtype[Any], scale: Any, offset: Any, is_masked: bool) -> np.dtype[Any]:
    if offset is not None:
        is_wide = stored.kind in "iu" and stored.itemsize == 4
        is_single = type(scale) is type(offset) is np.float32
        return np.dtype("f4" if is_single and not is_wide else "f8")
    dtype = np.dtype(type(scale))
    # Here xarray takes the scale's integer dtype all the same, and fails or cuts the values.
    would_lose = dtype.kind != "f" and (is_masked or not np.can_cast(stored, dtype))
    return np.dtype("f8") if would_lose else dtype


class PackedSource(Source):
    """The values that another source's numbers stand for. Those numbers cross the link."""

    def __init__(self, packed: Source, packing: Packing) -> None:
        super().__init__(packed.shape, packing.dtype, packed.chunks)
        self.packed, self._packing = packed, packing
        self.is_rescaled = packing.is_scaled or packing.stored != packed.dtype
        self.route, self.reason, self.appetite = packed.route, packed.reason, packed.appetite
        self.whereabouts, self.dims, self.leads = packed.whereabouts, packed.dims, packed.leads

    def made_of(self) -> tuple[object, Sequence[Source]]:
        return self._packing, [self.packed]

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        packed, packing, count = self.packed, self._packing, math.prod(selection.counts)
        if not packing.changes_bytes:
            return packed.plan(selection, unpacker)
        if unpacker == "device":
            return _DecodedWhenUnpacked(packed.plan(selection, unpacker), packing, count)
        return _DecodedWhenLoaded(packed.plan(selection, unpacker=None), packing, count)


class _PackedReading(Reading):
    def __init__(self, packed: Reading, packing: Packing) -> None:
        self._packed, self._packing = packed, packing
        self.is_transposed = packed.is_transposed

    def needs_this_thread(self, is_whole_job: bool) -> bool:
        return self._packed.needs_this_thread(is_whole_job)


class _DecodedWhenLoaded(_PackedReading):
    def __init__(self, packed: Reading, packing: Packing, count: int) -> None:
        super().__init__(packed, packing)
        self.nbytes = count * packing.dtype.itemsize

    def load(self, memory: NDArray[np.uint8]) -> None:
        """The numbers are read to the end of the memory, where no item overtakes them."""
        size = self._packed.nbytes
        packed = memory[-size:] if size <= len(memory) else np.empty(size, np.uint8)
        self._packed.load(packed)
        self._packing.decode(np, packed, memory)


class _DecodedWhenUnpacked(_PackedReading):
    def __init__(self, packed: Reading, packing: Packing, count: int) -> None:
        super().__init__(packed, packing)
        self._output_bytes = count * packing.dtype.itemsize
        masks = min(len(packing.fills), 2) * min(count, _GPU_PIECE)
        self.nbytes = packed.nbytes
        self.unpacked_nbytes = packed.unpacked_nbytes + self._output_bytes + masks

    def load(self, memory: NDArray[np.uint8]) -> None:
        self._packed.load(memory)

    def unpack(self, data: Any, acc: Any) -> Any:
        packed = self._packed.unpack(data, acc)
        self._packing.decode(acc.xp, packed, output := allocate(acc, self._output_bytes))
        return output

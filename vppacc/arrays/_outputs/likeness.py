"""The metadata of a new Zarr array, which takes after its source as far as that applies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vppacc.arrays._packing import MASKING, SCALING
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.codecs.recipes import first_signed
from vppacc.codecs.stages import BLOSC_CODECS

_USUAL_CHUNK = 4 << 20
_SMALLEST_CHUNK = 256 << 10
_RANGES = "valid_range", "valid_min", "valid_max"  # which the conventions give in packed numbers

_DEFLATE, _BLOSC, _ZSTD = 1, 32001, 32015
_BLOSC_SHUFFLES = "noshuffle", "shuffle", "bitshuffle"


class Likeness(NamedTuple):
    """What is known before any result. Its shapes have the axes that the results should keep."""

    source: Source
    lengths: Sequence[set[int]]
    """For each axis, those that a result may have if it is still that axis."""
    dims: Sequence[str | None]
    chunks: Shape
    shards: Shape

    def options_for(self, shape: Shape, dtype: np.dtype[Any]) -> dict[str, Any]:
        """Those of `zarr.create_array`."""
        lengths = enumerate(zip(shape, self.lengths, strict=False))
        same = [axis for axis, (length, expected) in lengths if length in expected]
        chunks = chunks_within(shape, dtype.itemsize, {n: self.chunks[n] for n in same})
        shards = self.shards and tuple(
            self.shards[axis] if axis in same else size for axis, size in enumerate(chunks)
        )
        if len(shape) < len(self.lengths):  # of two equal axes, the kernel may have taken either
            same = [n for n in same if not n or self.lengths.count(self.lengths[n]) == 1]
        dims = [self.dims[axis] if axis in same else None for axis in range(len(shape))]
        return {
            "shape": shape,
            "dtype": dtype,
            "chunks": chunks,
            "shards": shards or None,
            "compressors": _compressors_like(self.source, dtype),
            "attributes": _attributes_like(self.source),
            "dimension_names": dims if any(dims) else None,
        }


def chunks_within(shape: Shape, itemsize: int, given: Mapping[int, int]) -> Shape:
    """Chunks of the usual size, with the last axes whole, apart from the lengths that are given."""
    chunks, room = dict(given), _USUAL_CHUNK // (max(1, itemsize) * math.prod(given.values()))
    for axis, length in reversed([*enumerate(shape)]):
        if axis not in given:
            count = max(1, -(-length // max(1, room)))
            chunks[axis] = max(1, -(-length // count))
            room //= chunks[axis]
    return tuple(chunks[axis] for axis in range(len(shape)))


def chunks_dividing(tile: Shape, itemsize: int) -> Shape:
    """Chunks that make up a tile exactly, and are as near to the usual size as that allows."""
    chunks = list(tile)
    for axis in range(len(chunks)):
        while (nbytes := math.prod(chunks) * itemsize) > _USUAL_CHUNK:
            factors = range(2, min(chunks[axis], nbytes // _SMALLEST_CHUNK) + 1)
            if not (factor := next((n for n in factors if not chunks[axis] % n), None)):
                break
            chunks[axis] //= factor
    return tuple(chunks)


def _compressors_like(source: Source, dtype: np.dtype[Any]) -> list[dict[str, Any]]:
    while parts := source.made_of()[1]:
        source = parts[0]
    found = [_in_zarr_3(name, options, dtype.itemsize) for name, options in source.steps]
    codecs = [codec for codec in found if codec][-1:] or [("zstd", {"level": 0, "checksum": False})]
    checksums = [{"name": "crc32c"} for name, _ in source.steps if name == "crc32c"]
    return [{"name": name, "configuration": options} for name, options in codecs] + checksums[:1]


def _in_zarr_3(name: str | int, options: Any, itemsize: int) -> tuple[str, dict[str, Any]] | None:
    """A codec of any of the formats under its name in Zarr 3, if it has one."""
    name, options = _as_in_zarr_2(name, options) if isinstance(name, int) else (name, options)
    name = name.removeprefix("numcodecs.")
    if name in ("gzip", "zlib"):
        level = options.get("level", -1)
        return "gzip", {"level": 6 if level < 0 else level}
    if name == "zstd":
        return name, {"level": options.get("level", 0), "checksum": bool(options.get("checksum"))}
    if name != "blosc":
        return None
    shuffle = options.get("shuffle", 1)
    if shuffle not in _BLOSC_SHUFFLES:  # Zarr 2 has numbers, of which -1 goes by the items' size
        shuffle = _BLOSC_SHUFFLES[1 + (itemsize == 1) if shuffle < 0 else shuffle]
    defaults = {"cname": "lz4", "clevel": 5, "blocksize": 0}
    kept = {key: options.get(key, default) for key, default in defaults.items()}
    return name, {**kept, "shuffle": shuffle, "typesize": itemsize}


def _as_in_zarr_2(code: int, values: Sequence[int]) -> tuple[str, dict[str, Any]]:
    """An HDF5 filter, whose last values may be left out."""
    if code == _BLOSC:
        options: dict[str, Any] = dict(zip(["clevel", "shuffle"], values[4:], strict=False))
        return "blosc", {**options, "cname": BLOSC_CODECS[values[6] if len(values) > 6 else 0]}
    name = {_DEFLATE: "zlib", _ZSTD: "zstd"}.get(code, "")
    return name, {"level": first_signed(values)} if values else {}


def _attributes_like(source: Source) -> dict[str, Any]:
    is_packed = source.is_rescaled or source.attrs.keys() & SCALING
    dropped = {*MASKING, *SCALING, *(_RANGES if is_packed else ())}
    if str(source.attrs.get("dtype")) == "bool":  # xarray's mark on bools that are stored as bytes
        dropped.add("dtype")
    return {str(key): _for_json(value) for key, value in source.attrs.items() if key not in dropped}


def _for_json(value: Any) -> Any:
    """Strict JSON has no NaN, and TensorStore refuses a whole array for one."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(str) if value.dtype.kind in "mM" else value
        value = value.astype(float) if value.dtype.kind == "f" else value
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_for_json, value)]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, str | int | float | None) else str(value)

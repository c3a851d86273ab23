"""What a Zarr array's metadata says of how its chunks are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import zarr

from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._chunked.source import Encoding
from vppacc.arrays._folders import file_shape
from vppacc.arrays._zarr.shards import Sharding

_LITTLE_ENDIAN = "bytes", {"endian": "little"}


def encoding_of(array: zarr.Array[Any]) -> tuple[Encoding, Sharding | None]:
    """Raises `LeftToLibrary`."""
    if file_shape(array) is None:
        raise LeftToLibrary("Its chunks are not all of one shape.")
    stored, fill, order, sharding = array.dtype, array.fill_value, None, None
    if array.metadata.zarr_format == 2:
        metadata: Any = array.metadata.to_dict()
        codecs = [*(metadata["filters"] or ()), *filter(None, [metadata["compressor"]])]
        if fill is None:  # which for dates is not zero bytes
            fill = array.metadata.dtype.default_scalar()
        order = range(array.ndim)[:: -1 if metadata["order"] == "F" else 1]
        return Encoding([(codec["id"], codec) for codec in codecs], stored, fill, order), None

    codecs = _named([codec.to_dict() for codec in array.metadata.codecs])
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        sharding = _sharding_of(array, codecs[0][1])
        codecs = _named(codecs[0][1]["codecs"])
    if codecs[0][0] == "transpose":
        order = codecs.pop(0)[1]["order"]
    if codecs[0][0] == "bytes":
        is_big_endian = codecs.pop(0)[1].get("endian") == "big"
        if not stored.names:  # zarr stores records as their dtype has them
            stored = stored.newbyteorder(">" if is_big_endian else "<")
        elif is_big_endian:
            raise LeftToLibrary("Its records are marked as big-endian.")
    return Encoding(codecs, stored, fill, order), sharding


def _sharding_of(array: zarr.Array[Any], options: dict[str, Any]) -> Sharding:
    codecs = _named(options["index_codecs"])
    if codecs not in ([_LITTLE_ENDIAN], [_LITTLE_ENDIAN, ("crc32c", {})]) or not array.shape:
        raise LeftToLibrary("The index of its shards is of an unusual kind.")
    sizes = zip(array.shards or (), array.chunks, strict=True)
    grid = tuple(shard // chunk for shard, chunk in sizes)
    return Sharding(grid, len(codecs) > 1, options["index_location"] == "start")


def _named(codecs: Sequence[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(codec["name"], codec.get("configuration", {})) for codec in codecs]

"""From what an array's metadata says of its compression, to what decodes and encodes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from vppacc.codecs.codec import LARGEST_ROOM, Codec, HostCodec
from vppacc.codecs.codec import Unsupported as Unsupported
from vppacc.codecs.deflate import GZIP, ZLIB
from vppacc.codecs.encoder import Encoder
from vppacc.codecs.framings.framing import Framing
from vppacc.codecs.lz4 import LZ4
from vppacc.codecs.recipes import recipes_for
from vppacc.codecs.stages import BLOSC_CODECS, Kind, Stage
from vppacc.codecs.zstd import ZSTD

CODECS: list[HostCodec] = [LZ4, ZSTD, GZIP, ZLIB]
"""A codec in this list serves every format and every framing that has a name for it."""

Step: TypeAlias = tuple[str | int, Any]
"""A Zarr codec's name with its configuration, or an HDF5 filter's number with its values."""

_SHUFFLE, _FLETCHER32, _BLOSC, _LZ4, _BITSHUFFLE = 2, 3, 32001, 32004, 32008
_IN_BITSHUFFLE = {2: "lz4", 3: "zstd"}
_MOST_STAGES = 32


def stages_for(steps: Sequence[Step], chunk_bytes: int) -> list[Stage]:
    """For the host, and chunks that went through `steps` in turn. Raises `Unsupported`."""
    found = [_stage_for(name, options, chunk_bytes) for name, options in steps]
    stages = [stage for stage in found if stage]
    if unknown := [step for step, stage in zip(steps, found, strict=True) if not stage]:
        raise Unsupported(f"vppacc has no decoder for its compression ({_names(unknown)}).")
    # The size between two codecs would be unknown, so nothing could stop a chunk that inflates.
    if sum(bool(stage.codec) for stage in stages) > 1 or len(stages) > _MOST_STAGES:
        raise Unsupported(f"It is compressed more than once ({_names(steps)}).")
    if chunk_bytes > LARGEST_ROOM:
        raise Unsupported("Its chunks have 2 GiB or more.")
    return stages


def framing_for(stages: Sequence[Stage], chunk_bytes: int) -> Framing:
    """The same for a device. Raises `Unsupported`."""
    if not (codec := next((stage.codec for stage in stages if stage.codec), None)):
        raise Unsupported("It is not compressed.")
    if not isinstance(codec, Codec):
        raise Unsupported(f"The device has no decoder for its compression ({codec.name}).")
    is_shuffled = [stage.kind for stage in stages] == [Kind.SHUFFLE, Kind.BARE]
    if len(stages) > 1 and not is_shuffled:
        raise Unsupported("It has a shuffle or a checksum beside its codec.")
    framing = Framing(stages, codec, chunk_bytes)
    if framing.block_size > (largest := codec.largest_stream):
        raise Unsupported(f"Its blocks are over {largest >> 20} MiB, so the host is quicker.")
    return framing


def encoder_for(steps: Sequence[Step], chunk_bytes: int, item_size: int) -> Encoder:
    """What takes chunks through `steps` in turn. Raises `Unsupported` and `vpp.CompileError`.

    Args:
        item_size: The dtype's, for where the metadata gives none.
    """
    stages, options = stages_for(steps, chunk_bytes), [options for _, options in steps]
    return Encoder(recipes_for(stages, options, chunk_bytes, item_size), chunk_bytes)


def _stage_for(name: str | int, options: Any, nbytes: int) -> Stage | None:
    if isinstance(name, str):
        name = name.removeprefix("numcodecs.")  # as Zarr 3 calls the codecs of Zarr 2
    if codec := next((codec for codec in CODECS if name in codec.bare_names), None):
        return Stage(Kind.BARE, codec)
    return _in_zarr(name, options) if isinstance(name, str) else _in_hdf5(name, options, nbytes)


def _in_zarr(name: str, options: dict[str, Any]) -> Stage | None:
    if name == "blosc" and (codec := _named(options.get("cname"))):
        return Stage(Kind.BLOSC, codec, block_size=options.get("blocksize") or 0)
    if name == "shuffle" and 0 < options.get("elementsize", 0) <= LARGEST_ROOM:
        return Stage(Kind.SHUFFLE, item_size=options["elementsize"])
    if name == "crc32c" and options.get("location") in (None, "end"):
        return Stage(Kind.CRC32C)
    return Stage(Kind.FLETCHER32) if name == "fletcher32" else None


def _in_hdf5(code: int, values: Sequence[int], nbytes: int) -> Stage | None:
    if code == _BLOSC and len(values) > 6 and (codec := _named(BLOSC_CODECS.get(values[6]))):
        return Stage(Kind.BLOSC, codec)
    if code == _BITSHUFFLE and len(values) > 4:
        item_size, block_items, number = values[2:5]
        if (codec := _named(_IN_BITSHUFFLE.get(number))) and item_size and not nbytes % item_size:
            return Stage(Kind.BITSHUFFLE, codec, item_size, item_size * block_items)
    if code == _LZ4:
        return Stage(Kind.PLAIN_LZ4, LZ4, block_size=values[0] if values else 0)
    if code == _SHUFFLE and values and values[0]:
        return Stage(Kind.SHUFFLE, item_size=values[0])
    return Stage(Kind.FLETCHER32) if code == _FLETCHER32 else None


def _named(name: str | None) -> HostCodec | None:
    name = "lz4" if name == "lz4hc" else name  # which differs only in how hard it tries
    return next((codec for codec in CODECS if codec.name == name), None)


def _names(steps: Sequence[Step]) -> str:
    return ", ".join(f"{name} {o['cname']}" if "cname" in o else str(name) for name, o in steps)

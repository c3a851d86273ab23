"""The stages that a chunk goes through when it is written, as stage.h has them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vppacc.codecs.codec import HostCodec

CHECKSUM_LIBRARY = "google_crc32c._crc32c"
"""What C++ that includes checksums.h must be linked with."""

BLOSC_CODECS = dict(enumerate(["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"]))
"""The names for the numbers among the values of Blosc's filter in HDF5."""
BLOSC_FORMATS = {"lz4": 1, "zlib": 3, "zstd": 4}
"""The numbers by which Blosc's header names the codecs."""

_FOREIGN, _NO_MEMORY = 1, 2
_CAUSES = {
    3: "it is cut short",
    4: "its size is not that of the array's chunks",
    5: "its header contradicts itself",
    6: "a block does not decode to its size, or fails its own checksum",
    7: "its checksum does not match",
}
BAD_STREAM = 6


class Kind(enum.IntEnum):
    STORED, BARE, BLOSC, BITSHUFFLE, PLAIN_LZ4, SHUFFLE, FLETCHER32, CRC32C = range(8)


class Stage(NamedTuple):
    kind: Kind
    codec: HostCodec | None = None
    item_size: int = 1
    block_size: int = 0
    """In bytes, as the array's metadata has it. Zero stands for the default."""


class Damage(Exception):
    """A chunk contradicts the array or itself."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(number, cause)
        self.number = number
        """What the caller knows the chunk by."""
        self.cause = cause


class Foreign(Exception):
    """A chunk has another codec than its array declares, or a later version of its framing."""


def table_of(stages: Sequence[Stage]) -> NDArray[np.int64]:
    """For C++. It holds addresses, so it is good in this process only."""
    rows = [
        (kind, codec.host_decoder(), item_size, BLOSC_FORMATS.get(codec.name, -1))
        if codec
        else (kind, 0, item_size, 0)
        for kind, codec, item_size, _ in stages
    ]
    return np.array(rows, np.int64)


def error_for(fault: int, number: int) -> Exception:
    """For a `Fault` of stage.h, in the chunk with this number."""
    if fault == _FOREIGN:
        return Foreign()
    if fault == _NO_MEMORY:
        return MemoryError("There is not enough memory to decode a chunk.")
    return Damage(int(number), _CAUSES[fault])

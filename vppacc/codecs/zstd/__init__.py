"""Zstandard. A stream is any number of frames."""

from __future__ import annotations

from typing import Any

import vppacc as vpp
from vppacc._kernel import HostCode
from vppacc.codecs.codec import Codec, Compressor
from vppacc.codecs.zstd import launching

# The package's own functions cannot be called from C++, and its other extension hides libzstd.
_DECODER = HostCode(__file__, "decode.cpp", links=["zstandard._cffi"])
_ENCODER = HostCode(__file__, "encode.cpp", links=["zstandard._cffi"])
_LOWEST_LEVEL, _HIGHEST_LEVEL = -(1 << 17), 22

# A GPU takes as long for one stream as for a hundred. These weigh that time, as the bytes that one
# of the host's cores decodes meanwhile: for the launches, for each byte of a block's serial
# decoding, and for each byte of the stream's expansion.
_LAUNCHES, _PER_BYTE_OF_BLOCK, _PER_BYTE_OF_STREAM = 256 << 10, 14, 0.75
_CORES_TO_BEAT = 8
_ALWAYS_ENOUGH = 1000  # streams


class Zstd(Codec):
    name = "zstd"
    bare_names = "zstd", 32015
    most_expansion = launching.LARGEST_BLOCK // 4  # a run has a header and one byte
    largest_stream = 32 << 20
    is_heavy = True

    def host_decoder(self) -> int:
        return _DECODER.address_of("decode_zstd")

    def compressor(self, level: int | None = None, has_checksum: bool = False) -> Compressor:
        level = min(max(level or 0, _LOWEST_LEVEL), _HIGHEST_LEVEL)  # libzstd's default is 0
        return Compressor(_ENCODER.address_of("encode_zstd"), level, has_checksum)

    def compressor_in_blosc(self, name: str, level: int) -> Compressor:
        return self.compressor(2 * level - 1 if level < 9 else _HIGHEST_LEVEL)

    def fewest_streams(self, nbytes: int) -> int:
        block = min(nbytes, launching.LARGEST_BLOCK)
        wait = _LAUNCHES + _PER_BYTE_OF_BLOCK * block + _PER_BYTE_OF_STREAM * nbytes
        return min(round(_CORES_TO_BEAT * wait / nbytes), _ALWAYS_ENOUGH)

    def scratch_bytes(self, nbytes: int, streams: int) -> int:
        return launching.scratch_bytes(nbytes, streams)

    def decode(self, acc: vpp.VPP_ACC, source: Any, table: Any, target: Any) -> Any:
        statuses = acc.xp.empty(len(table), "int64")
        launching.decode(acc, source, table, target, statuses)
        return statuses


ZSTD = Zstd()

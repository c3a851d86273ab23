"""Zstandard. A stream is any number of frames."""

from __future__ import annotations

from vppacc._kernel import HostCode
from vppacc.codecs.codec import Compressor, HostCodec

# The package's own functions cannot be called from C++, and its other extension hides libzstd.
_DECODER = HostCode(__file__, "decode.cpp", links=["zstandard._cffi"])
_ENCODER = HostCode(__file__, "encode.cpp", links=["zstandard._cffi"])
_LOWEST_LEVEL, _HIGHEST_LEVEL = -(1 << 17), 22


class Zstd(HostCodec):
    name = "zstd"
    bare_names = "zstd", 32015

    def host_decoder(self) -> int:
        return _DECODER.address_of("decode_zstd")

    def compressor(self, level: int | None = None, has_checksum: bool = False) -> Compressor:
        level = min(max(level or 0, _LOWEST_LEVEL), _HIGHEST_LEVEL)  # libzstd's default is 0
        return Compressor(_ENCODER.address_of("encode_zstd"), level, has_checksum)

    def compressor_in_blosc(self, name: str, level: int) -> Compressor:
        return self.compressor(2 * level - 1 if level < 9 else _HIGHEST_LEVEL)


ZSTD = Zstd()

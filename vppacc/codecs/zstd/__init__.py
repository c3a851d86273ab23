"""Zstandard. A stream is any number of frames."""

from __future__ import annotations

from vppacc._kernel import HostCode
from vppacc.codecs.codec import HostCodec

# The package's own functions cannot be called from C++, and its other extension hides libzstd.
_DECODER = HostCode(__file__, "decode.cpp", links=["zstandard._cffi"])


class Zstd(HostCodec):
    name = "zstd"
    bare_names = "zstd", 32015

    def host_decoder(self) -> int:
        return _DECODER.address_of("decode_zstd")


ZSTD = Zstd()

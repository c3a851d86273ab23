"""Deflate, in either of its wrappers. It has no independent parts, so it belongs on the host."""

from __future__ import annotations

from vppacc._kernel import HostCode
from vppacc.codecs.codec import Compressor, HostCodec, Unsupported

# The package's own functions cannot fill memory of ours.
_DECODERS = HostCode(__file__, "decode.cpp", links=["deflate._deflate"])
_ENCODERS = HostCode(__file__, "encode.cpp", links=["deflate._deflate"])
_LEVELS, _DEFAULT_LEVEL = range(10), 6  # zlib's, which libdeflate follows


class Deflate(HostCodec):
    def __init__(self, wrapper: str, *filters: int) -> None:
        self.name, self.bare_names = wrapper, (wrapper, *filters)

    def host_decoder(self) -> int:
        return _DECODERS.address_of(f"decode_{self.name}")

    def compressor(self, level: int | None = None, has_checksum: bool = False) -> Compressor:
        level = _DEFAULT_LEVEL if level is None or level == -1 else level
        if level not in _LEVELS:
            raise Unsupported(f"{self.name} has no level {level}.")
        return Compressor(_ENCODERS.address_of(f"encode_{self.name}"), level)


GZIP = Deflate("gzip")
ZLIB = Deflate("zlib", 1)  # which is what HDF5 writes, though h5py calls it gzip

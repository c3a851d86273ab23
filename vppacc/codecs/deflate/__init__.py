"""Deflate, in either of its wrappers. It has no independent parts, so it belongs on the host."""

from __future__ import annotations

from vppacc._kernel import HostCode
from vppacc.codecs.codec import HostCodec

# The package's own functions cannot fill memory of ours.
_DECODERS = HostCode(__file__, "decode.cpp", links=["deflate._deflate"])


class Deflate(HostCodec):
    def __init__(self, wrapper: str, *filters: int) -> None:
        self.name, self.bare_names = wrapper, (wrapper, *filters)

    def host_decoder(self) -> int:
        return _DECODERS.address_of(f"decode_{self.name}")


GZIP = Deflate("gzip")
ZLIB = Deflate("zlib", 1)  # which is what HDF5 writes, though h5py calls it gzip

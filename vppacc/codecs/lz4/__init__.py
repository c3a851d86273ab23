"""LZ4. A stream is a bare block."""

from __future__ import annotations

from typing import Any

import vppacc as vpp
from vppacc._kernel import HostCode
from vppacc.codecs.codec import Codec, Compressor
from vppacc.codecs.lz4 import host, warps
from vppacc.codecs.lz4.blocks import SMALLEST_BLOCK_SIZE, WORD

_DECODER = HostCode(__file__, "decode.cpp", links=["lz4.block._block"])
_ENCODERS = HostCode(__file__, "encode.cpp", links=["lz4.block._block"])


class Lz4(Codec):
    name = "lz4"
    most_expansion = 255
    largest_stream = 1 << 20

    def host_decoder(self) -> int:
        return _DECODER.address_of("decode_lz4")

    def compressor(self, level: int | None = None, has_checksum: bool = False) -> Compressor:
        """Outside Blosc, no format gives LZ4 a level."""
        return _fast(acceleration=1)

    def compressor_in_blosc(self, name: str, level: int) -> Compressor:
        if name == "lz4hc":
            return Compressor(_ENCODERS.address_of("encode_lz4hc"), level)
        return _fast(acceleration=10 - level)

    def decode(self, acc: vpp.VPP_ACC, source: Any, table: Any, target: Any) -> Any:
        statuses = acc.xp.empty(len(table), "int64")
        form_for(acc).decode(source, table, target, statuses)
        return statuses

    def encode(
        self, acc: vpp.VPP_ACC, source: Any, target: Any, block_size: int, level: int
    ) -> int:
        """Compress `source` into the front of `target`, as the blocks of a frame.

        Args:
            block_size: The most bytes of `source` that go into one block.
            level: As the lz4 tool counts them.

        Returns:
            The bytes written, for which it has waited.
        """
        if acc.device.kind == "cpu":
            return host.encode(source, target, block_size, level)
        return warps.encode(acc.xp, source, target)

    def bound(self, nbytes: int) -> int:
        """The room that `encode` needs for so many bytes."""
        return nbytes + 2 * WORD * -(-nbytes // SMALLEST_BLOCK_SIZE)


LZ4 = Lz4()


def _fast(acceleration: int) -> Compressor:
    """A warp looks at every position at once, so it has no use for an acceleration."""
    address = _ENCODERS.address_of("encode_lz4")
    return Compressor(address, acceleration, on_device=warps.StreamCompressor())


def form_for(acc: vpp.VPP_ACC) -> Any:
    """The module whose `decode`, `verify` and `close_gaps` suit the job's device."""
    return host if acc.device.kind == "cpu" else warps

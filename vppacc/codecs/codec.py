"""What every codec offers, and the numbers with a meaning in its tables, as in common.cuh."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp

WARP = 32
UNCOMPRESSED = 1 << 62
"""Added to a row's size: the stream's bytes are copied as they are."""
BAD_BLOCK = -1
"""A status: the stream is damaged, or decodes to more than its room."""
BAD_ROW = -2
"""A status: the row reaches outside the arrays, or has a size or a room of 2 GiB or more."""
FOR_HOST = -3
"""A status: the stream needs something that the device lacks, so the host must judge it."""
LARGEST_ROOM = (1 << 31) - 1


class Unsupported(Exception):
    """The message tells the user why an array cannot take a route."""


class DeviceCompressor(ABC):
    """Makes a codec's streams on a device. It runs as a kernel does."""

    largest_stream: int
    """In bytes, before they are compressed."""

    @abstractmethod
    def bound(self, nbytes: Any) -> Any:
        """The room that a stream of so many bytes needs. It takes an array of sizes too."""

    @abstractmethod
    def compress(self, source: Any, table: Any, target: Any, sizes: Any) -> None:
        """Compress the same ranges of each row of `source`, into that row of `target`.

        Args:
            table: As for `Codec.decode`, but within one row of each array.
            sizes: It gets an int64 for each row of `source` and each stream: the bytes written.
        """


class Compressor(NamedTuple):
    """A codec with the settings that an array asks for."""

    address: int
    """That of a `Compressor`: see host.h."""
    level: int
    has_checksum: bool = False
    on_device: DeviceCompressor | None = None
    """What may take its place on a device."""


class HostCodec(ABC):
    """One way of compressing, which a library decodes on the host, and may encode."""

    name: str
    """What Blosc and bitshuffle call it."""
    bare_names: tuple[str | int, ...] = ()
    """The names in Zarr, and the filters' numbers in HDF5, under which a chunk is one stream."""

    @abstractmethod
    def host_decoder(self) -> int:
        """The address of a `Decoder`: see host.h. Raises `vpp.CompileError`."""

    def compressor(self, level: int | None = None, has_checksum: bool = False) -> Compressor:
        """No level stands for the default. Raises `Unsupported` and `vpp.CompileError`."""
        raise Unsupported(f"vppacc has no encoder for its compression ({self.name}).")

    def compressor_in_blosc(self, name: str, level: int) -> Compressor:
        """The same for what Blosc means by this name and a level from 1 to 9."""
        return self.compressor(level)


class Codec(HostCodec):
    """One that a device has too. It runs as a kernel does, on flat device arrays of bytes."""

    most_expansion: int
    """No byte of a stream stands for more bytes than this."""
    largest_stream: int
    """In decoded bytes. The host's libraries decode a larger one sooner than a GPU does."""
    is_heavy = False
    """Whether it takes much time on the host, and much scratch memory on a device."""

    def fewest_streams(self, nbytes: int) -> int:
        """How many of this decoded size it takes for a GPU to be quicker than the host."""
        return 1

    def scratch_bytes(self, nbytes: int, streams: int) -> int:
        """What `decode` allocates besides the statuses, for a target of this size."""
        return 0

    @abstractmethod
    def decode(self, acc: vpp.VPP_ACC, source: Any, table: Any, target: Any) -> Any:
        """Decode streams, which may be any bytes at all, each within its own two ranges.

        Args:
            table: A row of four int64 for each stream: its start in `source`, its size, its place
                in `target`, and the room that it has there.

        Returns:
            An int64 for each row, on the device: the bytes that it decoded to, or a status.
        """


def allocate(acc: vpp.VPP_ACC, nbytes: int) -> Any:
    """On the host, the device's cache spares the system clearing new pages every time."""
    return acc.device.allocate(nbytes).array if acc.xp is np else acc.xp.empty(nbytes, np.uint8)


def to_host(array: Any) -> NDArray[Any]:
    """It waits for the stream."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())

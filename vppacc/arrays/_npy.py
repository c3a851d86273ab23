"""`.npy` files, whose items lie after the header as they would in memory."""

from __future__ import annotations

import os

from vppacc._files import npy
from vppacc._files.inspecting import absolute
from vppacc._files.routes import Routing
from vppacc._files.versions import KnownFile, Version
from vppacc.arrays._places import Whereabouts, bytes_in_file
from vppacc.arrays._ranges import Extent, RangeReading
from vppacc.arrays._selection import Selection, strides_of
from vppacc.arrays._source import Reading, Source, Unpacker


class NpySource(Source):
    route, reason = "direct", "A .npy file is not compressed."

    def __init__(self, name: str, routing: Routing) -> None:
        status = os.stat(name)
        (shape, stored, is_transposed), header = _read_header(name, status)
        super().__init__(shape, stored)
        file = KnownFile(absolute(name), name, Version.of(status), True, routing)
        self._extent = Extent(file, len(header), shape, stored, is_transposed, header)
        step = -1 if is_transposed else 1
        strides = strides_of(shape[::step], stored.itemsize)[::step]
        place = bytes_in_file(file, len(header), shape, strides, stored.itemsize)
        self.whereabouts = Whereabouts(place)

    def plan(self, selection: Selection, unpacker: Unpacker) -> Reading:
        return RangeReading(self._extent, selection)


def _read_header(name: str, status: os.stat_result) -> tuple[npy.Header, bytes]:
    """What it says, and its bytes."""
    with open(name, "rb") as file:
        file.seek(len(npy.MAGIC))
        try:
            header = npy.read_header(file)
            if header.dtype.hasobject:
                raise TypeError(f"{name}: it holds Python objects. Store numbers instead.")
            if status.st_size - file.tell() < header.nbytes:
                raise ValueError(f"The array needs {header.nbytes:,} bytes")
        except ValueError as error:
            raise ValueError(f"{name}: cut short or damaged ({error}). Get a new copy.") from None
        return header, os.pread(file.fileno(), file.tell(), 0)

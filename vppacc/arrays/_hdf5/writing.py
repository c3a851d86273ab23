"""Writing encoded chunks into an HDF5 dataset, past its filters."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import h5py
import numpy as np
from numpy.typing import NDArray

from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._chunked.sink import Sink
from vppacc.arrays._handle import Handle
from vppacc.arrays._hdf5.dataset import encoding_of


class DatasetSink(Sink):
    def __init__(self, handle: Handle) -> None:
        """It is called during a turn of the handle."""
        self._handle, dataset = handle, handle.array
        self.encoding, self._chunks = encoding_of(dataset), dataset.chunks
        self._chunk_bytes = int(np.prod(self._chunks)) * dataset.dtype.itemsize
        if _chunk_options(dataset):
            raise LeftToLibrary("It leaves the chunks at its edges unfiltered.")

    def write(self, chunks: Integers, stored: Sequence[NDArray[np.uint8]]) -> None:
        with self._handle.turn():
            write = self._handle.array.id.write_direct_chunk
            for corner, data in zip((chunks * self._chunks).tolist(), stored, strict=True):
                # A chunk that replaces one of the same size keeps that one's list of skipped
                # filters, and a filter is skipped where it would not shrink a chunk.
                if len(data) == self._chunk_bytes:
                    write(corner, b"\0" * (1 + (len(data) == 1)))
                write(corner, data)


def _chunk_options(dataset: h5py.Dataset) -> int:
    """h5py does not offer this function of HDF5's, but its extensions are linked with it."""
    properties, options = dataset.id.get_create_plist(), ctypes.c_uint(1)
    library = ctypes.PyDLL(h5py.h5p.__file__)
    with h5py._objects.phil:
        library.H5Pget_chunk_opts(ctypes.c_int64(properties.id), ctypes.byref(options))
    return options.value

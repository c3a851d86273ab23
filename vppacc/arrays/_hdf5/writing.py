"""Writing encoded chunks into an HDF5 dataset, past its filters."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import h5py
import numpy as np
from numpy.typing import NDArray

from vppacc.arrays import _h5py_lock
from vppacc.arrays._chunked.cover import Integers
from vppacc.arrays._chunked.holders import LeftToLibrary
from vppacc.arrays._chunked.sink import Sink
from vppacc.arrays._handle import Handle
from vppacc.arrays._hdf5.dataset import encoding_of

_CHECKSUM_BYTES = 4


class DatasetSink(Sink):
    def __init__(self, handle: Handle) -> None:
        """It is called during a turn of the handle."""
        self._handle, dataset = handle, handle.array
        self.encoding, self._chunks = encoding_of(dataset), dataset.chunks
        # A codec is skipped where it would not shrink a chunk. A chunk that replaces one of the
        # same size would keep that mark.
        codes = [code for code, _ in self.encoding.steps]
        has_codec = bool({*codes} - {h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32})
        checksums = _CHECKSUM_BYTES * codes.count(h5py.h5z.FILTER_FLETCHER32)
        nbytes = math.prod(self._chunks) * dataset.dtype.itemsize
        self._size_if_skipped = nbytes + checksums if has_codec else None
        if _chunk_options(dataset):
            raise LeftToLibrary("It leaves the chunks at its edges unfiltered.")

    def write(self, chunks: Integers, stored: Sequence[NDArray[np.uint8]]) -> None:
        with self._handle.turn():
            write = self._handle.array.id.write_direct_chunk
            for corner, data in zip((chunks * self._chunks).tolist(), stored, strict=True):
                if len(data) == self._size_if_skipped:
                    write(corner, bytes(len(data) + 1))
                write(corner, data)


def _chunk_options(dataset: h5py.Dataset) -> int:
    """h5py does not offer this function of HDF5's, but its extensions are linked with it."""
    properties, options = dataset.id.get_create_plist(), ctypes.c_uint(1)
    library = ctypes.PyDLL(h5py.h5p.__file__)
    with _h5py_lock.as_h5py_takes_it():
        library.H5Pget_chunk_opts(ctypes.c_int64(properties.id), ctypes.byref(options))
    return options.value

"""Raw streams may move less than they are asked to."""

import io

import numpy as np
import pytest

from vppacc.filters import lz4
from vppacc.filters.file_filter import filter_files

DATA = np.arange(1, 500, dtype=np.int32).tobytes()


class Trickle(io.RawIOBase):
    """Moves seven bytes at a time, as a socket may."""

    def __init__(self, data=b""):
        self.store = io.BytesIO(data)

    def readinto(self, room):
        return self.store.readinto(room[:7])

    def write(self, data):
        return self.store.write(data[:7])


def test_the_filter_loses_nothing():
    filter_files(Trickle(DATA), target := Trickle())
    assert target.store.getvalue() == DATA


def test_lz4_loses_nothing():
    pytest.importorskip("lz4")
    lz4.compress_file(Trickle(DATA), frame := Trickle())
    lz4.decompress_file(Trickle(frame.store.getvalue()), copy := Trickle())
    assert copy.store.getvalue() == DATA

import numpy as np
import pytest

import vppacc as vpp
from tests.support import HAS_CUPY
from vppacc._backends.host import host_view
from vppacc._backends.interface import Space

SIZE = 256


class Rig:
    """A back end, and small blocks of its memory that are freed after the test."""

    def __init__(self, backend):
        self.backend = backend
        self.blocks = []

    def allocate(self, space):
        address = self.backend.allocate(SIZE, space)
        self.blocks.append((address, space))
        return address

    def host(self, fill=0):
        array = host_view(self.allocate(Space.HOST), (SIZE,), np.dtype(np.uint8), None)
        array[:] = fill
        return array

    def device(self, dtype=np.uint8):
        dtype = np.dtype(dtype)
        return self.backend.view(
            self.allocate(Space.DEVICE), (SIZE // dtype.itemsize,), dtype, None
        )

    def copy(self, target, source, stream):
        self.backend.copy(self._address(target), self._address(source), source.nbytes, stream)

    def _address(self, array):
        return array.ctypes.data if isinstance(array, np.ndarray) else self.backend.address(array)


@pytest.fixture
def rig_of():
    rigs = []

    def make(spec):
        if spec == "cuda" and not HAS_CUPY:
            pytest.skip("needs CuPy")
        rigs.append(Rig(vpp.get_device(spec)._backend if isinstance(spec, str) else spec))
        return rigs[-1]

    yield make
    for rig in rigs:
        for address, space in rig.blocks:
            rig.backend.free(address, space)


@pytest.fixture
def rig(rig_of, device):
    return rig_of(device)

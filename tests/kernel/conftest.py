import numpy as np
import pytest

from vppacc._backends.discovery import open_backend

_backends = {}


class Bench:
    """Launches as a job would, on one device."""

    def __init__(self, backend):
        self.kind = backend.kind
        self.xp = backend.xp

    def run(self, kernel, grid, block, *args, shared_mem=0):
        """Launch with device copies of the arrays, and return those copies afterwards."""
        is_array = [isinstance(arg, np.ndarray) for arg in args]
        args = [self.xp.array(a) if flag else a for a, flag in zip(args, is_array, strict=True)]
        kernel(grid, block, args, shared_mem)
        arrays = [arg for arg, flag in zip(args, is_array, strict=True) if flag]
        return [array.get() if self.kind == "cuda" else array for array in arrays]


@pytest.fixture
def bench(device):
    if device not in _backends:  # a kernel is compiled once for each
        _backends[device] = open_backend(device, 0)
    with _backends[device].create_stream():
        yield Bench(_backends[device])

"""What the tests of the memory layer share."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest

import vppacc as vpp
from tests.support import HAS_CUPY, child_env

needs_cupy = pytest.mark.skipif(not HAS_CUPY, reason="needs CuPy")
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def numbers(count, dtype=np.int32):
    return np.arange(count).astype(dtype)


def contents(buffer):
    return buffer.to_numpy().tolist()


def address(buffer):
    """Unlike `ptr`, this does not tell the buffer that another library may be using it."""
    return buffer._ptr


def in_use(device, pinned=False):
    return device.memory_stats(pinned=pinned).in_use_bytes


def xp_of(device):
    return device._backend.xp


def second(device):
    """Another device of the same kind, or what comes nearest."""
    if device.kind == "cuda":
        gpus = [other for other in vpp.devices() if other.kind == "cuda"]
        return gpus[1] if len(gpus) > 1 else pytest.skip("needs two GPUs")
    return vpp.get_device("emu:1")


@contextlib.contextmanager
def own_accounts(spec):
    """The device, with empty caches of its own."""
    device = vpp.Device(vpp.get_device(spec)._backend)
    try:
        yield device
    finally:
        device.trim()


@contextlib.contextmanager
def spawned():
    """Another process, as `call(function, *args)`. It has ended once the block has."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, child_env()):
            process.submit(int).result()
        yield lambda function, *args: process.submit(function, *args).result()


class ByDLPack:
    """Another library's array, known only by DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class ByInterface:
    """Another library's array, known only by its array interface."""

    def __init__(self, array):
        self.array = array
        for name in ("__array_interface__", "__cuda_array_interface__"):
            if hasattr(array, name):
                setattr(self, name, getattr(array, name))

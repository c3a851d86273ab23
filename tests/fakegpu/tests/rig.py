"""Small parts that the stand-in's tests build on."""

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

SIZE = 64
COPY = cupy.RawKernel(
    'extern "C" __global__ void copy(char* to, char* in) { to[threadIdx.x] = in[threadIdx.x]; }',
    "copy",
)


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def device_bytes():
    """An allocation of its own, which no pool hands on to another stream."""
    return cupy.ndarray(SIZE, "u1", cupy.cuda.MemoryPointer(cupy.cuda.Memory(SIZE), 0))


def pinned_bytes(value=0):
    memory = cupy.cuda.PinnedMemory(SIZE, runtime.hostAllocPortable)
    array = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), "u1")
    array[:] = value
    return array


def copy(target, source, stream):
    kind = runtime.memcpyDefault
    runtime.memcpyAsync(address(target), address(source), source.nbytes, kind, stream.ptr)


def launch(target, source, stream, threads=SIZE):
    pointers = np.uint64(address(target)), np.uint64(address(source))
    COPY((1,), (threads,), pointers, stream=stream)


def fails_with(name):
    errors = runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
    return pytest.raises(errors, match=name)

"""A double of `cuda.bindings.cufile`, for machines without GPUDirect Storage.

Its types are the real binding's, every call must fit the real function's signature, and it keeps
the rules of cuFile's header and manual. The library takes any error for a refusal and falls back,
so a broken rule is also noted in `mistakes`.
"""

import fcntl
import functools
import inspect
import itertools
import mmap
import os
import stat

import cupy
import numpy as np
from cuda.bindings import cufile as real
from cuda.bindings._internal.utils import FunctionNotFoundError
from cupy.cuda import runtime

_COMPATIBILITY = real.BoolConfigParameter.PROPERTIES_ALLOW_COMPAT_MODE
_UNSUPPORTED_FLAGS = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW


def _binding(method):
    signature = inspect.signature(getattr(real, method.__name__))
    assert list(inspect.signature(method).parameters)[1:] == list(signature.parameters)

    @functools.wraps(method)
    def checked(self, *args, **kwargs):
        try:
            values = signature.bind(*args, **kwargs).arguments.values()
            assert all(isinstance(value, int) and value >= 0 for value in values), values
            assert "CUFILE_LOGFILE_PATH" in os.environ, "this would write ./cufile.log"
            return method(self, *args, **kwargs)
        except (AssertionError, TypeError) as mistake:
            self.mistakes.append(f"{method.__name__}: {mistake!r}")
            raise

    return checked


class CuFile:
    BoolConfigParameter = real.BoolConfigParameter
    Descr = real.Descr
    FileHandleType = real.FileHandleType
    OpError = real.OpError
    cuFileError = real.cuFileError

    def __init__(self):
        self.mistakes = []
        self.handles = {}
        self.parameters = {_COMPATIBILITY: True}
        self.is_open = False
        # What a test may change:
        self.has_driver = True
        self.unsupported = set()
        """Inodes on file systems that cuFile cannot register."""
        self.transfers_left = float("inf")
        self.most_bytes = 1 << 40
        self.returns = {}
        """For "read" and "write": what the next calls return, instead of moving anything."""
        self.reports_counts = True
        self.has_parameters = True
        """The library of CUDA 12.8 lacks the functions for them."""
        self._numbers = itertools.count(1)

    @_binding
    def set_parameter_bool(self, param, value):
        if not self.has_parameters:
            raise FunctionNotFoundError("function cuFileSetParameterBool is not found")
        if self.is_open:
            raise real.cuFileError(real.OpError.DRIVER_ALREADY_OPEN)
        self.parameters[param] = value

    @_binding
    def get_parameter_bool(self, param):
        return self.parameters.get(param, False)

    @_binding
    def driver_open(self):
        assert not self.is_open
        if not (self.has_driver or self.parameters[_COMPATIBILITY]):
            raise real.cuFileError(real.OpError.DRIVER_NOT_INITIALIZED)
        self.is_open = True

    @_binding
    def handle_register(self, descr):
        assert self.is_open
        description = real.Descr.from_ptr(descr)
        assert description.type == real.FileHandleType.OPAQUE_FD
        fd = int(description.handle["fd"][0])
        assert fd not in (known for known, _ in list(self.handles.values())), "registered twice"
        status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
        assert flags & os.O_DIRECT
        if not stat.S_ISREG(status.st_mode):
            raise real.cuFileError(real.OpError.INVALID_FILE_TYPE)
        if flags & _UNSUPPORTED_FLAGS:
            raise real.cuFileError(real.OpError.INVALID_FILE_OPEN_FLAG)
        if status.st_ino in self.unsupported:
            raise real.cuFileError(real.OpError.IO_NOT_SUPPORTED)
        handle = next(self._numbers)
        self.handles[handle] = fd, status.st_ino
        return handle

    @_binding
    def handle_deregister(self, fh):
        self._descriptor(fh)
        del self.handles[fh]

    @_binding
    def read(self, fh, buf_ptr_base, size, file_offset, buf_ptr_offset):
        def read(fd, memory, host, device):
            count = os.preadv(fd, [memory], file_offset)
            _dma(device, host, count)
            return count

        return self._transfer(read, fh, buf_ptr_base + buf_ptr_offset, size, file_offset)

    @_binding
    def write(self, fh, buf_ptr_base, size, file_offset, buf_ptr_offset):
        def write(fd, memory, host, device):
            _dma(host, device, len(memory))
            return os.pwrite(fd, memory, file_offset)

        return self._transfer(write, fh, buf_ptr_base + buf_ptr_offset, size, file_offset)

    def _descriptor(self, handle):
        assert handle in self.handles, "not registered"
        fd, inode = self.handles[handle]
        assert os.path.exists(link := f"/proc/self/fd/{fd}"), "closed while registered"
        assert os.stat(link).st_ino == inode, "closed while registered"
        return fd

    def _transfer(self, move, handle, address, size, offset):
        fd = self._descriptor(handle)
        assert not self.parameters[_COMPATIBILITY], "this may go through the host unseen"
        assert not (offset % 4096 or size % 4096), "only whole blocks go direct"
        for end in (address, address + size - 1):
            attributes = runtime.pointerGetAttributes(end)
            assert attributes.type == runtime.memoryTypeDevice
            assert attributes.device == runtime.getDevice(), "another device is current"
        if returns := self.returns.get(move.__name__):
            return returns.pop(0)
        self.transfers_left -= 1
        if self.transfers_left < 0:
            raise real.cuFileError(real.OpError.NVFS_DRIVER_ERROR)
        memory = memoryview(mmap.mmap(-1, min(size, self.most_bytes)))
        try:
            count = move(fd, memory, np.asarray(memory).ctypes.data, address)
        except OSError as error:  # what the real binding makes of an errno
            raise ValueError(f"{error.errno} is not a valid OpError") from None
        return count if self.reports_counts else None


def _dma(target, source, nbytes):
    """On a stream of its own, since cuFile is ordered against none of the caller's."""
    stream = cupy.cuda.Stream(non_blocking=True)
    runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
    stream.synchronize()

import ctypes
import os
import signal

import numpy as np
import pytest
from cupy.cuda import runtime

from tests.fakegpu.tests.rig import (
    SIZE,
    address,
    copy,
    device_bytes,
    fails_with,
    launch,
    new_stream,
    pinned_bytes,
)


def crashes(action):
    if not (pid := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        try:
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGSEGV


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "touch", [lambda p: ctypes.string_at(p, 1), lambda p: ctypes.memset(p, 0, 1)]
)
def test_the_host_crashes_on_a_device_pointer(touch):
    host, a, b, stream = pinned_bytes(7), device_bytes(), device_bytes(), new_stream()
    copy(a, host, stream)
    launch(b, a, stream)
    assert (b.get(stream) == 7).all()
    assert crashes(lambda: touch(address(b)))
    assert not crashes(lambda: touch(address(host)))


def test_a_file_cannot_be_read_into_a_device_pointer():
    a = device_bytes()
    with open("/dev/zero", "rb", buffering=0) as zeros, pytest.raises(OSError, match="Bad address"):
        zeros.readinto((ctypes.c_char * SIZE).from_address(address(a)))


def test_freed_memory_is_refused():
    ptr, host = runtime.malloc(SIZE), pinned_bytes()
    runtime.free(ptr)
    with fails_with("InvalidValue"):
        runtime.memcpyAsync(ptr, address(host), SIZE, runtime.memcpyDefault, 0)
    with fails_with("InvalidValue"):
        runtime.free(ptr)


@pytest.mark.parametrize("kind", ["upload", "download"])
def test_changing_pinned_memory_in_flight_is_reported(gpu, kind):
    host, a, stream = pinned_bytes(), device_bytes(), new_stream()
    copy(*((a, host) if kind == "upload" else (host, a)), stream)
    host[-1] = 1
    [problem] = gpu.take_problems()
    assert problem.startswith("in flight") and kind in problem


def test_a_download_read_too_early_is_stale():
    host, a, stream = pinned_bytes(), device_bytes(), new_stream()
    runtime.memsetAsync(address(a), 7, SIZE, stream.ptr)
    copy(host, a, stream)
    assert (host == 0).all()
    stream.synchronize()
    assert (host == 7).all()


def test_a_download_may_be_read_while_the_same_bytes_come_again(gpu):
    host, a, stream = pinned_bytes(), device_bytes(), new_stream()
    runtime.memsetAsync(address(a), 7, SIZE, stream.ptr)
    copy(host[:8], a[:8], stream)
    first = stream.record()
    copy(host, a, stream)
    first.synchronize()
    copy(host, a, stream)
    assert (host[:8] == 7).all()
    assert not gpu.take_problems()


@pytest.mark.parametrize("writer", ["download", "kernel", "host function"])
def test_a_stream_may_fill_the_source_of_its_own_upload(writer):
    host, a, b, stream = pinned_bytes(), device_bytes(), device_bytes(), new_stream()
    runtime.memsetAsync(address(a), 7, SIZE, stream.ptr)
    if writer == "host function":
        stream.launch_host_func(host.fill, 7)
    else:
        (copy if writer == "download" else launch)(host, a, stream)
    copy(b, host, stream)
    assert (b.get(stream) == 7).all()


def test_registered_memory_is_pinned_until_it_is_unregistered():
    host = np.zeros(SIZE, "u1")
    runtime.hostRegister(address(host), SIZE, 0)
    assert runtime.pointerGetAttributes(address(host)).type == runtime.memoryTypeHost
    with fails_with("AlreadyRegistered"):
        runtime.hostRegister(address(host) + 1, 1, 0)
    runtime.hostUnregister(address(host))
    assert runtime.pointerGetAttributes(address(host)).type == 0

"""Sharing buffers between processes."""

import ctypes
import os
import pickle
import signal
import zlib
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import vppacc as vpp
from tests.memory import peer
from tests.memory.kit import address, contents, in_use, numbers, on_cuda, second, spawned, xp_of
from tests.support import HAS_CUPY, REAL_GPU, run_python

pytestmark = [pytest.mark.real_gpu] * REAL_GPU  # on a card, these are among the findings
KINDS = ["cpu", "emu", "cuda"] if HAS_CUPY else ["cpu", "emu"]


@pytest.fixture(scope="module")
def there():
    with spawned() as call:
        yield call


def test_pooled_buffers_and_an_offset_slice_open_at_their_own_addresses(dev, there):
    first, other = dev.upload(numbers(100)), dev.upload(-numbers(100))
    parts = [first, other, other[37:40], first[99:]]
    seen = there(peer.read, *(part.export_ipc() for part in parts))
    assert [array.tolist() for array in seen] == [contents(part) for part in parts]


def test_shapes_and_dtypes_cross_even_with_no_bytes(dev, there):
    record = np.dtype([("tag", "S3"), ("when", "M8[s]")], align=True)
    arrays = [np.ones(0), np.ones(()), np.ones((2, 3), "i2"), np.ones(2, record), np.ones(1 << 20)]
    buffers = [dev.upload(array) for array in arrays] + [dev.allocate(0) for _ in range(16)]
    seen = there(peer.read, *(buffer.export_ipc() for buffer in buffers))
    for array, buffer in zip(seen, buffers, strict=True):
        np.testing.assert_array_equal(array, buffer.to_numpy(), strict=True)


def test_exporting_and_closing_each_wait_for_queued_work(dev, there):
    stream = dev.create_stream()
    buffer = dev.upload(dev.upload(numbers(4)), stream=stream)
    with stream:
        buffer.array[...] += 1
    there(peer.increment, buffer[2:].export_ipc())
    assert contents(buffer) == [1, 2, 4, 5]


def test_memory_is_not_reused_while_another_process_has_it_open(dev, there):
    with dev.upload(numbers(4)) as buffer:
        there(peer.hold, buffer.export_ipc())
    dev.trim()
    assert address(dev.upload(-numbers(4))) != address(buffer)
    assert in_use(dev) == 256
    assert there(peer.release).tolist() == [0, 1, 2, 3]
    assert in_use(dev) == 0


def test_an_opened_buffer_is_passed_on(dev, there):
    buffer = dev.upload(numbers(4))
    with dev.open_ipc(there(peer.pass_on, buffer.export_ipc())) as tail:
        assert (address(tail), contents(tail)) == (address(buffer) + 4, [1, 2, 3])
    there(peer.release)


def test_a_process_opens_its_own_handle_and_that_holds_the_memory(dev):
    with dev.upload(numbers(4)) as buffer:
        opened = dev.open_ipc(buffer.export_ipc())
    assert in_use(dev) == 256
    copy = dev.allocate(4, np.int32)
    opened.copy_to(copy, stream=dev.create_stream())
    del opened
    assert contents(copy) == [0, 1, 2, 3]
    assert in_use(dev) == 256


@on_cuda
def test_a_closed_handle_holds_the_memory_until_its_kernels_have_run(dev):
    with dev.upload(numbers(4)) as buffer:
        opened = dev.open_ipc(buffer.export_ipc())
    with opened, dev.create_stream() as stream:
        result = opened.array + 1
    dev.upload(-numbers(4))
    stream.synchronize()
    assert result.tolist() == [1, 2, 3, 4]


def test_a_handle_is_stale_once_its_buffer_has_gone_though_the_block_is_exported_again(dev, there):
    with dev.upload(numbers(4)) as old:
        handle = old.export_ipc()
    new = dev.upload(-numbers(4))
    assert address(new) == address(old)
    assert new.export_ipc() != handle
    for opener in (dev.open_ipc, lambda handle: there(peer.read, handle)):
        with pytest.raises(vpp.IpcError, match="stale"):
            opener(handle)


def test_a_killed_process_holds_nothing_and_its_handles_say_that_it_has_ended():
    devices = [vpp.get_device(kind) for kind in KINDS]
    before = [in_use(device) for device in devices]
    with spawned() as there:
        theirs = [there(peer.export, kind, numbers(4)) for kind in KINDS]
        survivor = devices[0].open_ipc(theirs[0])
        for device in devices:
            with device.allocate(256) as buffer:
                pid = there(peer.hold, buffer.export_ipc())
        assert [in_use(device) - 256 for device in devices] == before
        with pytest.raises(BrokenProcessPool):
            there(os.kill, pid, signal.SIGKILL)
    assert [in_use(device) for device in devices] == before
    assert contents(survivor) == [0, 1, 2, 3]
    for device, handle in zip(devices, theirs, strict=True):
        with pytest.raises(vpp.IpcError, match=f"Process {pid}, .* has ended"):
            device.open_ipc(handle)


def test_a_handle_is_a_small_value(dev):
    buffer = dev.allocate(1 << 20)
    handle = buffer.export_ipc()
    copies = [pickle.loads(pickle.dumps(handle)), vpp.IpcHandle(bytearray(bytes(handle)))]
    assert {handle, buffer.export_ipc(), *copies} == {handle}
    assert handle != buffer[1:].export_ipc()
    assert len(pickle.dumps(handle)) < 256
    assert handle.device == dev.name
    assert str(os.getpid()) in repr(handle)


def test_any_damage_to_a_handle_is_noticed(dev):
    data = bytes(dev.allocate(4).export_ipc())
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*flipped, *(data[:end] for end in range(len(data))), data + b" ", bytes(64)]:
        with pytest.raises(vpp.IpcError, match="damaged"):
            vpp.IpcHandle(damaged)


@pytest.mark.parametrize("text", [b"(1, 2)", b"\xff", b"two words", b"7"])
def test_a_handle_of_another_layout_is_refused(text):
    with pytest.raises(vpp.IpcError, match="one version"):
        vpp.IpcHandle(zlib.crc32(text).to_bytes(4) + text)


def test_what_cannot_be_exported_or_opened_is_refused(dev):
    buffer = dev.allocate(4)
    handle = buffer.export_ipc()
    with pytest.raises(TypeError, match="IpcHandle"):
        dev.open_ipc(bytes(handle))
    with pytest.raises(vpp.IpcError, match=r"get_device\(handle.device\)"):
        second(dev).open_ipc(handle)
    with pytest.raises(vpp.UsageError, match="Foreign memory"):
        dev.borrow(buffer.array).export_ipc()


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_many_open_buffers_cost_no_descriptors(dev, there):
    dev.allocate(1).export_ipc()
    theirs = there(peer.export, dev.name, numbers(4))
    before = len(os.listdir("/proc/self/fd"))
    ours = [dev.allocate(1) for _ in range(50)]
    opened = [dev.open_ipc(handle) for buffer in ours for handle in (buffer.export_ipc(), theirs)]
    assert len(os.listdir("/proc/self/fd")) <= before
    del opened
    there(peer.release)


@on_cuda
def test_opening_and_closing_are_cudas_own_and_a_refusal_is_clear(dev, gpu, there):
    handle = there(peer.export, "cuda", numbers(4))
    gpu.fail("ipcOpenMemHandle")
    with pytest.raises(vpp.IpcError, match="on the GPU that it came from"):
        dev.open_ipc(handle)
    with gpu.record() as log, dev.open_ipc(handle) as buffer:
        assert contents(buffer) == [0, 1, 2, 3]
    assert (log.counts["ipcOpenMemHandle"], log.counts["ipcCloseMemHandle"]) == (1, 1)
    there(peer.release)


def stand_in_driver(open_by_runtime):
    """libcuda as ctypes sees it, with the signature that cuda.h gives."""

    class Handle(ctypes.Structure):
        _fields_ = [("reserved", ctypes.c_ubyte * 64)]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), Handle, ctypes.c_uint)
    def open_handle(pointer, handle, flags):
        pointer[0] = open_by_runtime(bytes(handle), flags)
        return 0

    class Driver:
        cuIpcOpenMemHandle_v2 = ctypes.cast(open_handle, ctypes.CFUNCTYPE(ctypes.c_int))

    return Driver


@on_cuda
def test_a_handle_opens_though_cupy_refuses_its_high_bytes(dev, there, monkeypatch):
    """As cupy-cuda12x 14.3.0 does."""

    def overflow(handle):
        raise OverflowError("value too large to convert to char")

    handle, runtime = there(peer.export, "cuda", numbers(4)), xp_of(dev).cuda.runtime
    with monkeypatch.context() as patch:
        if not REAL_GPU:
            driver = stand_in_driver(runtime.ipcOpenMemHandle)
            patch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
        patch.setattr(runtime, "ipcOpenMemHandle", overflow)
        buffer = dev.open_ipc(handle)
    with buffer:
        assert contents(buffer) == [0, 1, 2, 3]
    there(peer.release)


FORK = """
import os, vppacc as vpp
device = vpp.get_device("cpu")
kept = device.upload(b"kept")
device.upload(b"idle")
handle = kept.export_ipc()
if not os.fork():
    try:
        kept.to_numpy()
    except vpp.UsageError as error:
        print(error)
    del kept
    mine = [device.upload(b"mine") for _ in range(4)]
    print(device.open_ipc(handle).to_numpy().tobytes(), flush=True)
    os._exit(0)
os.wait()
print(device.open_ipc(handle).to_numpy().tobytes(), device.allocate(4).to_numpy().tobytes())
"""


def test_a_forked_child_leaves_its_parents_memory_and_handles_alone():
    refusal, *seen = run_python("-c", FORK).stdout.splitlines()
    assert "export_ipc" in refusal
    assert seen == ["b'kept'", "b'kept' b'idle'"]

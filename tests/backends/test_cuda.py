"""How the CUDA back end uses CUDA."""

import numpy as np
import pytest

import vppacc as vpp
from vppacc._backends.interface import Space

cupy = pytest.importorskip("cupy")
runtime = cupy.cuda.runtime


@pytest.fixture
def rig(rig_of):
    return rig_of("cuda")


def test_host_memory_is_pinned(rig):
    assert rig.backend.is_pinned(rig.allocate(Space.HOST) + 17)


def test_a_stream_is_cupys_inside_its_block_and_does_not_block(rig):
    with rig.backend.create_stream() as stream:
        current = cupy.cuda.get_current_stream()
    assert (current.ptr, current.is_non_blocking) == (stream.ptr, True)
    assert cupy.cuda.get_current_stream().ptr == 0


def test_a_device_array_is_borrowed_without_a_copy(rig):
    array = cupy.empty(8, np.int32)
    borrowed, written = rig.backend.borrow(array)
    written.synchronize()
    assert rig.backend.address(borrowed) == array.data.ptr


def test_events_are_reused_and_do_not_spin(rig, gpu):
    stream = rig.backend.create_stream()
    stream.synchronize()
    with gpu.record() as log:
        for _ in range(50):
            stream.synchronize()
    assert not log.counts["eventCreateWithFlags"]
    assert gpu.engine.events[stream.record()._handle].flags & runtime.eventBlockingSync


def test_a_second_gpu_leaves_the_callers_device_current(rig_of, gpu):
    rig = rig_of("cuda:1")
    before = gpu.memory_used(0), gpu.memory_used(1)
    block = rig.device()
    with rig.backend.create_stream() as stream:
        assert runtime.getDevice() == 1
    stream.synchronize()
    assert (runtime.getDevice(), block.device.id) == (0, 1)
    assert gpu.memory_used(0) == before[0]
    assert gpu.memory_used(1) > before[1]
    assert rig.backend.borrow(cupy.empty(1)) is None


def test_cupys_idle_memory_is_freed_before_an_allocation_fails(rig, gpu):
    cupy.empty(1 << 20, np.uint8)
    gpu.limit_memory(0)
    assert rig.allocate(Space.DEVICE)


def test_a_refused_call_is_a_device_error_and_the_device_goes_on(rig, gpu):
    stream = rig.backend.create_stream()
    gpu.fail("eventRecord")
    with pytest.raises(vpp.DeviceError, match="cuda:0"):
        stream.record()
    rig.backend.check()
    stream.synchronize()

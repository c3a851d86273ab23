from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cupy
import pytest
from cupy.cuda import Device, Event, runtime

from tests.fakegpu.tests.rig import (
    COPY,
    SIZE,
    address,
    copy,
    device_bytes,
    fails_with,
    launch,
    new_stream,
    pinned_bytes,
)


def things_on(index):
    with Device(index):
        return SimpleNamespace(
            a=device_bytes(), b=device_bytes(), stream=new_stream(), event=Event()
        )


@pytest.fixture
def first(gpu):
    yield (things := things_on(0))
    gpu.reset()  # on a lost device, destructors would raise
    del things


@pytest.fixture
def second(gpu):
    yield (things := things_on(1))
    gpu.reset()
    del things


def test_the_current_device_is_per_thread():
    with Device(1), ThreadPoolExecutor(1) as pool:
        assert (runtime.getDevice(), pool.submit(runtime.getDevice).result()) == (1, 0)


def test_memory_belongs_to_a_device(gpu):
    before = gpu.memory_used(1)
    with Device(1):
        a = device_bytes()
    assert runtime.pointerGetAttributes(address(a)).device == 1
    assert gpu.memory_used(1) == before + SIZE


def test_a_launch_needs_the_device_of_its_stream(second):
    with fails_with("InvalidResourceHandle"):
        launch(second.a, second.b, second.stream)


def test_a_launch_needs_the_device_of_its_module(second):
    loaded_on_first = COPY.kernel
    with Device(1), fails_with("InvalidResourceHandle"):
        loaded_on_first((1,), (1,), (second.a, second.b), stream=second.stream)


def test_a_kernel_faults_on_the_other_devices_memory(first, second):
    launch(first.a, second.a, first.stream)
    with fails_with("IllegalAddress"):
        first.stream.synchronize()


def test_an_event_serves_one_device(first, second):
    with fails_with("InvalidResourceHandle"):
        runtime.eventRecord(first.event.ptr, second.stream.ptr)
    with fails_with("InvalidResourceHandle"):
        runtime.eventElapsedTime(first.event.ptr, second.event.ptr)


def test_what_cuda_allows_across_devices(first, second):
    host = pinned_bytes(7)
    copy(second.a, host, second.stream)
    with Device(1):
        launch(second.b, second.a, second.stream)
    second.event.record(second.stream)
    first.stream.wait_event(second.event)
    copy(first.a, second.b, first.stream)
    runtime.memcpyPeerAsync(address(second.a), 1, address(first.a), 0, SIZE, first.stream.ptr)
    second.event.synchronize()
    result = pinned_bytes()
    copy(result, second.a, first.stream)
    first.stream.synchronize()
    assert (result == 7).all()


def test_synchronising_one_device_leaves_the_other(first, second):
    host = pinned_bytes()
    copy(host, second.a, second.stream)
    runtime.deviceSynchronize()
    assert (host == 0).all()


def test_a_kernel_fault_is_sticky_on_its_device_alone(first, second):
    launch(first.a, first.b, first.stream, threads=SIZE + 1)
    first.event.record(first.stream)
    for call in (
        first.event.synchronize,
        first.stream.synchronize,
        runtime.deviceSynchronize,
        runtime.eventCreate,
        lambda: runtime.malloc(1),
        lambda: runtime.free(address(first.a)),
        lambda: copy(first.a, first.b, first.stream),
    ):
        with fails_with("IllegalAddress"):
            call()
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="IllegalAddress"):
        launch(first.a, first.b, first.stream)
    assert runtime.eventQuery(first.event.ptr) == runtime.streamQuery(first.stream.ptr) == 700
    assert not first.event.done and not first.stream.done
    second.stream.synchronize()


def test_a_deadlocked_kernel_faults(first):
    body = "if (threadIdx.x) __syncthreads(); else __syncwarp();"
    cupy.RawKernel(f'extern "C" __global__ void k() {{ {body} }}', "k")((1,), (32,), ())
    with fails_with("LaunchFailure"):
        runtime.deviceSynchronize()


def test_a_fault_that_nobody_waits_for_is_reported(gpu, first):
    launch(first.a, first.b, first.stream, threads=SIZE + 1)
    [problem] = gpu.take_problems()
    assert problem.startswith("unseen fault")


def test_an_empty_grid_is_refused(first):
    with fails_with("InvalidValue"):
        cupy.cuda.driver.launchKernel(COPY.kernel.ptr, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0)


def test_a_one_off_failure_hits_only_the_nth_call(gpu, first):
    gpu.fail("memcpyAsync", 2)
    copy(first.a, first.b, first.stream)
    with fails_with("Unknown"):
        copy(first.a, first.b, first.stream)
    copy(first.a, first.b, first.stream)


def test_a_sticky_failure_loses_the_device_of_the_call(gpu, first, second):
    gpu.fail("memcpyAsync", sticky=True, status=719)
    with fails_with("LaunchFailure"):
        copy(second.a, second.b, second.stream)
    with fails_with("LaunchFailure"):
        second.stream.synchronize()
    first.stream.synchronize()


def test_a_misspelt_function_cannot_be_failed(gpu):
    with pytest.raises(ValueError, match="cudaMalloc"):
        gpu.fail("cudaMalloc")


def test_a_shrunk_device_runs_out(gpu):
    gpu.limit_memory(1000)
    ptr = runtime.malloc(600)
    assert runtime.memGetInfo()[0] == 400
    with fails_with("MemoryAllocation"):
        runtime.malloc(600)
    runtime.free(ptr)
    runtime.free(runtime.malloc(600))

import gc
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import cupyx
import numpy as np
import pytest
from cupy.cuda import Event, Stream, driver, runtime

from tests.fakegpu import Driver, Runtime

HERE = Path(__file__).parent


def test_wrong_calls_are_rejected_by_the_real_wheel():
    with pytest.raises(TypeError, match="exactly 5 positional"):
        runtime.memcpyAsync(1, 2, 3, 4)
    with pytest.raises(TypeError, match="integer"):
        runtime.streamSynchronize(Stream())  # needs .ptr
    with pytest.raises(OverflowError):
        runtime.malloc(-1)


def test_parameter_names_match_the_wheel():
    for module, stand_in in ((runtime, Runtime), (driver, Driver)):
        for name, method in inspect.getmembers(stand_in):
            if not name.startswith("_") and hasattr(module, name):
                declared = getattr(module, name).__doc__.split("(")[1].split(")")[0]
                real = re.findall(r"(\w+)(?:=\w+)?(?:, |$)", declared)
                assert real == list(inspect.signature(method).parameters)[1:], name


def test_errors_cross_the_c_boundary():
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, "u1")
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidDevice"):
        cupy.cuda.Device(2).use()
    a = cupy.empty(4)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.memcpyAsync(a.data.ptr, a.data.ptr, 8, runtime.memcpyHostToDevice, 0)


def test_unmodelled_calls_fail_loudly():
    with pytest.raises(runtime.CUDARuntimeError, match=r"InsufficientDriver|NoDevice"):
        Stream().begin_capture()


def test_query_and_timing():
    stream, start, end = Stream(non_blocking=True), Event(), Event()
    a = cupy.empty(64, "u1")
    start.record(stream)
    runtime.memsetAsync(a.data.ptr, 7, 64, stream.ptr)
    end.record(stream)
    with pytest.raises(runtime.CUDARuntimeError, match="NotReady"):
        cupy.cuda.get_elapsed_time(start, end)
    assert (end.done, end.done, stream.done) == (False, True, True)
    assert cupy.cuda.get_elapsed_time(start, end) > 0
    assert (a[8:16].get() == 7).all()


def test_default_stream_orders_with_blocking_streams():
    with Stream():
        a = cupy.full(8, 3, "u1")
    assert (a.get() == 3).all()


def test_host_function_runs_without_another_cuda_call():
    stream, host, done = Stream(non_blocking=True), cupyx.zeros_pinned(4, "u1"), threading.Event()
    with stream:
        a = cupy.full(4, 3, "u1")
        a.get(out=host, blocking=False)
    stream.launch_host_func(lambda _: done.set(), None)
    assert done.wait(5) and (host == 3).all()


def test_a_blocked_host_function_holds_up_only_its_stream():
    held, free, gate = Stream(non_blocking=True), Stream(non_blocking=True), threading.Event()
    held.launch_host_func(lambda _: gate.wait(), None)
    after = held.record()
    free.synchronize()
    assert (after.done, after.done) == (False, False)
    gate.set()
    after.synchronize()
    assert after.done


def test_finalisers_that_call_cuda_may_fire_anywhere(gpu):
    class Owner:
        def __init__(self):
            self.ptr, self.cycle = runtime.malloc(64), self
            runtime.memsetAsync(self.ptr, 0, 64, stream.ptr)

        def __del__(self):
            stream.synchronize()
            runtime.free(self.ptr)

    def churn(_):
        for _ in range(100):
            Owner()
            stream.record().synchronize()

    gc.collect()
    stream, used, thresholds = Stream(non_blocking=True), gpu.memory_used(), gc.get_threshold()
    gc.set_threshold(3)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(churn, range(3)))
        assert gc.get_threshold()[0] == 3
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert gpu.memory_used() == used


def test_dlpack_orders_the_consumer_after_the_producer():
    with Stream(non_blocking=True) as producer:
        a = cupy.full(8, 3, "u1")
        consumer = Stream(non_blocking=True)
        capsule = a.__dlpack__(stream=consumer.ptr)
    with consumer:
        assert (cupy.from_dlpack(capsule).get() == 3).all()
    assert producer.done


def test_many_host_threads():
    def job(i: int) -> bool:
        with Stream(non_blocking=True) as stream:
            a = cupy.asarray(np.full(100, i, "f4"))
            stream.launch_host_func(lambda _: None, None)
            return bool(((a * 2).get() == 2 * i).all())

    assert job(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, range(200)))


def test_device_compile_errors_are_real():
    source = 'extern "C" __global__ void k(float* a) { __shared__ float s[99999]; %s }'
    with pytest.raises(cupy.cuda.compiler.CompileException, match="too much shared"):
        cupy.RawKernel(source % "s[threadIdx.x] = *a; __syncthreads(); *a = s[9];", "k").compile()


def test_compaction_with_ballot_shuffle_and_atomics():
    host = np.random.default_rng(0).normal(size=5001).astype("f4")
    out, total = cupy.empty(5001, "f4"), cupy.zeros(1, "i4")
    kernel = cupy.RawKernel((HERE / "compact.cu").read_text(), "compact")
    kernel((20,), (256,), (cupy.asarray(host), out, total, np.int32(5001)))
    assert sorted(out[: total.item()].get()) == sorted(host[host > 0])


def test_raw_module_with_template_and_dynamic_shared_memory():
    source = """template <class T> __global__ void flip(T* a) {
      extern __shared__ T s[];
      s[threadIdx.x] = a[threadIdx.x];
      __syncthreads();
      a[threadIdx.x] = s[blockDim.x - 1 - threadIdx.x];
    }"""
    flip = cupy.RawModule(code=source, name_expressions=["flip<int>"]).get_function("flip<int>")
    a = cupy.asarray(np.arange(100, dtype="i4"))
    flip((1,), (100,), (a,), shared_mem=400)
    assert a.get().tolist() == list(range(99, -1, -1))

"""Each of the runtime's waits is needed. `make mutants` takes them out one by one.

A single iteration leaves no other thread a reason to wait first, which would hide a missing wait.
The tests use copies for kernels, so that there is nothing to compile.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import (
    PATIENCE_S,
    Caller,
    copy,
    filled,
    identity,
    nothing,
    pools,
    run,
    run_once,
    unseen,
)

cupy = pytest.importorskip("cupy")


@pytest.fixture
def acc():
    with Caller("cuda", ncu=1) as accelerator:
        yield accelerator


@pytest.fixture
def values():
    """Unlike anything that an earlier test left in memory."""
    return np.random.default_rng().integers(1 << 31, size=2000, dtype=np.int32)


def occupy_the_unit(dispatch):
    """Returns the event that frees it."""
    started, release = threading.Event(), threading.Event()
    dispatch(lambda: started.set() or release.wait(PATIENCE_S))
    started.wait(PATIENCE_S)
    return release


def test_upload_kernel_download_and_receive_follow_each_other(acc, values):
    src, dst = pools(acc)

    def send():
        acc.compute(copy, filled(acc, src, values), acc.alloc_buf(dst, len(values)))

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst).copy()), values)


def test_a_job_follows_the_reading_of_its_file_and_the_write_follows_the_job(acc, values, tmp_path):
    src, dst = pools(acc, file_mode=vpp.h2c)
    source, target = tmp_path / "source", tmp_path / "target"

    def send():
        data = acc.file_buf(src, source)
        acc.compute(copy, data, acc.file_buf(dst, target, len(data)))

    for turn in range(4):  # a reader may be quick enough once
        np.tile(values + turn, 250).tofile(source)
        run_once(acc, send)
        assert np.array_equal(np.fromfile(target, np.uint8), np.fromfile(source, np.uint8))


@pytest.mark.parametrize("count", [1, 2000])
def test_a_sync_ends_when_its_data_is_on_the_host(acc, values, count):
    src, dst = pools(acc)
    seen = []

    def send():
        out = acc.alloc_buf(dst, count)
        acc.custom_sync_outputs(lambda: acc.sync_output(out).result() or seen.extend(out.host))
        acc.compute(copy, filled(acc, src, values[:count]), out)

    run_once(acc, send)
    assert np.array_equal(seen, values[:count])


@pytest.mark.parametrize("receiver", ["receive_all", "receive_one_in_order"])
def test_a_receiver_waits_for_a_download_that_is_too_long_for_the_unit(acc, values, receiver):
    src, dst = pools(acc)
    values, seen = np.tile(values, 50), []

    def send(_):
        acc.compute(copy, filled(acc, src, values), acc.alloc_buf(dst, len(values)))

    acc.send_each([0], send)
    getattr(acc, receiver)(lambda: seen.append(acc.get_buf(dst).copy()))
    acc.join()
    assert np.array_equal(seen, [values])


def test_a_callback_waits_for_a_small_output_whose_job_ended_before_its_send_body(acc, values):
    src, dst = pools(acc)

    def send():
        out = acc.alloc_buf(dst, 9)
        acc.custom_sync_outputs(lambda: acc.sync_output(out))
        acc.compute(copy, filled(acc, src, values[:9]), out).result()

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst)), values[:9])


def test_a_resident_buffer_and_a_result_arrive_before_they_are_used(acc, values):
    assert np.array_equal(acc.submit(identity, acc.resident_buf(values)).result(), values)


def test_a_job_follows_the_stream_that_writes_a_borrowed_array(acc, values):
    src, dst = pools(acc)
    original, array = cupy.asarray(values), cupy.empty(len(values), np.int32)
    cupy.cuda.Device().synchronize()
    theirs = cupy.cuda.Stream(non_blocking=True)

    def send():
        with theirs:
            copy(original, array)
            borrowed = acc.user_buf(src, array)
        acc.compute(copy, borrowed, acc.alloc_buf(dst, len(values)))

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst)), values)


def test_states_have_their_device_work_finished(values):
    class Loaded(Caller):
        def setup(self):
            return table.copy()

    table = cupy.asarray(values)
    cupy.cuda.Device().synchronize()
    with Loaded("cuda", ncu=1) as acc:
        assert np.array_equal(acc.states()[0].get(), values)


def test_a_kernel_that_raises_leaves_no_work_on_its_buffers(acc, values, gpu):
    src, dst = pools(acc)

    def copy_and_raise(source, target):
        copy(source, target)
        raise KeyError

    def send():
        acc.compute(copy_and_raise, filled(acc, src, values), acc.alloc_buf(dst, len(values)))

    with gpu.record() as log, pytest.raises(KeyError):
        run_once(acc, send)
    assert not unseen(log)


def test_a_refused_copy_leaves_none_of_those_before_it_running(acc, values, gpu):
    first, second = pools(acc, vpp.input, vpp.input)

    def send():
        acc.compute(nothing, filled(acc, first, values), filled(acc, second, values))

    gpu.fail("memcpyAsync", nth=2)
    with gpu.record() as log, pytest.raises(vpp.DeviceError):
        run_once(acc, send)
    assert not unseen(log)


def test_a_cancelled_iteration_keeps_its_memory_until_its_upload_has_ended(acc, values, gpu):
    [src] = pools(acc, vpp.input)

    def send(_):
        release = occupy_the_unit(acc.compute)
        acc.compute(nothing, filled(acc, src, values))
        acc.cancel()
        release.set()

    with gpu.record() as log:
        assert run(acc, [0], send) == []
    assert not unseen(log)


def test_a_cancelled_call_keeps_its_memory_until_its_upload_has_ended(acc, values, gpu):
    with gpu.record() as log:
        release = occupy_the_unit(acc.submit)
        call = acc.submit(nothing, values)
        while not log.uploads:
            time.sleep(0.001)
        assert call.cancel()
        release.set()
        acc.close()
    assert not unseen(log)


@pytest.mark.parametrize("form", ["run", "submit", "map", "submit after states"])
def test_jobs_follow_what_their_caller_has_queued(acc, values, form):
    table, filling = cupy.zeros_like(cupy.asarray(values)), cupy.asarray(values)
    if form in ("map", "submit after states"):
        acc.submit(nothing).result()
    if form == "submit after states":
        acc.states()
    table[...] = filling
    if form == "run":
        jobs = []
        run(acc, [table.copy], lambda read: jobs.append(acc.compute(read)))
        result = jobs[0].result()
    else:
        result = next(acc.map([table.copy])) if form == "map" else acc.submit(table.copy).result()
    assert np.array_equal(result, values)


def test_a_resident_buffer_follows_the_copy_that_fills_its_source(values):
    with Caller("emu") as acc:
        for batch in values.reshape(20, -1):  # emu runs some copies early
            source = acc.device.upload(batch, stream=acc.device.create_stream())
            assert np.array_equal(acc.resident_buf(source).host, batch)


@pytest.mark.parametrize("form", ["map read later", "another thread", "setup"])
def test_the_callers_work_is_followed_from_wherever_it_asked(values, form):
    class Reader(Caller):
        def setup(self):
            return table.copy() if form == "setup" else None

    def fill_and_ask():
        with cupy.cuda.Stream(non_blocking=True):
            table[...] = filling
            if form == "map read later":
                return acc.map([table.copy])
            return acc.states() if form == "setup" else [acc.submit(table.copy).result()]

    table, filling = cupy.zeros_like(cupy.asarray(values)), cupy.asarray(values)
    cupy.cuda.Device().synchronize()
    with Reader("cuda", ncu=1) as acc, ThreadPoolExecutor(1) as other:
        if form != "setup":
            acc.submit(nothing).result()
        [result] = other.submit(fill_and_ask).result()
    assert np.array_equal(cupy.asnumpy(result), values)

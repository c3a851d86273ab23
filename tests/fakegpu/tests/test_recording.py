import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cupy.cuda import Stream, runtime

from tests.fakegpu import engine
from tests.fakegpu.tests.rig import copy, device_bytes, launch, new_stream, pinned_bytes


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


def test_a_pipeline_is_counted_and_seen_to_overlap(gpu):
    slots = [(pinned_bytes(), device_bytes(), device_bytes()) for _ in range(3)]
    up, work, down = new_stream(), new_stream(), new_stream()
    with gpu.record() as log:
        for host, a, b in slots:
            copy(a, host, up)
            work.wait_event(up.record())
            launch(b, a, work)
            down.wait_event(work.record())
            copy(host, b, down)
        down.synchronize()
    assert (log.counts["memcpyAsync"], log.counts["launchKernel"]) == (6, 3)
    assert not log.stalls
    kernel = log.kernels[1]
    assert log.ordered(log.uploads[1], kernel) and log.ordered(kernel, log.downloads[1])
    assert log.concurrent(kernel, log.uploads[2]) and log.concurrent(kernel, log.downloads[0])
    assert not log.concurrent(log.downloads[2], log.uploads[0])


@pytest.mark.parametrize(
    ("stall", "action"),
    [
        ("device_syncs", lambda a, stream: runtime.deviceSynchronize()),
        ("device_syncs", lambda a, stream: runtime.free(0)),
        ("allocations", lambda a, stream: runtime.malloc(0)),
        ("allocations", lambda a, stream: runtime.hostAlloc(0, 0)),
        ("default_stream_work", lambda a, stream: Stream.null.record()),
        ("pageable_copies", lambda a, stream: copy(a, np.zeros(8, "u1"), stream)),
        ("pageable_copies", lambda a, stream: a.get(stream)),
    ],
)
def test_each_stall_is_listed(gpu, stall, action):
    a, stream = device_bytes(), new_stream()
    with gpu.record() as log:
        action(a, stream)
    assert len(log.stalls) == 1 and log.stalls == getattr(log, stall)


@pytest.mark.parametrize(
    ("waiter", "orders"),
    [("stream", {"streams", "thread", "host"}), ("self", {"thread", "host"}), ("other", {"host"})],
)
def test_the_log_tells_who_waited(gpu, waiter, orders):
    host, a, b = pinned_bytes(), device_bytes(), device_bytes()
    up, work = new_stream(), new_stream()
    with gpu.record() as log:
        copy(a, host, up)
        uploaded = up.record()
        on_another_thread(uploaded.synchronize)
        if waiter == "stream":
            work.wait_event(uploaded)
        elif waiter == "self":
            uploaded.synchronize()
        launch(b, a, work)
    gpu.wait_all()
    [upload], [kernel] = log.uploads, log.kernels
    assert {by for by in ("streams", "thread", "host") if log.ordered(upload, kernel, by)} == orders
    assert log.hand_offs() == ([(upload, kernel)] if waiter == "other" else [])
    assert log.waited(threading.current_thread(), upload) == (waiter == "self")


def test_a_wait_that_comes_too_late_hides_no_race(gpu):
    host, a, b = pinned_bytes(), device_bytes(), device_bytes()
    up, work, busy = new_stream(), new_stream(), new_stream()
    spare = device_bytes()
    copy(a, host, up)
    launch(b, a, work)
    on_another_thread(up.synchronize)
    for _ in range(200):
        copy(spare, host, busy)
        busy.synchronize()
    [problem] = gpu.take_problems()
    assert problem.startswith("race: kernel copy")


@pytest.mark.parametrize("habit", ["waits", "never waits", "makes new streams"])
def test_memory_stays_flat_when_nothing_records(gpu, monkeypatch, habit):
    monkeypatch.setattr(engine, "QUEUE_DEPTH", 16)
    host, a, b, stream = pinned_bytes(), device_bytes(), device_bytes(), new_stream()
    copy(b, host, new_stream())  # never waited for

    def blocks_after(count):
        for _ in range(count):
            used = new_stream() if habit == "makes new streams" else stream
            copy(a, host, used)
            if habit != "never waits":
                used.record().synchronize()
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(300)
    assert blocks_after(1500) - warm < 500

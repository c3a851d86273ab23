"""Threads that hand work and memory to each other, as the runtime's do."""

import queue
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from tests.fakegpu.tests.rig import copy, device_bytes, launch, new_stream, pinned_bytes

COUNT = 200


def run_pipeline(depth, wait_for_upload=True):
    """Return what arrives when each stage waits on the host, then passes its buffers on."""
    free = deque((pinned_bytes(), device_bytes(), device_bytes()) for _ in range(depth))
    places, jobs, results = threading.Semaphore(depth), queue.SimpleQueue(), queue.SimpleQueue()
    up, work, down = new_stream(), new_stream(), new_stream()

    def send():
        for stamp in range(COUNT):
            places.acquire()
            host, a, _ = slot = free.pop()
            host[:] = stamp
            copy(a, host, up)
            jobs.put((slot, up.record()))

    def compute():
        for _ in range(COUNT):
            slot, uploaded = jobs.get()
            if wait_for_upload:
                uploaded.synchronize()
            launch(slot[2], slot[1], work)
            work.record().synchronize()
            results.put(slot)

    def receive():
        for _ in range(COUNT):
            host, _, b = slot = results.get()
            copy(host, b, down)
            down.record().synchronize()
            yield int(host[0])
            free.append(slot)
            places.release()

    with ThreadPoolExecutor(2) as pool:
        pool.submit(send)
        pool.submit(compute)
        return list(receive())


def test_hand_overs_between_threads_are_not_reported(gpu):
    assert run_pipeline(depth=4) == list(range(COUNT))
    assert not gpu.take_problems()


def test_depth_one_exposes_a_threads_missing_wait(gpu):
    assert run_pipeline(depth=1, wait_for_upload=False) != list(range(COUNT))
    assert any("race" in problem for problem in gpu.take_problems())

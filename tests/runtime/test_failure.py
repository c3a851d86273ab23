"""Rules for failures and cancels that random schedules do not reach, such as blocked bodies."""

import concurrent.futures
import contextlib
import gc
import itertools
import os
import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests import faults
from tests.faults import Planted
from vppacc._runtime import run as run_module


class Caller(vpp.VPP_ACC):
    def kernel(self, *buffers, then=lambda: None):
        return then()


def fail():
    raise Planted


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(run_module, "GRACE_S", 0.05)


@pytest.fixture
def gate():
    """What a body blocks on. The threads that were abandoned end with the test."""
    before = faults.our_threads()
    event = threading.Event()
    yield event
    event.set()
    for thread in faults.our_threads() - before:
        thread.join()


def test_the_earliest_failure_wins_though_it_comes_last(device):
    later_failed = threading.Event()

    def slow():
        later_failed.wait()
        raise Planted("early")

    def quick():
        raise Planted("late")

    def send(then):
        future = acc.compute(then=then)
        if then is quick:
            future.add_done_callback(lambda _: later_failed.set())

    with Caller(device, ncu=2) as acc:
        acc.send_each([slow, quick], send)
        acc.receive_all()
        with pytest.raises(Planted, match="early") as caught:
            acc.join()
    assert caught.value.__notes__ == ["Raised in the kernel stage of iteration 0 of Caller."]


@pytest.mark.parametrize("stage", ["send", "kernel", "sync", "receive"])
def test_a_failure_with_every_place_taken_ends_an_endless_run(device, stage):
    full = threading.Event()

    def visit(where, index):
        if (where, index) == ("send", 3):
            full.set()
        if where == stage and index == (3 if stage == "send" else 0):
            full.wait()
            raise Planted

    def send(index):
        acc.set_handle(index)
        acc.custom_sync_outputs(lambda: visit("sync", index))
        acc.compute(then=lambda: visit("kernel", index))
        visit("send", index)

    with Caller(device, depth=4) as acc:
        acc.send_each(itertools.count(), send)
        acc.receive_all(lambda: visit("receive", acc.get_handle()))
        with pytest.raises(Planted, match=f"the {stage} stage"):
            acc.join()


def test_an_error_in_the_last_receive_is_not_lost_by_close():
    for _ in range(200):
        with pytest.raises(Planted), Caller() as acc:
            acc.send_each([0], lambda _, acc=acc: acc.compute())
            acc.receive_all(fail)


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), StopIteration()], ids=repr)
def test_any_exception_of_a_body_reaches_join(error):
    def body(_):
        raise error

    with Caller() as acc:
        acc.send_each([0], body)
        acc.receive_all()
        with pytest.raises(type(error)) as caught:
            acc.join()
    assert caught.value is error


def test_a_failure_of_the_items_is_the_send_stages():
    def items():
        yield from (0, 1)
        raise Planted

    received = []
    with Caller() as acc:
        acc.send_each(items(), lambda _: acc.compute())
        acc.receive_all(lambda: received.append(1))
        with pytest.raises(Planted, match="send stage of iteration 2"):
            acc.join()
    assert len(received) == 2


def test_a_kernels_failure_ends_the_run_though_the_body_catches_it(device):
    def send(_):
        with contextlib.suppress(Planted):
            acc.compute(then=fail).result()

    with Caller(device) as acc:
        acc.send_each(itertools.count(), send)
        acc.receive_all()
        with pytest.raises(Planted, match="kernel stage of iteration 0"):
            acc.join()


def test_a_failed_setup_is_tried_again_by_the_next_run(device):
    class Fragile(Caller):
        attempts = 0

        def setup(self):
            self.attempts += 1
            return fail() if self.attempts == 1 else "ready"

    with Fragile(device, ncu=1) as acc:
        for outcome in (pytest.raises(Planted), contextlib.nullcontext()):
            acc.send_each([0], lambda _: acc.compute())
            acc.receive_all()
            with outcome:
                acc.join()
        assert acc.states() == ["ready"]


@pytest.mark.parametrize("stage", ["send", "kernel", "receive"])
def test_buffers_return_when_the_exception_is_dropped_with_no_collector(device, stage):
    def send(_):
        acc.compute(acc.alloc_buf(pool, 1000), then=fail if stage == "kernel" else int)
        if stage == "send":
            fail()

    def receive():
        array = acc.get_buf(pool)
        raise Planted(len(array))

    with Caller(device) as acc:
        gc.collect()
        before = faults.bytes_in_use(acc.devices)
        pool = acc.create_bufpool(vpp.output)
        gc.disable()
        try:
            acc.send_each(range(5), send)
            acc.receive_all(receive)
            with contextlib.suppress(Planted):
                acc.join()
            assert faults.bytes_in_use(acc.devices) == before
        finally:
            gc.enable()


def test_an_exception_on_its_way_out_cancels_and_hears_of_the_runs_failure():
    failed = threading.Event()
    with pytest.raises(KeyError, match="had failed too, with Planted"), Caller() as acc:
        acc.send_each(
            [0], lambda _: acc.compute(then=fail).add_done_callback(lambda _: failed.set())
        )
        acc.receive_all()
        failed.wait()
        raise KeyError


def test_cancel_ends_the_futures_of_jobs_that_never_ran(device):
    futures, queued, started = [], threading.Event(), threading.Event()

    def first():
        started.set()
        queued.wait()
        return "ran"

    def send():
        futures.extend(acc.compute(then=then) for then in (first, fail, fail))
        started.wait()
        acc.cancel()
        queued.set()
        return True

    with Caller(device, ncu=1) as acc:
        acc.send_while(send)
        acc.receive_all(fail)
        acc.join()
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    assert futures[0].result() == "ran"
    assert futures[1].cancelled() and futures[2].cancelled()


def test_cancel_wakes_a_sender_that_waits_for_memory(device):
    asking = threading.Event()

    def send(index):
        if index:
            asking.set()
        acc.compute(acc.alloc_buf(pool, 1000))

    def receive():
        asking.wait()
        acc.cancel()

    with Caller(device, memory_limit=1500) as acc:
        pool = acc.create_bufpool(vpp.output)
        acc.send_each(itertools.count(), send)
        acc.receive_all(receive)
        acc.join()
        assert acc.stats().jobs == 1


def test_a_timeout_leaves_the_run_going(gate):
    received = []
    with Caller() as acc:
        acc.send_each(range(3), lambda _: acc.compute(then=gate.wait))
        acc.receive_all(lambda: received.append(1))
        with pytest.raises(TimeoutError):
            acc.join(timeout=0.01)
        gate.set()
        acc.join()
    assert len(received) == 3


def test_join_waits_for_a_running_kernel_beyond_the_grace(short_grace):
    started, ended = threading.Event(), threading.Event()

    def slow():
        started.set()
        time.sleep(0.3)
        ended.set()

    with Caller() as acc:
        acc.send_each([0], lambda _: acc.compute(then=slow))
        acc.receive_all()
        started.wait()
        acc.cancel()
        acc.join()
        assert ended.is_set()


def test_a_callback_that_waits_for_the_pipeline_is_not_taken_for_blocked(short_grace):
    received = []

    def send(index):
        if index:
            fail()
        acc.custom_sync_outputs(lambda: other.submit(then=lambda: time.sleep(0.3)).result())
        acc.compute()

    with Caller() as acc, Caller() as other:
        acc.send_each(range(2), send)
        acc.receive_all(lambda: received.append(1))
        with pytest.raises(Planted):
            acc.join()
    assert received == [1]


@pytest.mark.parametrize("stage", ["send", "sync", "receive"])
def test_a_blocked_body_is_abandoned_and_keeps_its_memory(device, stage, short_grace, gate):
    blocked, later = threading.Event(), concurrent.futures.Future()

    def block(array):
        array[:] = 7
        blocked.set()
        gate.wait()
        try:
            acc.set_handle(0) if stage == "send" else acc.get_handle()
        except vpp.UsageError as error:
            acc.cancel()  # must not touch the run that is going by now
            later.set_result((str(error), array.tolist()))

    def send(_):
        buffer = acc.alloc_buf(pool, 100)
        if stage == "send":
            block(buffer.host)
        if stage == "sync":
            acc.custom_sync_outputs(lambda: block(buffer.host))
        acc.compute(buffer)

    def fill(index):
        acc.alloc_buf(pool, 100)[:] = 9
        acc.compute()
        if index == 10:
            gate.set()
            later.result()

    with Caller(device) as acc:
        pool = acc.create_bufpool(vpp.output)
        acc.send_each(itertools.count(), send)
        acc.receive_all(lambda: block(acc.get_buf(pool)))
        blocked.wait()
        acc.cancel()
        acc.join()
        acc.send_each(range(20), fill)
        acc.receive_all()
        acc.join()
        assert acc.stats().iterations == 20
    message, kept = later.result()
    assert "blocked" in message
    assert kept == [7] * 100


def test_a_receiver_that_waits_for_the_failed_sender_does_not_hang(short_grace, gate):
    with Caller() as acc:
        acc.send_each(range(3), lambda index: fail() if index == 2 else acc.compute())
        acc.receive_all(gate.wait)
        with pytest.raises(Planted, match="receive stage of iteration 0 was blocked"):
            acc.join()


def test_a_pipe_that_nobody_reads_is_abandoned(device, short_grace, gate):
    reader, writer = os.pipe()
    futures = []

    def send(_):
        buffer = acc.alloc_buf(pool, 1 << 17)
        write = lambda: futures.append(acc.sync_output_to_file(buffer, writer, append=True))  # noqa: E731
        acc.custom_sync_outputs(write)
        acc.compute(buffer)

    with Caller(device) as acc:
        pool = acc.create_bufpool(vpp.output)
        acc.send_each(itertools.count(), send)
        acc.receive_all()
        os.read(reader, 1)
        acc.cancel()
        acc.join()
    assert futures and all(future.cancelled() for future in futures)
    os.close(reader)
    os.close(writer)


def test_join_with_nothing_to_receive_raises_and_leaves_the_run_going():
    received = []
    with Caller(depth=2) as acc:
        acc.send_each(range(5), lambda _: acc.compute())
        with pytest.raises(vpp.UsageError, match="receive_all"):
            acc.join()
        acc.receive_all(lambda: received.append(1))
    assert len(received) == 5


def test_close_with_nothing_to_receive_raises_and_still_releases():
    before = faults.our_threads()
    with pytest.raises(vpp.UsageError, match="receive_all"), Caller() as acc:
        acc.send_each(itertools.count(), lambda _: acc.compute())
    assert faults.our_threads() <= before


def test_two_runs_that_nothing_receives_do_not_wait_for_each_other():
    with Caller() as first, Caller() as second:
        for acc in (first, second):
            acc.send_each(itertools.count(), lambda _, acc=acc: acc.compute())
        for acc in (first, second):
            with pytest.raises(vpp.UsageError, match="Nothing receives"):
                acc.join()
            acc.cancel()


def test_join_with_nothing_sent_raises():
    with Caller() as acc:
        acc.receive_all()
        with pytest.raises(vpp.UsageError, match="send_while"):
            acc.join()
        acc.cancel()


def test_every_thread_that_joins_gets_the_failure(gate):
    with Caller() as acc, concurrent.futures.ThreadPoolExecutor(3) as pool:
        acc.send_each([0], lambda _: (gate.wait(), fail()))
        acc.receive_all()
        joins = [pool.submit(acc.join) for _ in range(3)]
        while acc._VPP_ACC__core.run.joiners < 3:
            time.sleep(0.001)
        gate.set()
        assert [type(join.exception()) for join in joins] == [Planted] * 3


def test_an_accelerator_that_is_dropped_ends_its_threads():
    before = faults.our_threads()
    acc = Caller()
    acc.send_each(range(3), lambda _, acc=acc: acc.compute())
    acc.receive_all()
    acc.join()
    assert acc.submit(np.zeros(3), then=lambda: 1).result() == 1
    threads = faults.our_threads() - before
    del acc
    for thread in threads:
        thread.join(10)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_when_the_card_is_full_the_sender_waits_for_earlier_iterations(gpu):
    received = []
    with Caller("cuda", depth=8) as acc:
        acc.device._device_cache.trim()
        gpu.limit_memory(3 << 20)
        pool = acc.create_bufpool(vpp.remote)
        acc.send_each(range(12), lambda _: acc.compute(acc.alloc_buf(pool, 1 << 20)))
        acc.receive_all(lambda: received.append(time.sleep(0.005)))
        acc.join()
        assert len(received) == 12
        acc.send_each([0], lambda _: acc.compute(acc.alloc_buf(pool, 4 << 20)))
        acc.receive_all()
        with pytest.raises(vpp.OutOfMemory):
            acc.join()


def test_a_size_that_cannot_be_had_is_refused_and_spoils_no_later_run(device):
    with Caller(device) as acc:
        pool = acc.create_bufpool(vpp.input)
        for size, outcome in (
            (1 << 45, pytest.raises(vpp.OutOfMemory)),
            (9, contextlib.nullcontext()),
        ):
            acc.send_each([size], lambda size: acc.compute(acc.alloc_buf(pool, size)))
            acc.receive_all()
            with outcome:
                acc.join()
        assert acc.stats().jobs == 1

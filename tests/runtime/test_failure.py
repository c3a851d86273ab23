"""Rules for failures and cancels that random schedules do not reach."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import itertools
import threading
import time

import pytest

import vppacc as vpp
from tests import faults
from tests.faults import Planted


class Caller(vpp.VPP_ACC):
    def kernel(self, *buffers, then=lambda: None):
        return then()


def fail():
    raise Planted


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


def test_a_full_card_refuses_only_what_can_never_fit(gpu):
    received = []
    with Caller("cuda", depth=8) as acc:
        acc.device.trim()
        gpu.limit_memory(3 << 20)
        too_much = gpu.memory_used() + (4 << 20)  # even if what earlier tests left is freed
        pool = acc.create_bufpool(vpp.remote)
        acc.send_each(range(12), lambda _: acc.compute(acc.alloc_buf(pool, 1 << 20)))
        acc.receive_all(lambda: received.append(time.sleep(0.005)))
        acc.join()
        assert len(received) == 12
        acc.send_each([0], lambda _: acc.compute(acc.alloc_buf(pool, too_much)))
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


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 7


class Empty(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [Frozen, Empty])
@pytest.mark.parametrize("stage", ["send", "kernel", "receive"])
def test_an_exception_that_is_frozen_or_false_arrives_with_its_note(kind, stage):
    def visit(place):
        if place == stage:
            raise kind

    with Caller() as acc:
        acc.send_each(
            ["send"], lambda _: (visit("send"), acc.compute(then=lambda: visit("kernel")))
        )
        acc.receive_all(lambda: visit("receive"))
        with pytest.raises(kind, match=f"{stage} stage"):
            acc.join()
        stage = "kernel"
        with pytest.raises(kind):
            acc.submit(then=lambda: visit("kernel")).result()

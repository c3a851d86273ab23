"""Sending, receiving and joining."""

import asyncio
import concurrent.futures
import itertools
import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import (
    GLANCE_S,
    PATIENCE_S,
    Caller,
    filled,
    identity,
    increment,
    nothing,
    numbers,
    pools,
    run,
    run_once,
)


def send_handle(acc):
    def send(item):
        acc.set_handle(item)
        acc.compute(nothing)

    return send


@pytest.mark.parametrize("truth", [bool, np.bool_])
def test_the_iteration_that_returns_false_still_counts(acc, truth):
    todo, received = [1, 2, 3], []

    def send():
        send_handle(acc)(todo.pop(0))
        return truth(len(todo))

    acc.receive_all(lambda: received.append(acc.get_handle()))
    acc.send_while(send)
    acc.join()
    assert received == [1, 2, 3]


@pytest.mark.parametrize("result", [None, 0, 1, [], "yes", np.array([True])], ids=repr)
def test_a_send_body_must_return_a_bool(result):
    with Caller() as acc:
        acc.send_while(lambda: result)
        acc.receive_all()
        with pytest.raises(vpp.UsageError, match=r"True.*False"):
            acc.join()


def test_the_calls_return_at_once_and_each_body_has_its_own_thread(acc):
    returned, threads = threading.Event(), []

    def send(_):
        assert returned.wait(PATIENCE_S)
        acc.set_handle(threading.get_ident())
        acc.compute(nothing)

    acc.send_each(range(5), send)
    acc.receive_all(lambda: threads.append((acc.get_handle(), threading.get_ident())))
    returned.set()
    acc.join()
    [(sender, receiver)] = set(threads)
    assert len({sender, receiver, threading.get_ident()}) == 3


def test_send_each_takes_items_lazily(device):
    taken = []
    items = (taken.append(item) or item for item in range(20))
    with Caller(device, depth=2) as acc:
        ahead = run(acc, items, send_handle(acc), lambda: len(taken) - acc.get_handle())
    assert len(ahead) == 20
    assert max(ahead) <= 2


def test_no_items_make_no_iteration(acc):
    assert run(acc, [], pytest.fail, pytest.fail) == []
    assert acc.stats().iterations == 0


def test_what_send_eachs_body_returns_is_ignored(acc):
    assert len(run(acc, range(3), lambda _: acc.compute(nothing) and False)) == 3


def test_an_iteration_with_no_job_is_not_received(device):
    with Caller(device, depth=1) as acc:
        [src] = pools(acc, vpp.input)

        def send(item):
            acc.set_handle(item)
            acc.alloc_buf(src, 4)
            acc.custom_sync_outputs(nothing if item % 3 == 1 else pytest.fail)
            if item % 3 == 1:
                acc.compute(nothing)

        assert run(acc, range(9), send, acc.get_handle) == [1, 4, 7]


def test_a_handle_is_the_very_object_or_none(acc):
    token = object()

    def send(handle):
        if handle:
            acc.set_handle("replaced")
            acc.set_handle(handle)
        acc.compute(nothing)

    assert run(acc, [None, token, None], send, acc.get_handle) == [None, token, None]


def test_with_no_receive_body_the_jobs_run_and_results_are_dropped(acc):
    done = []
    acc.send_each(range(30), lambda item: acc.compute(done.append, item))
    acc.receive_all()
    acc.join()
    assert sorted(done) == list(range(30))


@pytest.mark.parametrize("call", ["receive_all", "receive_all_in_order", "receive_one_in_order"])
def test_in_order_waits_for_a_straggler(acc, call):
    overtaken, received = threading.Event(), []

    def send(item):
        acc.set_handle(item)
        job = acc.compute(nothing if item else overtaken.wait, PATIENCE_S)
        if item == 2:
            job.result()
            overtaken.set()

    acc.send_each(range(3), send)
    while getattr(acc, call)(lambda: received.append(acc.get_handle())):
        pass
    acc.join()
    assert received == [0, 1, 2]


@pytest.mark.parametrize("call", ["receive_all_asap", "receive_one_asap"])
def test_asap_passes_a_straggler_which_delays_only_its_own_unit(acc, call):
    overtaken, received = threading.Event(), []

    def send(item):
        acc.set_handle(item)
        acc.compute(nothing if item else overtaken.wait, PATIENCE_S)

    def receive():
        received.append(acc.get_handle())
        if len(received) == 29:
            overtaken.set()

    acc.send_each(range(30), send)
    while getattr(acc, call)(receive):
        pass
    acc.join()
    assert (sorted(received), received[-1]) == (list(range(30)), 0)


@pytest.mark.parametrize("call", ["receive_one_in_order", "receive_one_asap"])
def test_receive_one_uses_the_callers_thread_until_there_is_no_more(acc, call):
    threads = []
    acc.send_each(range(2), send_handle(acc))
    answers = [getattr(acc, call)(lambda: threads.append(threading.get_ident())) for _ in range(4)]
    acc.join()
    assert answers == [True, True, False, False]
    assert threads == [threading.get_ident()] * 2


@pytest.mark.parametrize("timeout", [0, GLANCE_S])
def test_a_timeout_leaves_the_run_going(acc, timeout):
    gate, received = threading.Event(), []
    acc.send_each(range(3), lambda _: acc.compute(gate.wait, PATIENCE_S))
    acc.receive_all(lambda: received.append(None))
    with pytest.raises(TimeoutError):
        acc.join(timeout)
    gate.set()
    acc.join()
    assert len(received) == 3


@pytest.mark.parametrize("place", ["send", "kernel", "sync", "receive"])
def test_cancel_ends_an_endless_run_and_another_may_follow(acc, place):
    def at(here, item):
        if (here, item) == (place, 5):
            acc.cancel()

    def send(item):
        at("send", item)
        acc.set_handle(item)
        acc.custom_sync_outputs(lambda: at("sync", item))
        acc.compute(at, "kernel", item)

    def receive():
        at("receive", acc.get_handle())
        return acc.get_handle()

    received = run(acc, itertools.count(), send, receive)
    assert received == list(range(len(received)))
    assert len(received) <= 6
    assert run(acc, "ab", send_handle(acc), acc.get_handle) == ["a", "b"]


def test_a_cancel_or_a_join_with_no_run_does_nothing(acc):
    acc.cancel()
    acc.join()
    assert run(acc, "ab", send_handle(acc), acc.get_handle) == ["a", "b"]


def test_send_kernel_sync_and_receive_work_at_the_same_time(device):
    """At the default depth. Each stage stays until the other three have come."""
    meeting, met = threading.Barrier(4, timeout=PATIENCE_S), []

    def meet(item, turn):
        if item == turn:
            met.append(meeting.wait())

    def send(item):
        meet(item, 3)
        acc.set_handle(item)
        acc.custom_sync_outputs(lambda: meet(item, 1))
        acc.compute(lambda _: meet(item, 2), filled(acc, src, numbers(4)))

    with Caller(device, ncu=1) as acc:
        [src] = pools(acc, vpp.input)
        run(acc, range(4), send, lambda: meet(acc.get_handle(), 0))
    assert len(met) == 4


def test_files_are_read_and_written_while_a_kernel_runs(device, tmp_path):
    count, source, target = 50_000, tmp_path / "source", tmp_path / "target"
    numbers(3 * count).tofile(source)

    def next_is_read_and_last_is_written():
        stats = acc.stats()
        return (stats.bytes_read, stats.bytes_written) == (12 * count, 4 * count)

    def kernel(item, data, out):
        deadline = time.monotonic() + PATIENCE_S
        while item == 1 and not next_is_read_and_last_is_written():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        increment(data, out)

    def send(item):
        piece = count, item * count
        data, out = acc.file_buf(src, source, *piece), acc.file_buf(dst, target, *piece)
        acc.compute(kernel, item, data, out)

    with Caller(device, ncu=1) as acc:
        src, dst = pools(acc, file_mode=vpp.h2c)
        run(acc, range(3), send)
    assert np.array_equal(np.fromfile(target, np.int32), numbers(3 * count, 1))


@pytest.mark.parametrize("jobs_each", [1, 3])
def test_ncu_jobs_run_at_once_and_no_more(device, jobs_each):
    meeting, running, most = threading.Barrier(3, timeout=PATIENCE_S), [], []

    def kernel():
        running.append(None)
        meeting.wait()
        most.append(len(running))
        meeting.wait()
        running.pop()

    with Caller(device, ncu=3) as acc:
        run(acc, range(9 // jobs_each), lambda _: [acc.compute(kernel) for _ in range(jobs_each)])
    assert most == [3] * 9


def test_a_jobs_future_is_a_standard_one(acc):
    gate = threading.Event()

    async def awaited(future):
        return await asyncio.wrap_future(future)

    def send():
        slow = acc.compute(lambda: gate.wait(PATIENCE_S) and "slow")
        quick = acc.compute(identity, "quick")
        assert isinstance(slow, concurrent.futures.Future)
        done, _ = concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED")
        assert done == {quick}
        with pytest.raises(TimeoutError):
            slow.get(0)
        slow.add_done_callback(called_back.append)
        gate.set()
        assert (asyncio.run(awaited(slow)), slow.get(), quick.result()) == ("slow", "slow", "quick")
        acc.set_handle(slow)

    called_back = []
    slow = run_once(acc, send, acc.get_handle)
    assert called_back == [slow]


def test_every_job_has_ended_before_the_receive_body(acc):
    def send(_):
        acc.set_handle([acc.compute(time.sleep, delay) for delay in (0.002, 0, 0)])

    assert all(run(acc, range(5), send, lambda: all(job.done() for job in acc.get_handle())))

"""A mistake raises at the call, and leaves the run as it was."""

import threading

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import Caller, nothing, numbers, pools, run, run_once

PLACES = ["outside", "send", "kernel", "sync", "receive"]
CALLS = {
    "alloc_buf": ({"send"}, lambda acc, pool, buffer: acc.alloc_buf(pool, 1)),
    "user_buf": ({"send"}, lambda acc, pool, buffer: acc.user_buf(pool, numbers(1))),
    "file_buf": ({"send"}, lambda acc, pool, buffer: acc.file_buf(pool, None, 1)),
    "set_handle": ({"send"}, lambda acc, pool, buffer: acc.set_handle(1)),
    "custom_sync_outputs": ({"send"}, lambda acc, pool, buffer: acc.custom_sync_outputs(nothing)),
    "compute": ({"send"}, lambda acc, pool, buffer: acc.compute(nothing)),
    "sync_output": ({"sync"}, lambda acc, pool, buffer: acc.sync_output(buffer)),
    "sync_output_to_file": ({"sync"}, lambda acc, pool, buffer: acc.sync_output_to_file(buffer, 1)),
    "get_buf": ({"receive"}, lambda acc, pool, buffer: acc.get_buf(pool)),
    "get_handle": ({"sync", "receive"}, lambda acc, pool, buffer: acc.get_handle()),
    "transfer_buf": (set(), lambda acc, pool, buffer: acc.transfer_buf(pool)),
    "state": ({"kernel"}, lambda acc, pool, buffer: acc.state),
    "stream": ({"kernel"}, lambda acc, pool, buffer: acc.stream),
    "join": ({"outside"}, lambda acc, pool, buffer: acc.join()),
    "close": ({"outside"}, lambda acc, pool, buffer: acc.close()),
    "states": ({"outside"}, lambda acc, pool, buffer: acc.states()),
    "submit": ({"outside"}, lambda acc, pool, buffer: acc.submit(nothing)),
    "send": ({"outside"}, lambda acc, pool, buffer: acc.send_each([], nothing)),
    "receive_one": ({"outside"}, lambda acc, pool, buffer: acc.receive_one_asap(nothing)),
}


def visit_every_place(acc, visit):
    [pool] = pools(acc, vpp.output)

    def send():
        buffer = acc.alloc_buf(pool, 1)
        acc.set_handle(buffer)
        visit("send", pool, buffer)
        acc.custom_sync_outputs(lambda: visit("sync", pool, buffer))
        acc.compute(lambda _: visit("kernel", pool, buffer), buffer)

    buffer = run_once(
        acc, send, lambda: visit("receive", pool, acc.get_handle()) or acc.get_handle()
    )
    visit("outside", pool, buffer)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_from_the_wrong_place_raises_and_is_named(acc, name):
    allowed, call = CALLS[name]
    refused = set()

    def visit(place, pool, buffer):
        if place not in allowed:
            with pytest.raises(vpp.UsageError, match=name):
                call(acc, pool, buffer)
            refused.add(place)

    visit_every_place(acc, visit)
    assert refused == set(PLACES) - allowed


def test_pools_resident_buffers_and_stats_work_anywhere(acc):
    visited = []

    def visit(place, *_):
        assert acc.create_bufpool(vpp.input, capacity=4).capacity == 4
        assert acc.resident_buf(numbers(2))[1] == 1
        assert acc.stats().iterations <= 1
        visited.append(place)

    visit_every_place(acc, visit)
    assert sorted(visited) == sorted(PLACES)


def test_one_accelerators_body_is_not_anothers(acc):
    with Caller() as other, pytest.raises(vpp.UsageError, match="send body"):
        run_once(acc, lambda: other.compute(nothing))


def test_a_kernel_that_waits_for_its_own_future_is_told(acc):
    def send():
        jobs, known = [], threading.Event()
        jobs.append(acc.compute(lambda: known.wait() and jobs[0].result()))
        known.set()

    with pytest.raises(vpp.UsageError, match="wait"):
        run_once(acc, send)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        (-1, ValueError),
        ((2, -1), ValueError),
        ((-2, -2), ValueError),
        (2.0, TypeError),
        ("2", TypeError),
        (None, TypeError),
        (1 << 50, vpp.OutOfMemory),
        ((1 << 40, 1 << 40), vpp.OutOfMemory),
    ],
)
def test_a_bad_size_raises_and_the_pool_is_still_free(acc, shape, error):
    [dst] = pools(acc, vpp.output)

    def send():
        with pytest.raises(error):
            acc.alloc_buf(dst, shape)
        acc.compute(nothing, acc.alloc_buf(dst, 3))

    assert run_once(acc, send, lambda: len(acc.get_buf(dst))) == 3
    assert acc.stats().peak_bytes == 12


@pytest.mark.parametrize("name", ["alloc_buf", "user_buf", "file_buf"])
def test_a_pool_gives_one_buffer_to_an_iteration_and_must_be_a_pool(acc, name):
    [dst] = pools(acc, vpp.output)
    _, call = CALLS[name]

    def send():
        acc.alloc_buf(dst, 3)
        with pytest.raises(vpp.UsageError, match="already"):
            call(acc, dst, None)
        with pytest.raises(TypeError, match="create_bufpool"):
            call(acc, vpp.output, None)

    run_once(acc, send)


@pytest.mark.parametrize(
    "dispatch",
    [
        lambda acc, array: acc.compute(nothing, array),
        lambda acc, array: acc.compute(nothing, data=array),
        lambda acc, array: acc.compute(nothing, [array]),
        lambda acc, array: acc.compute(nothing, {"data": (array,)}),
    ],
    ids=["plain", "keyword", "in a list", "in a dict"],
)
def test_a_bare_array_is_a_type_error_that_names_user_buf(acc, dispatch):
    """Let through, it would work on the CPU and reach a GPU's kernel as host memory, or early."""

    def send():
        for array in numbers(4), acc.xp.empty(4):
            with pytest.raises(TypeError, match="user_buf"):
                dispatch(acc, array)

    run_once(acc, send)


def test_a_refused_compute_leaves_its_buffers_as_they_were(acc):
    [pool] = pools(acc, vpp.input)

    def send():
        buffer = acc.alloc_buf(pool, 2)
        with pytest.raises(TypeError):
            acc.compute(nothing, buffer, numbers(4))
        buffer[...] = 7
        acc.set_handle(acc.compute(lambda array: array, buffer))

    assert run_once(acc, send, acc.get_handle).result().tolist() == [7, 7]


@pytest.mark.parametrize("depth", [1, 4])
def test_a_buffer_of_another_iteration_is_refused(device, depth):
    buffers = []

    def refuse(call):
        for stranger in buffers[:1]:
            with pytest.raises(vpp.UsageError, match="iteration"):
                call(stranger[1:])

    def send(item):
        refuse(lambda stranger: acc.compute(nothing, stranger))
        acc.custom_sync_outputs(lambda: item and refuse(acc.sync_output))
        buffers.append(acc.alloc_buf(dst, 4))
        acc.compute(nothing, buffers[-1])

    with Caller(device, depth=depth) as acc:
        [dst] = pools(acc, vpp.output)
        assert len(run(acc, range(3), send)) == 3
    refuse(np.asarray)


def test_a_callback_must_come_before_the_first_compute(acc):
    def send():
        acc.compute(nothing)
        with pytest.raises(vpp.UsageError, match="before"):
            acc.custom_sync_outputs(pytest.fail)

    run_once(acc, send)


def test_get_buf_of_a_pool_that_the_iteration_did_not_use(acc):
    [dst] = pools(acc, vpp.output)
    with pytest.raises(vpp.UsageError, match="no buffer"):
        run_once(acc, nothing, lambda: acc.get_buf(dst))


def test_a_run_has_one_sender_and_one_way_to_receive(acc):
    received = []
    acc.send_each(range(2), lambda _: acc.compute(nothing))
    acc.receive_all(lambda: received.append(None))
    for second in (acc.send_while, acc.receive_all_asap, acc.receive_one_in_order):
        with pytest.raises(vpp.UsageError, match="already"):
            second(pytest.fail)
    acc.join()
    assert len(received) == 2


def test_a_body_that_is_no_function_is_refused_and_starts_no_run(acc):
    for start in (acc.send_while, acc.receive_all, lambda body: acc.send_each([], body)):
        with pytest.raises(TypeError, match="callable"):
            start(True)
    with pytest.raises(TypeError, match="iterable"):
        acc.send_each(3, nothing)
    assert acc.states() == [None, None]

"""`depth` and `memory_limit`, and memory that is reused."""

import random
import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import GLANCE_S, PATIENCE_S, Caller, nothing, numbers, pools, run, run_once
from tests.support import leave_free


def sent_before_the_first_receive_ends(acc, expected, send):
    """How many send bodies return while the first receive body stays, given time for one more."""
    sent, reached, counts = [], threading.Event(), []

    def counted(item):
        send()
        sent.append(item)
        if len(sent) == expected:
            reached.set()

    def receive():
        if not counts:
            assert reached.wait(PATIENCE_S)
            time.sleep(GLANCE_S)
        counts.append(len(sent))

    run(acc, range(expected + 3), counted, receive)
    assert len(counts) == expected + 3
    return counts[0]


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_depth_iterations_are_alive_until_the_receive_body_ends(device, depth):
    with Caller(device, depth=depth) as acc:
        assert sent_before_the_first_receive_ends(acc, depth, lambda: acc.compute(nothing)) == depth


@pytest.mark.parametrize(("limit", "alive"), [(800, 1), (1399, 1), (1600, 2), (2400, 3)])
@pytest.mark.parametrize("resident", [0, 50])
def test_the_sender_waits_for_bytes_as_requested(device, limit, alive, resident):
    with Caller(device, depth=8, memory_limit=limit + 4 * resident) as acc:
        src, scratch = pools(acc, vpp.input, vpp.remote)
        acc.resident_buf(numbers(resident))

        def send():
            acc.compute(nothing, acc.alloc_buf(src, 150), acc.alloc_buf(scratch, 50))

        assert sent_before_the_first_receive_ends(acc, alive, send) == alive
        assert acc.stats().peak_bytes == 800 * alive + 4 * resident


def test_what_can_never_fit_names_the_request_the_limit_and_the_holders(device):
    with Caller(device, memory_limit=990) as acc:
        src, dst = pools(acc)
        acc.resident_buf(numbers(30))
        with pytest.raises(vpp.OutOfMemory) as caught:
            run_once(
                acc, lambda: acc.compute(nothing, acc.alloc_buf(src, 110), acc.alloc_buf(dst, 140))
            )
    assert isinstance(caught.value, MemoryError)
    assert all(figure in str(caught.value) for figure in ("560", "990", "440", "120"))


def test_a_body_may_catch_out_of_memory_and_ask_for_less(device):
    with Caller(device, memory_limit=400) as acc:
        [dst] = pools(acc, vpp.output)

        def send():
            with pytest.raises(vpp.OutOfMemory):
                acc.alloc_buf(dst, 101)
            acc.compute(nothing, acc.alloc_buf(dst, 100))

        assert run_once(acc, send, lambda: len(acc.get_buf(dst))) == 100


def test_a_resident_buffer_over_the_limit_is_refused_and_holds_nothing(device):
    with Caller(device, memory_limit=400) as acc:
        with pytest.raises(vpp.OutOfMemory, match="404"):
            acc.resident_buf(numbers(101))
        assert acc.resident_buf(numbers(100)).nbytes == 400


def test_kept_results_and_a_kernels_own_arrays_do_not_count(device):
    with Caller(device, memory_limit=400) as acc:
        [dst] = pools(acc, vpp.output)

        def send(_):
            acc.compute(lambda _: acc.xp.empty(1000), acc.alloc_buf(dst, 100))

        assert len(run(acc, range(10), send, lambda: acc.get_buf(dst))) == 10


def test_when_the_card_is_full_the_sender_waits_for_earlier_iterations(gpu):
    count = 3 << 18
    with Caller("cuda", depth=8) as acc:
        [scratch] = pools(acc, vpp.remote)
        leave_free(acc.device, gpu, 2 * 4 * count)

        def send():
            acc.compute(nothing, acc.alloc_buf(scratch, count))

        assert sent_before_the_first_receive_ends(acc, 2, send) == 2


def system_allocations(acc):
    return [acc.device.memory_stats(pinned=side).system_allocations for side in (False, True)]


def stream_sizes(acc, src, dst, counts):
    def send(count):
        acc.compute(nothing, acc.alloc_buf(src, count), acc.alloc_buf(dst, count // 2))

    run(acc, counts, send)


@pytest.mark.parametrize("capacity", [701, 70_001])
def test_with_a_capacity_even_the_first_run_allocates_nothing(device, capacity):
    with Caller(device, depth=4) as acc:
        src, dst = pools(acc, capacity=capacity)
        before = system_allocations(acc)
        stream_sizes(acc, src, dst, [1, capacity, 0, *range(5, capacity, capacity // 70)])
        assert system_allocations(acc) == before
        assert acc.stats().system_allocations == 0


def test_in_steady_state_sizes_that_vary_allocate_nothing(device):
    with Caller(device, depth=3) as acc:
        src, dst = pools(acc)
        sent_before_the_first_receive_ends(
            acc,
            3,
            lambda: acc.compute(nothing, acc.alloc_buf(src, 50_000), acc.alloc_buf(dst, 25_000)),
        )
        before = system_allocations(acc)
        stream_sizes(acc, src, dst, random.Random(0).choices(range(50_001), k=150))
        assert system_allocations(acc) == before
        assert acc.stats().system_allocations == 0


def test_capacity_is_no_limit(acc):
    [pool] = pools(acc, vpp.bidirectional, capacity=4)

    def send():
        buffer = acc.alloc_buf(pool, 5000)
        buffer[:] = numbers(5000)
        acc.compute(nothing, buffer)

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(pool)), numbers(5000))


@pytest.mark.parametrize(("limit", "blamed"), [(100, True), (900, False)])
def test_the_memory_limit_is_blamed_only_if_the_sender_waited_for_it(limit, blamed):
    def dawdle(*_):
        time.sleep(GLANCE_S)

    with Caller(ncu=8, depth=20, memory_limit=limit) as acc:
        pool = acc.create_bufpool(vpp.input)
        run(acc, range(9), lambda _: acc.compute(dawdle, acc.alloc_buf(pool, 100)))
        assert ("raise memory_limit" in acc.stats().advice) == blamed

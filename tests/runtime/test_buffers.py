"""Pools, `alloc_buf`, `resident_buf`, the `Buffer` itself, and results that are kept."""

import gc
import time

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import (
    Caller,
    copy,
    filled,
    identity,
    increment,
    nothing,
    numbers,
    pools,
    run,
    run_once,
)
from tests.support import STAND_IN

RECORD = np.dtype([("key", np.uint8), ("value", np.float64)])


@pytest.mark.parametrize("shape", [0, 7, np.int64(3), (), (2, 3), [4, 1], (0, 3), (3, 0)], ids=repr)
def test_a_buffer_has_the_shape_asked_for_and_holds_bytes_by_default(acc, shape):
    src, dst = acc.create_bufpool(vpp.input), acc.create_bufpool(vpp.output)
    expected = np.full(shape, 9, np.uint8)

    def send():
        buffer = acc.alloc_buf(src, shape)
        described = [(x.shape, x.dtype, x.nbytes) for x in (buffer, buffer.host, expected)]
        assert described == described[-1:] * 3
        assert not expected.ndim or len(buffer) == len(expected)
        buffer[...] = 9
        acc.compute(copy, buffer, acc.alloc_buf(dst, shape))

    for array in run_once(acc, send, lambda: (acc.get_buf(src), acc.get_buf(dst))):
        assert type(array) is np.ndarray
        np.testing.assert_array_equal(array, expected, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i2", "u8", "f2", "c16", RECORD], ids=str)
def test_any_fixed_size_dtype_makes_the_round_trip(acc, dtype):
    pool = acc.create_bufpool(vpp.bidirectional, dtype=dtype)
    values = np.arange(5).astype(dtype)
    seen = []

    def send():
        acc.compute(lambda array: seen.append(array.dtype), filled(acc, pool, values))

    np.testing.assert_array_equal(
        run_once(acc, send, lambda: acc.get_buf(pool)), values, strict=True
    )
    assert seen == [dtype]


@pytest.mark.parametrize(
    ("args", "options", "error"),
    [
        (["input"], {}, TypeError),
        ([vpp.h2c], {}, TypeError),
        ([vpp.input, np.int32], {}, TypeError),
        ([vpp.input], {"dtype": object}, TypeError),
        ([vpp.input], {"dtype": str}, TypeError),
        ([vpp.input], {"capacity": -1}, ValueError),
        ([vpp.input], {"capacity": 1e3}, TypeError),
        ([vpp.input], {"capacity": 1 << 50}, vpp.OutOfMemory),
    ],
)
def test_a_bad_pool_is_refused(acc, args, options, error):
    with pytest.raises(error):
        acc.create_bufpool(*args, **options)


def test_a_pool_serves_several_accelerators_at_once_and_outlives_its_maker(acc):
    with Caller("emu:1") as maker:
        src, dst = pools(maker, capacity=8)
    received = {}

    def start(each, first):
        def send(item):
            each.compute(increment, filled(each, src, numbers(8, item)), each.alloc_buf(dst, 8))

        results = received[first] = []
        each.send_each(range(first, first + 20), send)
        each.receive_all(lambda: results.append(each.get_buf(dst)[0]))

    with Caller("cpu") as other:
        start(acc, 0)
        start(other, 100)
    acc.join()
    assert received == {0: list(range(1, 21)), 100: list(range(101, 121))}


def test_indexing_reads_and_writes_the_host_side(acc):
    [src] = pools(acc, vpp.input)

    def send():
        buffer = filled(acc, src, numbers(6).reshape(3, 2))
        buffer[0, 1] = 10
        buffer[1] = [20, 30]
        buffer[2:][0, 0] = 40
        np.asarray(buffer)[-1, -1] = 50
        np.array(buffer)[0, 0] = -1  # a copy
        assert (buffer[0, 1], buffer[-2].tolist(), buffer[::2][1, 0]) == (10, [20, 30], 40)
        with pytest.raises(IndexError):
            buffer[3]
        acc.set_handle(acc.compute(identity, buffer))

    assert run_once(acc, send, acc.get_handle).result().tolist() == [[0, 10], [20, 30], [40, 50]]


@pytest.mark.parametrize("shape", [(12,), (6, 2)])
@pytest.mark.parametrize(
    "rows", [np.s_[1:4], np.s_[:2], np.s_[-2:], np.s_[4:99], np.s_[3:1]], ids=str
)
def test_a_slice_is_a_buffer_over_the_same_memory(acc, shape, rows):
    [pool] = pools(acc, vpp.bidirectional)
    expected = numbers(12).reshape(shape)

    def send():
        part = filled(acc, pool, expected)[rows][1:]
        assert isinstance(part, vpp.Buffer)
        assert (part.shape, part.nbytes) == (expected[rows][1:].shape, expected[rows][1:].nbytes)
        assert np.array_equal(part, expected[rows][1:])
        acc.compute(increment, part, part)

    result = run_once(acc, send, lambda: acc.get_buf(pool))
    expected[rows][1:] += 1
    assert np.array_equal(result, expected)


def test_an_input_is_uploaded_once_however_many_jobs_use_it(acc, device):
    src, dst = pools(acc)

    def send():
        data, out = filled(acc, src, numbers(40)), acc.alloc_buf(dst, 40)
        for first in range(0, 40, 10):
            acc.compute(increment, data[first : first + 10], dst=out[first : first + 10])

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst)), numbers(40, 1))
    crossed = 0 if device == "cpu" else 160
    assert (acc.stats().bytes_to_device, acc.stats().bytes_to_host) == (crossed, crossed)


def test_on_the_cpu_a_kernel_works_on_the_host_side_itself():
    addresses = []

    def note(array):
        addresses.append(array.ctypes.data)

    def send():
        buffer = acc.alloc_buf(pool, 4)
        note(buffer.host)
        acc.compute(note, buffer)

    with Caller("cpu") as acc:
        [pool] = pools(acc, vpp.bidirectional)
        run_once(acc, send, lambda: note(acc.get_buf(pool)))
    assert addresses == addresses[:1] * 3


@pytest.mark.parametrize("direction", [vpp.input, vpp.bidirectional])
@pytest.mark.parametrize("borrowed", [False, True])
def test_writing_an_input_after_compute_raises(acc, direction, borrowed):
    [pool] = pools(acc, direction)

    def send():
        buffer = acc.user_buf(pool, numbers(4)) if borrowed else filled(acc, pool, numbers(4))
        earlier_slice = buffer[2:]
        acc.compute(nothing, buffer[:1])
        for target in (buffer, earlier_slice, buffer.host, np.asarray(buffer)):
            with pytest.raises((vpp.UsageError, ValueError)):
                target[0] = -1
        assert buffer[3] == 3

    assert run_once(acc, send, lambda: acc.get_buf(pool).tolist()) == [0, 1, 2, 3]


def test_a_remote_buffer_carries_data_from_job_to_job_and_never_crosses(acc, device):
    src, scratch, dst = pools(acc, vpp.input, vpp.remote, vpp.output)

    def send():
        middle = acc.alloc_buf(scratch, 8)
        acc.compute(increment, filled(acc, src, numbers(8)), middle).result()
        acc.compute(increment, middle, acc.alloc_buf(dst, 8))

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst)), numbers(8, 2))
    assert acc.stats().bytes_to_device + acc.stats().bytes_to_host == (device != "cpu") * 64


@pytest.mark.parametrize("kind", [(vpp.remote,), (vpp.output, vpp.p2p)], ids=["remote", "p2p"])
def test_a_buffer_with_no_host_side_cannot_be_touched(acc, kind):
    pool = acc.create_bufpool(*kind)

    def send():
        buffer = acc.alloc_buf(pool, 4)
        touches = [
            np.asarray,
            list,
            lambda b: b.host,
            lambda b: b[0],
            lambda b: b.__setitem__(0, 1),
        ]
        for touch in touches:
            with pytest.raises(vpp.UsageError, match="no host side"):
                touch(buffer[1:])
        acc.compute(nothing, buffer)

    with pytest.raises(vpp.UsageError, match="no host side"):
        run_once(acc, send, lambda: acc.get_buf(pool))


def test_an_input_that_no_job_used_is_still_received(acc):
    [src] = pools(acc, vpp.input)
    result = run_once(acc, lambda: filled(acc, src, numbers(3)), lambda: acc.get_buf(src))
    assert result.tolist() == [0, 1, 2]


def test_a_resident_buffer_is_a_read_only_copy_for_every_run_until_close(device):
    original = numbers(16)[::2]
    with Caller(device) as acc:
        [dst] = pools(acc, vpp.output)
        table = acc.resident_buf(original)
        original[:] = -1
        assert (table.shape, table.dtype, table[1]) == ((8,), np.int32, 2)
        for target in (table, table[2:], table.host):
            with pytest.raises((vpp.UsageError, ValueError)):
                target[0] = 1

        def send(first):
            acc.compute(increment, table[first : first + 2], acc.alloc_buf(dst, 2))

        for _ in range(2):
            assert np.ravel(run(acc, [0, 6], send, lambda: acc.get_buf(dst))).tolist() == [
                1,
                3,
                13,
                15,
            ]
            assert acc.stats().bytes_to_device == 0
    with pytest.raises(vpp.UsageError, match="closed"):
        table[0]


@pytest.mark.parametrize("values", [numbers(0), np.int32(5), numbers(6).reshape(2, 3).T], ids=repr)
def test_a_resident_buffer_made_in_a_send_body_outlives_the_iteration(acc, values):
    table = run_once(acc, lambda: acc.set_handle(acc.resident_buf(values)), acc.get_handle)
    job = run_once(acc, lambda: acc.set_handle(acc.compute(identity, table)), acc.get_handle)
    np.testing.assert_array_equal(job.result(), values, strict=True)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_kept_view_is_never_overwritten(device, depth):
    """Most results are dropped at once, so that their memory is reused around those that stay."""
    iterations = 500 if device == "cuda" and STAND_IN else 10_000
    kept = []

    def send(stamp):
        acc.set_handle(stamp)
        acc.compute(copy, filled(acc, src, [stamp] * 4), acc.alloc_buf(dst, 4))

    def receive():
        stamp, data, out = acc.get_handle(), acc.get_buf(src), acc.get_buf(dst)
        if stamp % 500 == 0:
            time.sleep(0.002)
        assert data[0] == out[-1] == stamp
        if stamp % 7 == 0:
            kept.append((stamp, data[1:][::2], memoryview(out.reshape(2, 2)[1])))

    with Caller(device, depth=depth) as acc:
        src, dst = pools(acc)
        assert len(run(acc, range(iterations), send, receive)) == iterations
    assert all([*data, *out] == [stamp] * 4 for stamp, data, out in kept)


def test_a_host_array_kept_from_the_send_body_is_not_overwritten(device):
    kept = []

    def send(stamp):
        buffer = filled(acc, src, [stamp] * 4)
        kept.append(buffer.host[1:])
        acc.compute(nothing, buffer)

    with Caller(device, depth=1) as acc:
        [src] = pools(acc, vpp.input)
        run(acc, range(5), send)
    assert [view[0] for view in kept] == list(range(5))


def test_a_kept_array_holds_host_memory_only_outlives_close_and_then_goes_back(device):
    def in_use(pinned):
        return vpp.get_device(device).memory_stats(pinned=pinned).in_use_bytes

    def stream_through(start):
        with Caller(device) as acc:
            src, dst = pools(acc)

            def send():
                acc.compute(
                    increment, filled(acc, src, numbers(256, start)), acc.alloc_buf(dst, 256)
                )

            return run_once(acc, send, lambda: acc.get_buf(dst)[1:])

    gc.collect()
    on_device, on_host = in_use(pinned=False), in_use(pinned=True)
    kept = stream_through(0)
    stream_through(1000)
    assert np.array_equal(kept, numbers(255, 2))
    assert in_use(pinned=True) == on_host + 1024
    assert device == "cpu" or in_use(pinned=False) == on_device
    del kept
    assert in_use(pinned=True) == on_host


def test_a_receiver_that_freezes_its_result_spoils_no_later_buffer(acc):
    src, dst = pools(acc)

    def receive():
        acc.get_buf(dst).setflags(write=False)
        return acc.get_buf(dst)[0]

    def send(start):
        acc.compute(increment, filled(acc, src, numbers(4, start)), acc.alloc_buf(dst, 4))

    assert run(acc, range(40), send, receive) == list(range(1, 41))

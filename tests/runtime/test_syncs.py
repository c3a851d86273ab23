"""The sync callback and its calls."""

import asyncio
import concurrent.futures
import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, filled, increment, nothing, numbers, pools, run, run_once

sizes = pytest.mark.parametrize("size", [10, 5000])  # small outputs take a shorter way


def with_callback(acc, size, callback, receive=nothing):
    """One iteration whose output counts from 1. `callback` gets the buffer, `receive` the array."""
    src, dst = pools(acc)

    def send():
        out = acc.alloc_buf(dst, size)
        acc.custom_sync_outputs(lambda: callback(out))
        acc.compute(increment, filled(acc, src, numbers(size)), out)

    return run_once(acc, send, lambda: receive(acc.get_buf(dst)))


@sizes
@pytest.mark.parametrize(
    ("sync", "items"),
    [
        (lambda acc, out: acc.sync_output(out), np.s_[:]),
        (lambda acc, out: acc.sync_output(out, np.int64(3)), np.s_[:3]),
        (lambda acc, out: acc.sync_output(out, buf_offset=4), np.s_[4:]),
        (lambda acc, out: acc.sync_output(out, 2, 7), np.s_[7:9]),
        (lambda acc, out: acc.sync_output(out, 0, len(out)), np.s_[:0]),
        (lambda acc, out: acc.sync_output(out[3:8], None, 1), np.s_[4:8]),
    ],
    ids=["all", "head", "tail", "middle", "none", "slice"],
)
@pytest.mark.parametrize("awaited", [False, True])
def test_a_range_lands_at_the_same_place_on_the_host(acc, device, size, sync, items, awaited):
    expected = numbers(size, 1)[items]

    def callback(out):
        future = sync(acc, out)
        if awaited:
            assert future.get() is None
            assert np.array_equal(out.host[items], expected)

    assert np.array_equal(with_callback(acc, size, callback, np.copy)[items], expected)
    assert acc.stats().bytes_to_host == (device != "cpu") * expected.nbytes


@sizes
def test_a_range_is_written_at_its_offset_before_the_receive_body(acc, size, tmp_path):
    target = tmp_path / "target"

    def callback(out):
        acc.sync_output_to_file(out, target, 2, 3, 5, header_bytes=4)
        acc.sync_output_to_file(out[size - 2 :], target)

    written = with_callback(acc, size, callback, lambda _: np.fromfile(target, np.int32).tolist())
    assert written == [size - 1, size, 0, 0, 6, 7]


@sizes
def test_a_syncs_future_is_a_standard_one(acc, size, tmp_path):
    async def awaited(futures):
        return await asyncio.gather(*map(asyncio.wrap_future, futures))

    def callback(out):
        futures = [acc.sync_output(out), acc.sync_output_to_file(out, tmp_path / "first")]
        assert not concurrent.futures.wait(futures, PATIENCE_S).not_done
        futures = [acc.sync_output(out), acc.sync_output_to_file(out, tmp_path / "second")]
        assert asyncio.run(awaited(futures)) == [None, None]
        assert (tmp_path / "second").read_bytes() == out.host.tobytes()

    with_callback(acc, size, callback)


@pytest.mark.parametrize(
    "bad",
    [
        {"count": 6},
        {"count": 1, "buf_offset": 5},
        {"buf_offset": 6},
        {"count": -1},
        {"buf_offset": -1},
    ],
    ids=str,
)
def test_a_range_outside_the_buffer_raises_at_the_call(acc, bad, tmp_path):
    def callback(out):
        with pytest.raises(ValueError):
            acc.sync_output(out[2:7], **bad)
        with pytest.raises(ValueError):
            acc.sync_output_to_file(out[2:7], tmp_path / "target", **bad)

    with_callback(acc, 10, callback)
    assert not (tmp_path / "target").exists()


def test_a_callback_turns_off_the_copies_and_writes_of_its_own_iteration_only(
    acc, device, tmp_path
):
    src, dst = pools(acc, file_mode=vpp.h2c)

    def send(item):
        if item == 1:
            acc.custom_sync_outputs(nothing)
        out = acc.file_buf(dst, tmp_path / "target", 2, 2 * item)
        acc.compute(increment, filled(acc, src, [item, item]), out)

    run(acc, range(3), send)
    assert np.fromfile(tmp_path / "target", np.int32).tolist() == [1, 1, 0, 0, 3, 3]
    assert acc.stats().bytes_to_host == (device != "cpu") * 16


def test_callbacks_run_once_after_their_jobs_one_at_a_time_in_send_order(acc):
    overtaken, events = threading.Event(), []

    def send(item):
        def callback():
            events.append((acc.get_handle(), all(job.done() for job in jobs)))
            time.sleep(0.001)
            events.append(item)

        acc.set_handle(item)
        acc.custom_sync_outputs(callback)
        jobs = [acc.compute(nothing if item else overtaken.wait, PATIENCE_S), acc.compute(nothing)]
        if item == 3:
            jobs[1].result()
            overtaken.set()

    acc.send_each(range(6), send)
    acc.receive_all_asap()
    acc.join()
    assert events == [event for item in range(6) for event in ((item, True), item)]


def test_appends_land_in_call_order_with_sizes_from_the_device(acc, tmp_path):
    src, dst, counts = pools(acc, vpp.input, vpp.output, vpp.bidirectional)
    lengths = [3, 0, 3000, 1, 1500, 2] * 3

    def kernel(data, out, count):
        increment(data, out)
        increment(count, count)

    def send(length):
        out, count = acc.alloc_buf(dst, 3000), filled(acc, counts, [length - 1])

        def callback():
            acc.sync_output(count).result()
            acc.sync_output_to_file(out, tmp_path / "target", count[0], append=True)
            acc.sync_output_to_file(count, tmp_path / "target", append=True)

        acc.custom_sync_outputs(callback)
        acc.compute(kernel, filled(acc, src, numbers(3000, length)), out, count)

    run(acc, lengths, send)
    expected = [item for length in lengths for item in (*numbers(length, length + 1), length)]
    assert np.fromfile(tmp_path / "target", np.int32).tolist() == expected


def test_a_remote_buffer_can_be_written_to_a_file_but_not_synced_to_the_host(acc, tmp_path):
    src, scratch = pools(acc, vpp.input, vpp.remote)

    def send():
        def callback():
            with pytest.raises(vpp.UsageError, match="no host side"):
                acc.sync_output(out)
            acc.sync_output_to_file(out, tmp_path / "target")

        out = acc.alloc_buf(scratch, 3)
        acc.custom_sync_outputs(callback)
        acc.compute(increment, filled(acc, src, numbers(3)), out)

    run_once(acc, send)
    assert np.fromfile(tmp_path / "target", np.int32).tolist() == [1, 2, 3]

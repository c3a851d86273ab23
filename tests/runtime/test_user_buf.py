"""Borrowed arrays: NumPy's in every layout, and device arrays."""

import weakref

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import ByDLPack
from tests.runtime.kit import (
    Caller,
    copy,
    increment,
    nothing,
    numbers,
    pinned_array,
    pools,
    run,
    run_once,
)
from tests.support import HAS_CUPY, REAL_GPU

needs_cupy = pytest.mark.skipif(not HAS_CUPY, reason="needs CuPy")


def misaligned(count):
    return np.zeros(4 * count + 1, np.uint8)[1:].view(np.int32)


LAYOUTS = {
    "contiguous": lambda count: np.zeros(count, np.int32),
    "strided": lambda count: np.zeros(3 * count, np.int32)[::3],
    "reversed": lambda count: np.zeros(count, np.int32)[::-1],
    "fortran": lambda count: np.zeros((count // 2, 2), np.int32, order="F"),
    "misaligned": misaligned,
    "pinned": pytest.param(pinned_array, marks=needs_cupy),
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
counts = pytest.mark.parametrize("count", [0, 6, 20_000])


def counting(layout, count):
    array = layout(count)
    array.flat = numbers(count)
    return array


@layouts
@counts
def test_a_read_only_input_arrives_and_the_output_lands_in_the_callers_array(acc, layout, count):
    src, dst = pools(acc)
    data, out = counting(layout, count), layout(count)
    data.setflags(write=False)

    def receive():
        assert np.array_equal(acc.get_buf(src), data)
        assert np.array_equal(acc.get_buf(dst), data + 1)
        return out.copy()

    def send():
        acc.compute(increment, acc.user_buf(src, data), acc.user_buf(dst, out))

    assert np.array_equal(run_once(acc, send, receive), data + 1)


@layouts
@counts
def test_a_bidirectional_array_changes_in_place(acc, layout, count):
    [pool] = pools(acc, vpp.bidirectional)
    array = counting(layout, count)

    def send():
        buffer = acc.user_buf(pool, array)
        acc.compute(increment, buffer, buffer)

    run_once(acc, send)
    assert np.array_equal(array.ravel(), numbers(count, 1))


@layouts
@pytest.mark.parametrize("device", ["emu", pytest.param("cuda", marks=needs_cupy)])
def test_a_partial_sync_touches_only_its_range_of_the_array(acc, layout):
    src, dst = pools(acc)
    out = layout(6)
    out[...] = 0

    def send():
        buffer = acc.user_buf(dst, out)
        acc.custom_sync_outputs(lambda: acc.sync_output(buffer, 3, 1))
        acc.compute(increment, acc.user_buf(src, counting(layout, 6)), buffer)

    run_once(acc, send)
    assert out.ravel().tolist() == [0, 2, 3, 4, 0, 0]


def test_interleaved_outputs_of_many_iterations_leave_each_other_alone(acc):
    src, dst = pools(acc)
    data, out = numbers(400).reshape(20, 20), np.zeros((20, 20), np.int32)

    def send(column):
        acc.compute(
            increment, acc.user_buf(src, data[:, column]), acc.user_buf(dst, out[:, column])
        )

    run(acc, range(20), send)
    assert np.array_equal(out, data + 1)


def test_a_broadcast_array_and_a_memory_map_are_inputs(acc, tmp_path):
    src, dst = pools(acc)
    numbers(4).tofile(tmp_path / "data")
    arrays = [np.broadcast_to(np.int32(7), 4), np.memmap(tmp_path / "data", np.int32, "r")]

    def send(array):
        acc.compute(increment, acc.user_buf(src, array), acc.alloc_buf(dst, 4))

    assert run(acc, arrays, send, lambda: acc.get_buf(dst).tolist()) == [[8] * 4, [1, 2, 3, 4]]


def test_a_write_through_the_buffer_before_compute_arrives(acc):
    src, dst = pools(acc)

    def send():
        buffer = acc.user_buf(src, numbers(6)[::2])
        buffer[0] = 50
        acc.compute(increment, buffer, acc.alloc_buf(dst, 3))

    assert run_once(acc, send, lambda: acc.get_buf(dst).tolist()) == [51, 3, 5]


def test_an_array_is_held_until_it_is_received_and_is_left_writable(acc):
    [src] = pools(acc, vpp.input)
    own = numbers(4)

    def send():
        array = numbers(4)
        acc.set_handle(weakref.ref(array))
        acc.compute(nothing, acc.user_buf(src, array))

    watched, alive = run_once(acc, send, lambda: (acc.get_handle(), acc.get_handle()() is not None))
    assert alive
    assert watched() is None
    run_once(acc, lambda: acc.compute(nothing, acc.user_buf(src, own)))
    assert own.flags.writeable


def test_on_the_cpu_a_contiguous_array_is_not_copied():
    array, shared = numbers(4), []

    def look(given):
        shared.append(np.shares_memory(given, array))

    with Caller("cpu") as acc:
        [src] = pools(acc, vpp.input)
        run_once(acc, lambda: acc.compute(look, acc.user_buf(src, array)))
    assert shared == [True]


@pytest.mark.parametrize(
    ("direction", "array", "error"),
    [
        (vpp.input, [1, 2], TypeError),
        (vpp.input, np.zeros(2, np.float32), TypeError),
        (vpp.input, np.zeros(2, ">i4"), TypeError),
        (vpp.output, np.frombuffer(bytes(8), np.int32), ValueError),
        (vpp.remote, numbers(2), vpp.UsageError),
    ],
)
def test_an_array_that_does_not_suit_the_pool_is_refused_at_the_call(acc, direction, array, error):
    [pool] = pools(acc, direction)

    def send():
        with pytest.raises(error):
            acc.user_buf(pool, array)
        acc.alloc_buf(pool, 2)

    run_once(acc, send)


def test_a_foreign_host_array_is_borrowed(acc):
    src, dst = pools(acc)

    def send():
        acc.compute(increment, acc.user_buf(src, ByDLPack(numbers(3))), acc.alloc_buf(dst, 3))

    assert run_once(acc, send, lambda: acc.get_buf(dst).tolist()) == [1, 2, 3]


@needs_cupy
@pytest.mark.parametrize("device", ["cuda"])
class TestDeviceArrays:
    @pytest.mark.parametrize("wrap", [lambda array: array, ByDLPack], ids=["cupy", "foreign"])
    def test_the_job_follows_a_slow_writer_on_the_callers_stream(self, acc, wrap):
        """The stand-in's streams are as slow as can be: they run only when something waits."""
        src, dst = pools(acc)
        steps, count = (200, 1 << 22) if REAL_GPU else (3, 8)
        theirs = acc.xp.cuda.Stream(non_blocking=True)

        def send(_):
            with theirs:
                array = acc.xp.zeros(count, np.int32)
                for _ in range(steps):
                    increment(array, array)
                borrowed = acc.user_buf(src, wrap(array))
            acc.compute(copy, borrowed, acc.alloc_buf(dst, count))

        results = run(acc, range(4), send, lambda: np.unique(acc.get_buf(dst)).tolist())
        assert results == [[steps]] * 4
        assert acc.stats().bytes_to_device == 0

    @pytest.mark.parametrize("direction", [vpp.output, vpp.bidirectional, vpp.remote])
    def test_an_output_lands_in_it_without_crossing(self, acc, direction):
        src, dst = pools(acc, vpp.input, direction)
        out = acc.xp.empty(6, np.int32)

        def send():
            acc.compute(increment, acc.user_buf(src, numbers(4)), acc.user_buf(dst, out[2:]))

        assert run_once(acc, send, lambda: out[2:].tolist()) == [1, 2, 3, 4]
        assert acc.stats().bytes_to_host == 0

    def test_one_that_an_accelerator_cannot_reach_is_refused(self, acc):
        array = acc.xp.empty(4, np.int32)
        with Caller("cpu") as on_cpu, pytest.raises(vpp.UsageError, match="device"):
            [src] = pools(on_cpu, vpp.input)
            run_once(on_cpu, lambda: on_cpu.user_buf(src, array))

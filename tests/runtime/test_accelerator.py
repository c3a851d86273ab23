"""The class: its arguments, its kernel's surroundings, its units' states, and closing."""

import pydoc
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


def test_overriding_compute_is_a_type_error_that_names_kernel():
    with pytest.raises(TypeError, match=r"compute.*kernel"):

        class Ported(vpp.VPP_ACC):
            def compute(self, x):
                pass


def test_a_subclass_needs_a_kernel():
    class Empty(vpp.VPP_ACC):
        pass

    with pytest.raises(TypeError, match="kernel"):
        Empty()


def test_a_constructor_that_skips_the_base_class_is_told():
    class Forgetful(Caller):
        def __init__(self):
            pass

    with pytest.raises(vpp.UsageError, match=r"super\(\).__init__"):
        Forgetful().create_bufpool(vpp.input)


@pytest.mark.parametrize("name", ["ncu", "depth", "memory_limit"])
@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_a_bad_count_is_named(name, value, error):
    with pytest.raises(error, match=name):
        Caller(**{name: value})


@pytest.mark.parametrize("name", ["ncu", "depth"])
def test_nothing_could_run_with_zero(name):
    with pytest.raises(ValueError, match=name):
        Caller(**{name: 0})


def test_ncu_is_the_argument_else_the_classs_else_the_devices(device):
    class Three(Caller):
        NCU = 3

    with Three(device, ncu=5) as given, Three(device) as by_class, Caller(device) as tuned:
        assert (len(given.states()), len(by_class.states())) == (5, 3)
        assert len(tuned.states()) >= 1


def test_a_kernel_gets_its_devices_arrays_and_other_arguments_unchanged(acc, device):
    [src] = pools(acc, vpp.input)
    token, seen = object(), []

    def look(array, plain, *, nested, self):
        seen.extend([type(array), type(nested["deep"][0]), acc.xp, acc.device, plain, self])
        seen.extend([array.shape, array.dtype, isinstance(acc.stream, vpp.Stream)])

    def send():
        buffer = acc.alloc_buf(src, (2, 3))
        acc.compute(look, buffer, token, nested={"deep": [buffer]}, self="free to use")

    run_once(acc, send)
    xp = pytest.importorskip("cupy") if device == "cuda" else np
    assert seen[:6] == [xp.ndarray, xp.ndarray, xp, vpp.get_device(device), token, "free to use"]
    assert seen[6:] == [(2, 3), np.int32, True]


def test_in_a_kernel_the_jobs_device_and_stream_are_cupys_current_ones(gpu):
    def look():
        cuda = acc.xp.cuda
        return cuda.Device().id, cuda.get_current_stream().ptr == acc.stream.ptr != 0

    with Caller("cuda:1") as acc:
        future = run_once(acc, lambda: acc.set_handle(acc.compute(look)), acc.get_handle)
    assert future.result() == (1, True)


@pytest.mark.parametrize("device", ["cpu", "emu"])
@pytest.mark.parametrize("made_by", ["alloc_buf", "slice", "user_buf", "file_buf", "resident_buf"])
def test_a_kernel_cannot_write_its_inputs(acc, made_by, tmp_path):
    [src] = pools(acc, vpp.input, file_mode=vpp.h2c)
    numbers(4).tofile(tmp_path / "input")
    make = {
        "alloc_buf": lambda: acc.alloc_buf(src, 4),
        "slice": lambda: acc.alloc_buf(src, 4)[1:],
        "user_buf": lambda: acc.user_buf(src, numbers(4)),
        "file_buf": lambda: acc.file_buf(src, tmp_path / "input"),
        "resident_buf": lambda: acc.resident_buf(numbers(4)),
    }[made_by]
    with pytest.raises(ValueError, match="read-only"):
        run_once(acc, lambda: acc.compute(lambda array: array.fill(0), make()))


@pytest.mark.parametrize("count", [0, 5, 20_000])
def test_returned_arrays_reach_the_caller_as_numpy_and_are_never_overwritten(device, count):
    def wrap(array):
        return array, [array[1:], {"deep": (array,)}], "text"

    with Caller(device, depth=1) as acc:
        [src] = pools(acc, vpp.input)
        futures = []
        batches = [numbers(count, start) for start in range(4)]
        run(acc, batches, lambda batch: futures.append(acc.compute(wrap, filled(acc, src, batch))))
    for batch, future in zip(batches, futures, strict=True):
        whole, [tail, mapping], text = future.result()
        assert {type(whole), type(tail), type(mapping["deep"][0])} == {np.ndarray}
        assert np.array_equal(whole, batch)
        assert np.array_equal(tail, whole[1:])
        assert np.array_equal(mapping["deep"], [whole])
        assert (type(mapping["deep"]), text) == (tuple, "text")


class Accumulator(vpp.VPP_ACC):
    def setup(self):
        return self.xp.zeros(4, np.int32), self.stream, []

    def kernel(self, index):
        total, stream, indices = self.state
        assert stream is self.stream
        increment(total, total)
        indices.append(index)
        return total


@pytest.mark.parametrize("ncu", [1, 3])
def test_each_unit_is_set_up_once_and_runs_its_jobs_in_order(device, ncu):
    with Accumulator(device, ncu=ncu) as acc:
        run(acc, range(20), acc.compute)
        first = acc.states()
        run(acc, range(20, 40), acc.compute)
        states = acc.states()
    assert [id(state) for state in states] == [id(state) for state in first]
    assert len({id(stream) for _, stream, _ in states}) == ncu
    assert sorted(index for *_, indices in states for index in indices) == list(range(40))
    for total, _, indices in states:
        assert indices == sorted(indices)
        assert total.tolist() == [len(indices)] * 4


def test_a_returned_state_is_a_snapshot(device):
    with Accumulator(device, ncu=1) as acc:
        futures = []
        run(acc, range(5), lambda index: futures.append(acc.compute(index)))
    assert [future.result()[0] for future in futures] == [1, 2, 3, 4, 5]


def test_states_are_none_without_setup_and_refused_during_a_run(acc):
    acc.send_each([0], lambda _: acc.compute(nothing))
    with pytest.raises(vpp.UsageError, match=r"[Jj]oin"):
        acc.states()
    acc.receive_all()
    acc.join()
    assert acc.states() == [None, None]


def test_a_run_can_follow_a_run_and_a_call(acc):
    def send(item):
        acc.set_handle(acc.compute(identity, item))

    for word in ("first", "second"):
        assert "".join(run(acc, word, send, lambda: acc.get_handle().result())) == word
        assert acc.submit(identity, word).result() == word


def test_leaving_the_block_joins_the_run(device):
    received = []
    with Caller(device, depth=1) as acc:
        acc.send_each(range(20), lambda _: acc.compute(nothing))
        acc.receive_all(lambda: received.append(None))
    assert len(received) == 20


def test_an_exception_that_leaves_the_block_cancels_an_endless_run(device):
    going = threading.Event()
    with pytest.raises(KeyError, match="mine"), Caller(device) as acc:
        acc.send_while(lambda: bool(acc.compute(nothing)))
        acc.receive_all(going.set)
        assert going.wait(PATIENCE_S)
        raise KeyError("mine")
    iterations = acc.stats().iterations
    time.sleep(GLANCE_S)
    assert acc.stats().iterations == iterations


def test_close_releases_threads_and_memory_and_may_be_repeated(device):
    def in_use():
        return [vpp.get_device(device).memory_stats(pinned=p).in_use_bytes for p in (False, True)]

    memory, threads = in_use(), set(threading.enumerate())
    acc = Caller(device)
    src, dst = pools(acc, capacity=100)
    table = acc.resident_buf(numbers(100))
    run_once(acc, lambda: acc.compute(nothing, table, acc.alloc_buf(src, 9), acc.alloc_buf(dst, 9)))
    acc.close()
    acc.close()
    assert set(threading.enumerate()) <= threads
    assert np.less_equal(in_use(), memory).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda acc: acc.send_while(nothing),
        lambda acc: acc.receive_all(),
        lambda acc: acc.create_bufpool(vpp.input),
        lambda acc: acc.resident_buf(numbers(1)),
        lambda acc: acc.submit(nothing),
        lambda acc: acc.__enter__(),
    ],
)
def test_a_closed_accelerator_says_so(use):
    acc = Caller()
    acc.close()
    with pytest.raises(vpp.UsageError, match="closed"):
        use(acc)


def test_states_and_our_streams_leave_the_callers_current_stream_alone(gpu):
    cupy = pytest.importorskip("cupy")
    theirs = cupy.cuda.Stream(non_blocking=True).use()
    try:
        with Accumulator("cuda") as acc:
            assert len(acc.states()) == 2
            assert cupy.cuda.get_current_stream() is theirs
            with acc.device.create_stream():
                pass
            assert cupy.cuda.get_current_stream() is theirs
    finally:
        cupy.cuda.Stream.null.use()


def test_a_kernel_that_changes_the_current_stream_or_device_misleads_no_later_job(gpu):
    cuda = pytest.importorskip("cupy").cuda

    def look_and_meddle():
        with cuda.Stream():
            pass
        found = cuda.Device().id, cuda.get_current_stream().ptr == acc.stream.ptr
        cuda.Stream(non_blocking=True).use()
        cuda.Device(1).use()
        return found

    with Caller("cuda:0", ncu=1) as acc:
        assert list(acc.map([look_and_meddle] * 3)) == [(0, True)] * 3


def test_setup_runs_on_its_units_own_thread_even_for_states(device):
    class Placed(vpp.VPP_ACC):
        def setup(self):
            return threading.current_thread()

        def kernel(self):
            return self.state is threading.current_thread()

    with Placed(device, ncu=3) as acc:
        assert len(set(acc.states())) == 3
        assert acc.submit().result()


@pytest.mark.parametrize(
    "call",
    [
        lambda: Caller.create_bufpool(vpp.input),
        lambda: Caller.create_bufpool(vpp.input, vpp.p2p),
        lambda: Caller.send_while(nothing),
        lambda: Caller.compute(1, 2),
        Caller.join,
    ],
)
def test_a_call_on_the_class_as_in_vitis_is_told_to_use_an_instance(call):
    with pytest.raises(TypeError, match="Call it on an instance"):
        call()


def test_help_shows_kernel_which_a_later_base_class_may_still_supply():
    class Mixin:
        def kernel(self):
            return "mixed in"

    class Mixed(vpp.VPP_ACC, Mixin):
        pass

    text = pydoc.render_doc(vpp.VPP_ACC, renderer=pydoc.plaintext)
    assert "kernel(self, *args" in text and "Every subclass defines it" in text
    assert "alloc_buf(self, pool" in text and "join(self, timeout" in text
    with Mixed() as acc:
        assert acc.submit().result() == "mixed in"

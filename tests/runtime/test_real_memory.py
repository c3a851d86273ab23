"""The memory that is really in use, and what happens when a card runs out of it."""

import gc
import itertools
import threading

import numpy as np
import pytest

import vppacc as vpp
from tests import faults
from tests.runtime.kit import PATIENCE_S, Caller, copy, identity, nothing, numbers, pools, run
from tests.support import leave_free

KIB, MIB = 1 << 10, 1 << 20


def in_use(acc):
    return np.array(faults.bytes_in_use([acc.device]))


@pytest.mark.parametrize("form", ["run", "map", "submit"])
def test_real_use_stays_within_the_limit_and_its_rounding(device, form):
    limit, sizes, seen = 2560 * KIB, [2048 * KIB] + [65 * KIB] * 60, []

    def look(_):
        seen.append(in_use(acc) - before)

    with Caller(device, depth=64, memory_limit=limit) as acc:
        before, pool = in_use(acc), acc.create_bufpool(vpp.input)
        arrays = [np.zeros(size, np.uint8) for size in sizes]
        if form == "run":
            run(acc, sizes, lambda size: acc.compute(look, acc.alloc_buf(pool, size)))
        elif form == "map":
            list(acc.map(itertools.repeat(look), arrays))
        else:
            for future in [acc.submit(look, array) for array in arrays]:
                future.result()
        assert acc.stats().peak_bytes <= limit
    assert len(seen) == len(sizes)
    assert 2048 * KIB <= np.max(seen) <= 1.25 * limit


def test_calls_that_must_wait_lie_in_ordinary_memory(device):
    gate = threading.Event()
    with Caller(device, ncu=1, depth=2) as acc:
        before = in_use(acc)
        futures = [
            acc.submit(lambda x: gate.wait(PATIENCE_S) and x, np.full(256 * KIB, index, np.uint8))
            for index in range(80)
        ]
        held = in_use(acc) - before
        gate.set()
        assert [set(future.result().tolist()) for future in futures] == [{i} for i in range(80)]
    assert held[1] == 2 * 256 * KIB


def test_a_call_that_has_a_place_is_copied_only_once(device):
    """A second copy would be the readers' work."""
    with Caller(device, depth=2) as acc:
        arrays = itertools.repeat(np.zeros(128 * KIB, np.uint8), 40)
        assert len(list(acc.map(itertools.repeat(len), arrays))) == 40
        assert acc.stats().stages["read"].seconds == 0


@pytest.mark.parametrize("layout", ["contiguous", "strided", "fortran", "big-endian"])
@pytest.mark.parametrize("must_wait", [False, True])
def test_a_large_argument_is_copied_whole_before_submit_returns(device, layout, must_wait):
    values = numbers(3 * 150_001).reshape(3, -1)
    array = {
        "contiguous": values.copy,
        "strided": lambda: np.repeat(values, 2, axis=1)[:, ::2],
        "fortran": lambda: np.asfortranarray(values),
        "big-endian": lambda: values.astype(">i4"),
    }[layout]()
    gate = threading.Event()
    with Caller(device, ncu=1, depth=1 if must_wait else 2) as acc:
        acc.submit(gate.wait, PATIENCE_S)
        future = acc.submit(identity, array)
        array[...] = -1
        gate.set()
        assert np.array_equal(future.result(), values)


def test_map_waits_when_the_card_is_full(gpu):
    with Caller("cuda", depth=12) as acc:
        leave_free(acc.device, gpu, 3 * MIB)
        batches = (np.full(MIB, index, np.uint8) for index in range(12))
        firsts = acc.map(itertools.repeat(lambda x: x[:1]), batches)
        assert [first[0] for first in firsts] == list(range(12))


@pytest.mark.parametrize("place", ["setup", "kernel"])
def test_the_cache_gives_way_to_the_users_own_arrays(gpu, place):
    calls = []

    class Greedy(vpp.VPP_ACC):
        def take(self, where):
            calls.append(where)
            return self.xp.empty(3 * MIB if where == place else 0, np.uint8).nbytes

        def setup(self):
            return self.take("setup")

        def kernel(self):
            return self.state + self.take("kernel")

    with Greedy("cuda", ncu=1) as acc:
        leave_free(acc.device, gpu, 4 * MIB)
        acc.device.preallocate(3 * MIB)
        assert acc.submit().result() == 3 * MIB
    assert calls == ["setup", "kernel"]


def test_buffers_that_are_kept_for_later_iterations_give_way_too(gpu):
    received = threading.Semaphore(0)

    def send(index):
        if index < 3:
            return acc.compute(nothing, acc.alloc_buf(pool, MIB))
        for _ in range(3):
            assert received.acquire(timeout=PATIENCE_S)
        return acc.compute(lambda: acc.xp.empty(2 * MIB, np.uint8).nbytes)

    with Caller("cuda", depth=4) as acc:
        pool = acc.create_bufpool(vpp.remote)
        leave_free(acc.device, gpu, 3 * MIB + MIB // 2)
        assert len(run(acc, range(4), send, received.release)) == 4


def test_a_kernel_that_can_never_have_its_array_runs_once_and_fails_with_cupys_error(gpu):
    calls = []
    with Caller("cuda") as acc:
        leave_free(acc.device, gpu, MIB)
        future = acc.submit(lambda: calls.append(1) or acc.xp.empty(1 << 30, np.uint8))
        assert type(future.exception()) is acc.xp.cuda.memory.OutOfMemoryError
    assert calls == [1]


def test_the_users_allocator_serves_a_kernel(gpu):
    cupy = pytest.importorskip("cupy")
    pool, usual = cupy.cuda.MemoryPool(), cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        with Caller("cuda") as acc:
            acc.submit(lambda: cupy.empty(512, np.uint8).nbytes).result()
    finally:
        cupy.cuda.set_allocator(usual)
    assert pool.total_bytes() == 512


def test_a_setup_that_sets_an_allocator_fails_and_is_not_run_twice(gpu):
    cupy, calls = pytest.importorskip("cupy"), []

    class Choosing(Caller):
        def setup(self):
            calls.append(1)
            cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)

    with Choosing("cuda") as acc, pytest.raises(ValueError, match="global allocator"):
        acc.submit(int).result()
    assert calls == [1]


KEEPERS = {
    "the array": lambda acc, pool, buffer: acc.get_buf(pool),
    "a view": lambda acc, pool, buffer: acc.get_buf(pool)[1:],
    "a memoryview": lambda acc, pool, buffer: memoryview(acc.get_buf(pool)),
    "a DLPack view": lambda acc, pool, buffer: np.from_dlpack(acc.get_buf(pool)),
    "the host side of a slice": lambda acc, pool, buffer: buffer[1:][1:].host,
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_a_buffer_is_not_used_again_while_any_view_of_it_is_kept(device, keep):
    def send(index):
        buffer = acc.alloc_buf(pool, 4)
        buffer[...] = index
        acc.set_handle(buffer)
        acc.compute(nothing, buffer)

    with Caller(device, depth=1) as acc:
        [pool] = pools(acc, vpp.bidirectional)
        kept = run(acc, range(5), send, lambda: keep(acc, pool, acc.get_handle()))
    assert [view[-1] for view in kept] == list(range(5))


@pytest.mark.parametrize("part", [identity, lambda buffer: buffer[1:][1:]], ids=["whole", "slice"])
def test_a_buffer_that_is_kept_stays_dead_in_later_iterations(device, part):
    kept = []

    def send(_):
        buffer = acc.alloc_buf(pool, 4)
        for old in kept:
            with pytest.raises(vpp.UsageError, match="ended"):
                old[0] = 1
        kept.append(part(buffer))
        acc.compute(nothing, buffer)

    with Caller(device, depth=1) as acc:
        [pool] = pools(acc, vpp.output)
        assert len(run(acc, range(4), send)) == 4


@pytest.mark.parametrize(
    ("field", "value"), [("shape", (2, 2)), ("dtype", np.uint32), ("writeable", False)]
)
@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
def test_what_a_receiver_does_to_its_array_reaches_no_later_iteration(device, field, value):
    def send(_):
        acc.compute(copy, acc.user_buf(src, numbers(4)), acc.alloc_buf(dst, 4))

    def receive():
        array = acc.get_buf(dst)
        found = array.tolist(), array.dtype, array.flags.writeable
        setattr(array.flags if field == "writeable" else array, field, value)
        return found

    with Caller(device, depth=1) as acc:
        src, dst = pools(acc)
        assert run(acc, range(4), send, receive) == [([0, 1, 2, 3], np.int32, True)] * 4


@pytest.mark.parametrize("how", ["state", "drained", "drained to its failure"])
def test_a_dropped_accelerator_ends_its_threads_and_frees_its_memory(device, how):
    class Circular(Caller):
        def setup(self):
            return self, self.xp.zeros(3)

    def use():
        acc = (Circular if how == "state" else Caller)(device)
        table = acc.resident_buf(numbers(9))
        if how == "state":
            return acc.submit(len, table).result()
        acc.send_each([1, 1, how == "drained"], lambda n: acc.compute(lambda _: 1 / n, table))
        try:
            while acc.receive_one_in_order(nothing):
                pass
        except ZeroDivisionError:
            assert how != "drained"

    before, memory = faults.our_threads(), faults.bytes_in_use([vpp.get_device(device)])
    use()
    faults.wait_for_threads(before)
    gc.collect()
    assert faults.bytes_in_use([vpp.get_device(device)]) <= memory

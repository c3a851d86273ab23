"""What emu adds: it makes mistakes show, and the same way each time."""

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import Caller, filled, identity, increment, nothing, numbers, pools, run
from vppacc._backends.discovery import open_backend

POISON = np.frombuffer(b"\xa5" * 4, np.int32)[0]


@pytest.fixture
def acc():
    with Caller("emu", depth=1) as accelerator:
        yield accelerator


def test_new_and_reused_memory_is_poisoned_on_both_sides(acc):
    src, dst = pools(acc)
    fresh = []

    def send(_):
        buffers = acc.alloc_buf(src, 100), acc.alloc_buf(dst, 100)
        fresh.append(buffers[0].host.copy())
        fresh.append(acc.compute(identity, buffers[1]).result())
        buffers[0][...] = 1
        acc.compute(increment, *buffers)

    run(acc, range(3), send)
    assert np.array_equal(fresh, np.full((6, 100), POISON))


@pytest.mark.parametrize("count", [8, 5000])
@pytest.mark.parametrize("synced", [0, 3])
def test_what_was_not_synced_is_poison(acc, count, synced):
    src, dst = pools(acc)

    def send(_):
        out = acc.alloc_buf(dst, count)
        acc.custom_sync_outputs((lambda: acc.sync_output(out, synced)) if synced else nothing)
        acc.compute(increment, filled(acc, src, numbers(count)), out)

    expected = [*numbers(synced, 1), *[POISON] * (count - synced)]
    assert run(acc, range(3), send, lambda: acc.get_buf(dst).tolist()) == [expected] * 3


def test_a_kernel_does_not_get_the_host_side(acc):
    [pool] = pools(acc, vpp.bidirectional)
    shared = []

    def send(_):
        buffer = filled(acc, pool, numbers(4))
        host = buffer.host
        acc.compute(lambda array: shared.append(np.shares_memory(array, host)), buffer)

    run(acc, [0], send)
    assert shared == [False]


def test_the_seed_decides_which_copies_run_early(rig_of, monkeypatch):
    def schedule(seed):
        monkeypatch.setenv("VPPACC_EMU_SEED", seed)
        rig = rig_of(open_backend("emu", 0))
        stream, source, block = rig.backend.create_stream(), rig.host(), rig.device()
        early = []
        for value in range(1, 65):
            source[:] = value
            rig.copy(block, source, stream)
            early.append(block[0] == value)
            stream.synchronize()
        return early

    assert schedule("1") == schedule("1") != schedule("2")

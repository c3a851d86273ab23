"""The caches and their accounts."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vppacc as vpp
from tests.benchmarks.memory import churn
from tests.memory.kit import address, contents, in_use, on_cuda, own_accounts
from vppacc._memory.cache import size_class

KIB, MIB = 1 << 10, 1 << 20
either_memory = pytest.mark.parametrize("pinned", [False, True], ids=["device", "pinned"])


def allocate(dev, nbytes, pinned):
    return dev.allocate_pinned(nbytes) if pinned else dev.allocate(nbytes)


def accounts(dev, pinned=False):
    """In use, cached, peak, allocations, frees and hits."""
    return dataclasses.astuple(dev.memory_stats(pinned=pinned))[:6]


@either_memory
def test_each_step_is_counted(dev, pinned):
    small, large = allocate(dev, 1000, pinned), allocate(dev, 4096, pinned)
    assert accounts(dev, pinned) == (5120, 0, 5120, 2, 0, 0)
    large.close()
    assert accounts(dev, pinned) == (1024, 4096, 5120, 2, 0, 0)
    again = allocate(dev, 4000, pinned)
    assert address(again) == address(large)
    assert accounts(dev, pinned) == (5120, 0, 5120, 2, 0, 1)
    small.close()
    dev.trim()
    assert accounts(dev, pinned) == (4096, 0, 5120, 2, 1, 1)


def test_pinned_memory_has_accounts_of_its_own_unless_memory_is_unified(dev):
    with dev.allocate_pinned(KIB):
        assert (in_use(dev, pinned=True), in_use(dev)) == (KIB, KIB * dev.unified_memory)


def test_an_accelerator_draws_on_the_same_accounts(dev):
    class Idle(vpp.VPP_ACC):
        def kernel(self):
            pass

    with Idle(dev) as acc:
        acc.resident_buf(np.zeros(KIB, np.uint8))
        assert in_use(dev) == KIB
    assert accounts(dev)[:2] == (0, KIB)


@on_cuda
def test_trim_really_frees(dev, gpu):
    before = gpu.memory_used()
    dev.allocate(MIB)
    assert gpu.memory_used() == before + MIB
    dev.trim()
    assert gpu.memory_used() == before


@either_memory
def test_preallocated_blocks_serve_later_requests_even_past_the_limit(dev, pinned):
    dev.set_cache_limit(0, pinned=pinned)
    dev.preallocate(1000, 5, pinned=pinned)
    assert accounts(dev, pinned)[:2] == (0, 5 * KIB)
    buffers = [allocate(dev, 1000, pinned) for _ in range(5)]
    stats = dev.memory_stats(pinned=pinned)
    assert (stats.system_allocations, stats.cache_hits) == (5, len(buffers))


@either_memory
def test_the_limit_caps_idle_bytes_and_the_longest_unused_go_first(dev, pinned):
    dev.set_cache_limit(6 * KIB, pinned=pinned)
    for size in (KIB, 2 * KIB, 4 * KIB):
        allocate(dev, size, pinned)
    stats = dev.memory_stats(pinned=pinned)
    assert (stats.cached_bytes, stats.system_frees, stats.cache_limit) == (6 * KIB, 1, 6 * KIB)
    dev.set_cache_limit(0, pinned=pinned)
    assert accounts(dev, pinned)[1] == 0


def test_the_limit_holds_in_a_program_that_makes_no_further_call(dev):
    dev.set_cache_limit(0)
    dev.allocate(KIB)
    while not dev._device_cache._frees:
        time.sleep(0.01)
    assert dev._device_cache._cached == 0


def test_bad_sizes_are_refused(dev):
    for call in (dev.preallocate, dev.set_cache_limit, lambda count: dev.preallocate(1, count)):
        with pytest.raises(ValueError, match="at least 0"):
            call(-1)
        with pytest.raises(TypeError, match="whole number"):
            call("1M")


@either_memory
@pytest.mark.parametrize("refusals", [1, 2])
def test_a_refusal_empties_the_cache_and_is_tried_once_more(dev, monkeypatch, pinned, refusals):
    kept, grant, asked = allocate(dev, KIB, pinned), dev._backend.allocate, []
    allocate(dev, 2 * KIB, pinned).copy_from(bytes(2 * KIB), stream=dev.create_stream())

    def refuse(nbytes, space):
        asked.append(nbytes)
        if len(asked) <= refusals:
            raise vpp.OutOfMemory("refused")
        return grant(nbytes, space)

    monkeypatch.setattr(dev._backend, "allocate", refuse)
    if refusals == 1:
        allocate(dev, 4 * KIB, pinned)
    else:
        with pytest.raises(vpp.OutOfMemory):
            allocate(dev, 4 * KIB, pinned)
    stats = dev.memory_stats(pinned=pinned)
    assert (asked, stats.system_frees, stats.in_use_bytes) == ([4 * KIB] * 2, 1, kept.nbytes)


@on_cuda
def test_a_full_gpu_gives_up_idle_and_dropped_memory_and_then_names_the_request(dev, gpu):
    dev._backend.xp.get_default_memory_pool().free_all_blocks()
    gpu.limit_memory(4 * MIB)
    assert dev.allocate(3 * MIB).array.size
    with dev.allocate(4 * MIB), pytest.raises(vpp.OutOfMemory, match="1,048,576 bytes"):
        dev.allocate(MIB)
    assert dev.allocate(MIB).nbytes == MIB


@either_memory
def test_with_no_cache_each_buffer_is_an_allocation_of_its_exact_size(device, monkeypatch, pinned):
    monkeypatch.setenv("VPPACC_NO_CACHE", "1")
    with own_accounts(device) as dev:
        dev.set_cache_limit(MIB, pinned=pinned)
        for size in (1001, 1001, 5):
            with allocate(dev, size, pinned) as buffer:
                buffer.copy_from(bytes(size))
                assert in_use(dev, pinned) == size
        assert accounts(dev, pinned) == (0, 0, 1001, 3, 3, 0)


@given(st.integers(256, 1 << 48))
def test_rounding_adds_under_a_quarter(nbytes):
    assert nbytes <= size_class(nbytes) < 1.25 * nbytes
    assert size_class(size_class(nbytes)) == size_class(nbytes)


def test_ten_thousand_mixed_allocations_come_from_the_cache_with_little_waste(dev):
    seen = churn(dev, count=10_000, largest=MIB)
    assert seen.served >= 0.99
    assert seen.wasted <= 0.25


def test_so_do_they_with_many_alive_once_the_cache_is_warm(dev):
    _, warm = (churn(dev, 10_000, 64 * KIB, alive=64, seed=seed) for seed in (1, 2))
    assert warm.served >= 0.99


def test_threads_never_share_a_block_and_the_accounts_add_up(dev):
    def work(stamp):
        seen = set()
        for _ in range(40):
            seen.update(contents(dev.upload(np.full(8, stamp))))
        return seen

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{0}, {1}, {2}, {3}]
    stats = dev.memory_stats()
    assert (stats.in_use_bytes, stats.system_allocations + stats.cache_hits) == (0, 160)

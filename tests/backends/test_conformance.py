"""What every back end promises. Its waits are in test_waits.py."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np
import pytest

import vppacc as vpp
from vppacc._backends.interface import Space, current_stream

CLOCK_SLACK_S = 1


def test_describes_itself(rig, device):
    backend = rig.backend
    properties = backend.properties()
    assert (backend.kind, backend.index) == (device, 0)
    assert backend.xp.__name__ == ("cupy" if device == "cuda" else "numpy")
    assert backend.unified == (device == "cpu")
    assert backend.default_ncu >= 1
    assert properties.model
    assert properties.processors >= 1
    assert (properties.compute_capability is not None) == (device == "cuda")
    assert 0 < backend.free_memory() <= properties.total_memory


@pytest.mark.parametrize("space", Space)
def test_blocks_are_aligned_and_apart(rig, space):
    addresses = sorted(rig.allocate(space) for _ in range(8))
    assert all(address % 256 == 0 for address in addresses)
    assert min(np.diff(addresses)) >= 256


@pytest.mark.parametrize("space", Space)
def test_refuses_more_memory_than_there_is_and_goes_on(rig, space):
    with pytest.raises(vpp.OutOfMemory):
        rig.backend.allocate(1 << 50, space)
    rig.backend.check()
    assert rig.allocate(space)


@pytest.mark.parametrize("shape", [(), (0,), (6,), (2, 3), (3, 0)])
@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.complex128])
def test_a_view_is_a_contiguous_array_at_the_address(rig, shape, dtype):
    address = rig.allocate(Space.DEVICE)
    array = rig.backend.view(address, shape, np.dtype(dtype), None)
    assert type(array) is rig.backend.xp.ndarray
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (shape, dtype, True)
    assert not array.size or rig.backend.address(array) == address


def test_a_slice_of_a_view_keeps_the_owner_alive(rig):
    class Owner:
        pass

    owner, address = Owner(), rig.allocate(Space.DEVICE)
    watched = weakref.ref(owner)
    tail = rig.backend.view(address, (8,), np.dtype(np.int32), owner)[3:]
    del owner
    assert watched() is not None
    assert rig.backend.address(tail) == address + 12
    del tail
    assert watched() is None


def test_a_stream_copies_between_all_spaces_in_order(rig):
    stream = rig.backend.create_stream()
    route = [rig.host(np.arange(256)), rig.device(), rig.device(), rig.host()]
    for step in range(3):
        rig.copy(route[step + 1], route[step], stream)
    stream.synchronize()
    assert route[-1].tolist() == list(range(256))


@pytest.mark.parametrize("nbytes", [0, 1, 77])
def test_a_copy_touches_only_its_range(rig, nbytes):
    stream, block, result = rig.backend.create_stream(), rig.device(), rig.host()
    rig.copy(block, rig.host(1), stream)
    rig.backend.copy(rig.backend.address(block) + 3, rig.host(2).ctypes.data, nbytes, stream)
    rig.copy(result, block, stream)
    stream.synchronize()
    assert result.tolist() == [1] * 3 + [2] * nbytes + [1] * (253 - nbytes)


def test_an_event_may_be_awaited_again_and_after_its_stream_is_gone(rig):
    stream, block, result = rig.backend.create_stream(), rig.device(), rig.host()
    rig.copy(block, rig.host(7), stream)
    rig.copy(result, block, stream)
    event = stream.record()
    del stream
    event.synchronize()
    event.synchronize()
    assert set(result) == {7}


def test_new_streams_work_after_one_was_collected_in_a_cycle(rig):
    cycle = [rig.backend.create_stream()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    streams = [rig.backend.create_stream() for _ in range(4)]
    for stream in streams:
        stream.synchronize()
    assert len({stream.ptr for stream in streams}) == (4 if rig.backend.kind == "cuda" else 1)


def test_events_tell_the_time_of_the_hosts_clock(rig):
    stream = rig.backend.create_stream()
    before = perf_counter()
    first = stream.record()
    rig.copy(rig.device(), rig.host(), stream)
    second = stream.record()
    second.synchronize()
    times = [before - CLOCK_SLACK_S, first.time(), second.time(), perf_counter() + CLOCK_SLACK_S]
    assert times == sorted(times)


def test_the_current_stream_nests_and_belongs_to_one_thread(rig):
    outer, inner = rig.backend.create_stream(), rig.backend.create_stream()
    with outer, ThreadPoolExecutor(1) as other:
        with pytest.raises(KeyError), inner as entered:
            assert current_stream() is entered is inner
            raise KeyError
        assert current_stream() is outer
        assert other.submit(current_stream).result() is None
    assert current_stream() is None


def test_only_a_gpus_stream_has_a_pointer(rig, device):
    assert bool(rig.backend.create_stream().ptr) == (device == "cuda")


def test_ordinary_memory_needs_staging_unless_memory_is_unified(rig):
    assert rig.backend.is_pinned(np.zeros(8).ctypes.data) == rig.backend.unified


def test_a_host_array_is_not_borrowed(rig):
    assert rig.backend.borrow(np.zeros(8)) is None


def test_threads_share_a_stream(rig):
    stream, start = rig.backend.create_stream(), threading.Barrier(4)

    def round_trips(first):
        source, block, result = rig.host(), rig.device(), rig.host()
        rig.backend.activate()
        start.wait()
        seen = []
        for value in range(first, first + 20):
            source[:] = value
            rig.copy(block, source, stream)
            rig.copy(result, block, stream)
            stream.synchronize()
            seen += set(result)
        return seen

    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(round_trips, range(0, 80, 20)))
    assert np.ravel(seen).tolist() == list(range(80))


def test_a_source_that_does_not_compile_is_quoted(rig):
    with pytest.raises(vpp.CompileError, match="no_such_name"):
        rig.backend.compile("__global__ void broken() { no_such_name = 1; }", "broken", ())

"""Devices, their streams and their events."""

import gc
import math

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import contents, numbers, on_cuda, second, xp_of


def test_a_device_describes_itself(device):
    found = vpp.get_device(device)
    assert found in vpp.devices()
    assert vpp.get_device(found.name) is found
    assert (found.kind, found.index, str(found)) == (device, 0, found.name)
    assert found.model in repr(found)
    assert found.processors >= 1
    assert 0 < found.free_memory <= found.total_memory
    assert found.unified_memory == (device == "cpu")
    assert (found.compute_capability is None) == (device != "cuda")


def test_synchronize_ends_the_work_of_every_stream(dev):
    buffers = [dev.allocate(4, np.int32) for _ in range(8)]
    source = dev.upload(numbers(4))
    ends = [buffer.copy_from(source, stream=dev.create_stream()) for buffer in buffers]
    dev.synchronize()
    assert all(end.done for end in ends)


def test_polling_an_event_sees_its_end(dev):
    landing = dev.allocate_pinned(4, np.int32)
    array = landing.array
    end = dev.upload(numbers(4)).copy_to(landing, stream=dev.create_stream())
    while not end.done:
        pass
    assert array.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("across_devices", [False, True])
def test_a_stream_waits_for_anothers_event(dev, across_devices):
    other = second(dev) if across_devices else dev
    writer, reader = dev.create_stream(), other.create_stream()
    source, middle = dev.allocate_pinned(4, np.int32), dev.allocate(4, np.int32)
    target = other.allocate(4, np.int32)
    for value in range(8):
        source.array[:] = value
        reader.wait(middle.copy_from(source, stream=writer))
        target.copy_from(middle, stream=reader).synchronize()
        assert contents(target) == [value] * 4


def test_elapsed_time_waits_for_both_events_and_adds_up(dev):
    stream, buffer = dev.create_stream(), dev.allocate(1 << 16)
    start = stream.record()
    middle = buffer.copy_from(dev.allocate_pinned(1 << 16), stream=stream)
    end = stream.record()
    whole = end.elapsed_since(start)
    assert end.done
    assert whole > 0
    parts = end.elapsed_since(middle) + middle.elapsed_since(start)
    assert math.isclose(whole, parts, rel_tol=1e-3, abs_tol=1e-5)


def test_what_is_no_event_is_refused_at_the_call(dev):
    stream = dev.create_stream()
    with pytest.raises(TypeError, match="None is no event"):
        stream.wait(dev.allocate(1).copy_from(b"x"))
    with pytest.raises(TypeError, match="not a vppacc Event"):
        stream.record().elapsed_since(stream)


def test_array_work_in_a_streams_block_follows_its_copies(dev):
    stream = dev.create_stream()
    buffer = dev.upload(numbers(4), stream=stream)
    with stream:
        buffer.array[...] += 1
        assert contents(buffer) == [1, 2, 3, 4]


def test_our_own_stream_is_foreign_only_to_another_device(dev):
    stream = dev.create_stream()
    assert dev.foreign_stream(stream) is stream
    with pytest.raises(ValueError, match=f"is on {dev}"):
        second(dev).foreign_stream(stream)


@pytest.mark.parametrize("stream", [None, -1, "stream", True])
def test_what_is_no_stream_is_refused(dev, stream):
    with pytest.raises(TypeError, match="stream"):
        dev.foreign_stream(stream)


@on_cuda
@pytest.mark.parametrize("by_pointer", [False, True])
def test_a_foreign_stream_is_ordered_with_its_owners_work_and_outlives_us(dev, by_pointer):
    theirs = xp_of(dev).cuda.Stream(non_blocking=True)
    ours = dev.foreign_stream(theirs.ptr if by_pointer else theirs)
    assert ours.ptr == theirs.ptr
    buffer, landing = dev.upload(numbers(4)), dev.allocate_pinned(4, np.int32)
    with theirs:
        buffer.array[...] += 1
    buffer.copy_to(landing, stream=ours)
    assert landing.array.tolist() == [1, 2, 3, 4]
    del ours, buffer, landing
    dev.synchronize()
    gc.collect()
    theirs.synchronize()


@on_cuda
def test_cupy_takes_our_stream(dev):
    stream = dev.create_stream()
    assert xp_of(dev).cuda.Stream.from_external(stream).ptr == stream.ptr

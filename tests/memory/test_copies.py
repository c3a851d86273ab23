"""Copies in every direction, blocking and on a stream."""

import array
import itertools

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import (
    ByDLPack,
    ByInterface,
    contents,
    in_use,
    numbers,
    on_cuda,
    second,
)


@pytest.fixture(params=[False, True], ids=["blocking", "queued"])
def stream(dev, request):
    return dev.create_stream() if request.param else None


def test_data_passes_between_all_kinds_of_memory(dev, stream):
    kinds = [dev.allocate, dev.allocate, dev.allocate_pinned, dev.allocate_pinned, dev.allocate]
    route = [allocate(100, np.int32) for allocate in kinds]
    back = np.zeros(100, np.int32)
    route[0].copy_from(numbers(100), stream=stream)
    for source, target in itertools.pairwise(route):
        source.copy_to(target, stream=stream)
    end = route[-1].copy_to(back, stream=stream)
    assert isinstance(end, vpp.Event) if stream else end is None
    if stream:
        end.synchronize()
    assert back.tolist() == list(range(100))


@pytest.mark.parametrize("other", ["cpu", "emu:1", "second"])
def test_data_passes_to_another_device_and_back(dev, stream, other):
    other = second(dev) if other == "second" else vpp.get_device(other)
    there = other.allocate(5, np.int32)
    there.copy_from(dev.upload(numbers(5), stream=stream), stream=stream)
    back = dev.upload(there, stream=stream)
    assert (contents(back), back.device) == (list(range(5)), dev)


def test_memory_that_another_devices_stream_read_returns_to_its_own_accounts(dev):
    other = second(dev)
    stream, target = other.create_stream(), other.allocate(4)
    for _ in range(8):
        target.copy_from(dev.upload(b"abcd"), stream=stream)
    dev.trim()
    assert in_use(dev) == 0
    assert target.to_numpy().tobytes() == b"abcd"


@pytest.mark.parametrize("wrap", [lambda array: array, ByDLPack, ByInterface])
@pytest.mark.parametrize("other", ["cpu", "emu:1", "second"])
def test_any_devices_array_is_a_source_and_a_target(device, wrap, other):
    here = vpp.get_device(device)
    there = second(here) if other == "second" else vpp.get_device(other)
    original = here.upload(numbers(4))
    copy = there.upload(wrap(original.array))
    assert (contents(copy), copy.device) == ([0, 1, 2, 3], there)
    copy[2:].copy_to(wrap(original.array[:2]))
    assert contents(original) == [2, 3, 2, 3]
    assert contents(here.upload(wrap(copy.array))) == [0, 1, 2, 3]


def test_a_source_may_be_strided_on_either_side(dev, stream):
    data = numbers(12).reshape(3, 4)
    for source in (data, dev.upload(data).array):
        assert contents(dev.upload(source.T, stream=stream)) == data.T.tolist()
        column = dev.allocate(3, np.int32)
        column.copy_from(source[:, 1], stream=stream)
        assert contents(column) == [1, 5, 9]


@pytest.mark.parametrize(
    "source",
    [b"\1\0\2\0", bytearray(b"\1\0\2\0"), memoryview(b"\1\0\2\0"), array.array("H", [1, 2])],
)
def test_bytes_fill_a_buffer_of_any_dtype(dev, source):
    buffer, back = dev.allocate(2, np.uint16), bytearray(4)
    buffer.copy_from(source)
    buffer.copy_to(back)
    assert (contents(buffer), back) == ([1, 2], b"\1\0\2\0")


def test_a_copy_touches_only_its_slice(dev, stream):
    buffer = dev.upload(b"........")
    buffer[1:3].copy_from(b"ab", stream=stream)
    buffer[5:7].copy_from(buffer[1:3], stream=stream)
    buffer[4:4].copy_from(b"", stream=stream)
    assert buffer.to_numpy().tobytes() == b".ab..ab."


def test_a_blocking_copy_follows_those_queued_on_many_streams(dev):
    buffer, source = dev.allocate(40, np.int32), dev.upload(numbers(40))
    for at in range(40):
        buffer[at : at + 1].copy_from(source[at : at + 1], stream=dev.create_stream())
    assert contents(buffer) == list(range(40))


@on_cuda
def test_a_blocking_copy_follows_the_current_work_of_both_gpus(dev):
    source, target = dev.upload(numbers(4)), second(dev).allocate(4, np.int32)
    source.array[...] += 1
    target.copy_from(source)
    assert contents(target) == [1, 2, 3, 4]


def test_a_queued_copy_keeps_its_host_array_alive(dev):
    stream = dev.create_stream()
    buffers = [dev.upload(np.full(64, value), stream=stream) for value in range(12)]
    assert [contents(buffer)[0] for buffer in buffers] == list(range(12))


def test_a_bad_copy_is_refused_and_changes_nothing(dev, stream):
    buffer = dev.upload(numbers(4))
    frozen = numbers(4)
    frozen.setflags(write=False)
    for copy, other, error, cause in [
        (buffer.copy_from, numbers(5), ValueError, "20 bytes and the target 16"),
        (buffer.copy_from, numbers(4, np.float32), TypeError, "converts nothing"),
        (buffer.copy_from, [0, 1, 2, 3], TypeError, "A list has no memory"),
        (buffer.copy_from, np.array([None, None]), TypeError, "cannot hold"),
        (buffer[1:].copy_from, buffer[:3], ValueError, "overlap"),
        (buffer.copy_to, frozen, ValueError, "read-only"),
        (buffer.copy_to, bytes(16), ValueError, "read-only"),
        (buffer.copy_to, numbers(8)[::2], ValueError, "strided"),
        (buffer.copy_to, dev.allocate(8, np.int32).array[::2], ValueError, "strided"),
    ]:
        with pytest.raises(error, match=cause):
            copy(other, stream=stream)
    assert contents(buffer) == [0, 1, 2, 3]


def test_a_stream_that_cannot_make_the_copy_is_refused(dev):
    with pytest.raises(ValueError, match=f"Use one of {dev}"):
        dev.upload(b"x", stream=second(dev).create_stream())
    with pytest.raises(TypeError, match="not a vppacc Stream"):
        dev.upload(b"x", stream=0)


@on_cuda
def test_queued_copies_stall_nothing_and_overlap(dev, gpu):
    copies = [(dev.allocate(64), dev.allocate_pinned(64), dev.create_stream()) for _ in range(2)]
    with gpu.record() as log:
        for buffer, pinned, stream in copies:
            buffer.copy_from(pinned, stream=stream)
    assert not log.stalls
    assert log.concurrent(*log.uploads)


@on_cuda
@pytest.mark.parametrize("call", ["memcpyAsync", "eventRecord"])
def test_a_refused_copy_is_a_device_error_and_holds_nothing(dev, gpu, stream, call):
    with dev.allocate(4) as buffer:
        gpu.fail(call)
        with pytest.raises(vpp.DeviceError):
            buffer.copy_from(b"abcd", stream=stream)
        dev.synchronize()
    assert in_use(dev) == 0

"""What a buffer is, its slices and views, and when its memory is free again."""

import copy
import pickle

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import address, contents, in_use, numbers, on_cuda, xp_of

PADDED = np.dtype([("flag", np.uint8), ("value", np.float64)], align=True)


@pytest.fixture(params=[False, True], ids=["device", "pinned"])
def pinned(request):
    return request.param


@pytest.fixture
def allocate(dev, pinned):
    return dev.allocate_pinned if pinned else dev.allocate


def test_a_buffer_describes_itself(dev, allocate, pinned):
    buffer = allocate((3, 5), np.int16)
    assert type(buffer) is (vpp.PinnedBuffer if pinned else vpp.DeviceBuffer)
    assert (buffer.shape, buffer.dtype, buffer.nbytes, len(buffer)) == ((3, 5), np.int16, 30, 3)
    assert buffer.device is dev
    assert f"(3, 5) of int16 on {dev}" in repr(buffer)


def test_every_size_has_the_stated_alignment(allocate):
    buffers = [allocate(size) for size in (0, 1, 255, 257, 321, 1000, 4095, 4097, 5 << 20) * 2]
    assert {buffer.ptr % buffer.ALIGNMENT for buffer in buffers} == {0}
    assert vpp.DeviceBuffer.ALIGNMENT == vpp.PinnedBuffer.ALIGNMENT == 256


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", [np.bool_, ">i4", np.complex64, "M8[s]", "S3", PADDED])
def test_any_shape_and_plain_dtype_comes_back(dev, shape, dtype):
    data = np.ones(shape, dtype)
    back = dev.upload(data).to_numpy()
    assert (back.shape, back.dtype, back.tobytes()) == (shape, data.dtype, data.tobytes())


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((-1,), ValueError, "at least 0"),
        (((2, -3),), ValueError, "at least 0"),
        ((1.5,), TypeError, "whole number"),
        ((None,), TypeError, "whole number"),
        ((4, object), TypeError, "cannot hold"),
        ((4, "S"), TypeError, "cannot hold"),
        ((1 << 70,), vpp.OutOfMemory, "smaller"),
    ],
)
def test_a_bad_request_is_refused(allocate, arguments, error, cause):
    with pytest.raises(error, match=cause):
        allocate(*arguments)


def test_slices_follow_numpy_and_share_memory(dev):
    data = numbers(12).reshape(6, 2)
    buffer = dev.upload(data)
    for rows in np.s_[:, 2:, :3, -2:, 1:-1, 4:2, 6:, 3:99, -99:1]:
        assert contents(buffer[rows]) == data[rows].tolist()
    buffer[1:][2:3].copy_from(np.array([-1, -2], np.int32))
    assert contents(buffer)[3] == [-1, -2]


@pytest.mark.parametrize("key", [0, np.s_[::2], np.s_[::-1], np.s_[:, :], ...])
def test_only_contiguous_slices_are_buffers(dev, key):
    with pytest.raises(TypeError, match="Index its `array`"):
        dev.allocate((4, 4))[key]


def test_a_view_gives_the_same_bytes_as_other_items(dev):
    data = numbers(8, np.uint8)
    buffer = dev.upload(data)
    assert contents(buffer.view(np.uint32)) == data.view(np.uint32).tolist()
    assert contents(buffer.view(np.uint8, (2, 4))) == data.reshape(2, 4).tolist()
    with pytest.raises(ValueError, match="7 bytes"):
        buffer[:7].view(np.uint32)
    with pytest.raises(ValueError, match="not aligned"):
        buffer[1:5].view(np.uint32)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_a_buffer_is_not_pickled(allocate, duplicate):
    with pytest.raises(TypeError, match="export_ipc"):
        duplicate(allocate(1))


def test_memory_is_free_when_the_last_reference_goes(dev, allocate, pinned):
    buffer = allocate(1024)
    assert in_use(dev, pinned) == 1024
    del buffer
    assert in_use(dev, pinned) == 0


def test_a_with_block_frees_it_and_later_use_is_refused(dev, allocate, pinned):
    with allocate(4) as buffer:
        buffer.copy_from(b"abcd", stream=dev.create_stream())
    assert (buffer.closed, in_use(dev, pinned)) == (True, 0)
    buffer.close()
    uses = [buffer.to_numpy, buffer.__enter__, lambda: buffer[:], lambda: buffer.array]
    for use in [*uses, lambda: buffer.ptr, lambda: dev.upload(buffer)]:
        with pytest.raises(vpp.UsageError, match="closed"):
            use()


@pytest.mark.parametrize("part", [lambda buffer: buffer[2:], lambda buffer: buffer.array[2:]])
def test_a_slice_or_an_array_keeps_a_closed_parent_alive(dev, allocate, pinned, part):
    with allocate(4, np.int32) as parent:
        parent.copy_from(numbers(4))
        kept = part(parent)
    allocate(4, np.int32).copy_from(-numbers(4))
    assert contents(dev.upload(kept)) == [2, 3]
    assert in_use(dev, pinned)
    del kept
    assert not in_use(dev, pinned)


def test_memory_is_not_reused_while_a_stream_is_yet_to_read_it(dev, allocate):
    stream, targets = dev.create_stream(), [dev.allocate(4, np.int32) for _ in range(12)]
    for value, target in enumerate(targets):
        source = allocate(4, np.int32)
        source.copy_from(np.full(4, value, np.int32))
        target.copy_from(source, stream=stream)
        del source
    assert [contents(target)[0] for target in targets] == list(range(12))


def test_memory_is_not_reused_while_a_stream_is_yet_to_write_it(dev, allocate):
    stream, noise, kept = dev.create_stream(), dev.upload(b"noise"), []
    for _ in range(12):
        allocate(5).copy_from(noise, stream=stream)
        kept.append(allocate(5))
        kept[-1].copy_from(b"clean")
    stream.synchronize()
    assert {buffer.to_numpy().tobytes() for buffer in kept} == {b"clean"}


@on_cuda
def test_memory_is_not_reused_while_another_librarys_stream_reads_it(dev):
    theirs, results = xp_of(dev).cuda.Stream(non_blocking=True), []
    for value in range(4):
        array = dev.upload(np.full(4, value, np.int32)).array
        with theirs:
            results.append(array + 1)
        del array
    theirs.synchronize()
    assert [result.tolist()[0] for result in results] == [1, 2, 3, 4]


def test_memory_that_other_libraries_have_had_does_not_pile_up(dev):
    blocks = {dev.allocate(8).ptr for _ in range(1000)}
    assert len(blocks) <= 257


def test_a_foreign_buffer_views_memory_and_keeps_its_owner_but_frees_nothing(dev):
    owner = dev.upload(b"abcdef")
    view = dev.foreign_buffer(owner.ptr + 2, 3, owner)
    assert address(view) == address(owner) + 2
    view.copy_from(b"XYZ")
    view[:].close()
    assert owner.to_numpy().tobytes() == b"abXYZf"
    del owner
    assert in_use(dev)
    view.close()
    assert not in_use(dev)


@pytest.mark.parametrize("arguments", [(0, 4), (256, -1), (None, 4)])
def test_a_foreign_buffer_needs_an_address_and_a_size(dev, arguments):
    with pytest.raises((TypeError, ValueError), match="must be"):
        dev.foreign_buffer(*arguments)

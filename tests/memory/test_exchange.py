"""Buffers cross to and from other libraries with no copy, and in order."""

import weakref

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import (
    ByDLPack,
    ByInterface,
    address,
    contents,
    in_use,
    numbers,
    on_cuda,
    second,
    xp_of,
)

WAYS_OUT = {
    "array": lambda xp, buffer: buffer.array,
    "asarray": lambda xp, buffer: xp.asarray(buffer),
    "dlpack": lambda xp, buffer: xp.from_dlpack(buffer),
    "interface": lambda xp, buffer: xp.asarray(ByInterface(buffer)),
}
WAYS_IN = {"array": lambda array: array, "dlpack": ByDLPack, "interface": ByInterface}
ways_out = pytest.mark.parametrize("way_out", WAYS_OUT.values(), ids=WAYS_OUT)
ways_in = pytest.mark.parametrize("way_in", WAYS_IN.values(), ids=WAYS_IN)


def test_read_only_memory_that_comes_by_dlpack_is_never_written():
    frozen = np.frombuffer(bytes(4), np.uint8)
    with pytest.raises((ValueError, BufferError), match=r"read-?only"):
        vpp.get_device("cpu").upload(b"data").copy_to(ByDLPack(frozen))
    assert not frozen.any()


@ways_out
def test_an_array_is_the_same_memory_and_outlives_the_buffer(dev, way_out):
    with dev.upload(numbers(6).reshape(3, 2)) as buffer, buffer[1:] as rows:
        array = way_out(xp_of(dev), rows)
        array += 1
        assert contents(buffer) == [[0, 1], [3, 4], [5, 6]]
    del buffer, rows
    dev.synchronize()
    dev.upload(-numbers(6))
    assert (array.tolist(), array.dtype) == ([[3, 4], [5, 6]], np.int32)
    del array
    assert in_use(dev) == 0


@ways_out
def test_an_array_follows_the_buffers_queued_copies(dev, way_out):
    stream, source = dev.create_stream(), dev.upload(numbers(8))
    for value in range(8):
        buffer = dev.upload(source[value : value + 1], stream=stream)
        assert way_out(xp_of(dev), buffer).tolist() == [value]


@ways_out
def test_a_pinned_buffer_is_a_numpy_array_on_every_device(dev, way_out):
    pinned = dev.allocate_pinned(4, np.int32)
    pinned.copy_from(dev.upload(numbers(4)), stream=dev.create_stream())
    array = way_out(np, pinned)
    assert (array.tolist(), array.ctypes.data) == ([0, 1, 2, 3], address(pinned))


@pytest.mark.parametrize("dtype", ["M8[s]", ">i2", np.dtype("u1,f8", align=True)])
def test_numpy_gets_the_very_dtype_and_a_copy_only_if_it_asks(dev, dtype):
    pinned = dev.allocate_pinned(3, dtype)
    assert np.asarray(pinned).dtype == dtype
    assert np.asarray(pinned).ctypes.data == address(pinned) != np.array(pinned).ctypes.data


def test_a_buffer_has_only_the_interface_of_its_own_side(dev):
    buffer, on_gpu = dev.allocate(4), dev.kind == "cuda"
    assert hasattr(buffer, "__cuda_array_interface__") == on_gpu
    assert hasattr(buffer, "__array_interface__") != on_gpu
    assert buffer.__dlpack_device__() == ((2, 0) if on_gpu else (1, 0))


@on_cuda
def test_numpy_is_told_how_to_get_a_gpus_data(dev):
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(dev.allocate(4))


@on_cuda
def test_a_consumers_own_stream_waits_for_a_queued_copy(dev):
    cupy = xp_of(dev)
    theirs = cupy.cuda.Stream(non_blocking=True)
    buffer = dev.upload(dev.upload(numbers(4)), stream=dev.create_stream())
    capsule = buffer.__dlpack__(stream=theirs.ptr)
    with theirs:
        given = ByDLPack(buffer)
        given.__dlpack__ = lambda **options: capsule
        assert (cupy.from_dlpack(given) + 1).tolist() == [1, 2, 3, 4]


@on_cuda
def test_the_interface_gives_finished_data_since_a_consumer_may_ignore_its_stream(dev):
    buffer = dev.allocate(4, np.int32)
    end = buffer.copy_from(dev.upload(numbers(4)), stream=dev.create_stream())
    with dev.create_stream():
        assert buffer.__cuda_array_interface__["data"][0] == address(buffer)
    assert end.done


@ways_in
def test_a_borrowed_array_is_the_same_memory_and_none_of_ours(dev, way_in):
    array = xp_of(dev).asarray(numbers(6).reshape(2, 3))
    buffer = dev.borrow(way_in(array))
    assert (buffer.shape, buffer.dtype, in_use(dev)) == ((2, 3), np.int32, 0)
    buffer[1:].copy_from(-numbers(3))
    buffer.close()
    assert array.tolist() == [[0, 1, 2], [0, -1, -2]]


def test_a_borrowed_array_lives_as_long_as_any_slice(dev):
    array = xp_of(dev).asarray(numbers(4))
    watched, tail = weakref.ref(array), dev.borrow(array)[2:]
    del array
    assert watched() is not None
    assert contents(tail) == [2, 3]
    del tail
    assert watched() is None


def test_a_chain_of_borrowed_buffers_is_free_at_once(dev):
    buffer = dev.allocate(4)
    for _ in range(3):
        buffer = dev.borrow(buffer.array)
    buffer.copy_from(b"abcd", stream=dev.create_stream())
    buffer.close()
    assert in_use(dev) == 0


@on_cuda
@ways_in
@pytest.mark.parametrize("queued", [False, True])
def test_a_borrowed_array_is_read_after_its_writer_on_another_stream(dev, way_in, queued):
    cupy = xp_of(dev)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(numbers(4))
        array += 1
        buffer = dev.borrow(way_in(array))
    copy = dev.upload(buffer, stream=dev.create_stream() if queued else None)
    assert contents(copy) == [1, 2, 3, 4]


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_a_read_only_array_stays_read_only(dev):
    buffer = dev.borrow(b"abcd")
    assert not buffer.array.flags.writeable
    assert not np.asarray(buffer).flags.writeable
    for write in (lambda: buffer[1:].copy_from(b"xyz"), lambda: vpp.BufferWriter(buffer, 64)):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_what_cannot_be_borrowed_is_refused(dev):
    with pytest.raises(ValueError, match="strided"):
        dev.borrow(dev.allocate(8).array[::2])
    with pytest.raises(vpp.UsageError, match=f"not on {dev}"):
        dev.borrow(second(dev).allocate(4))


@on_cuda
def test_the_host_and_a_gpu_do_not_borrow_from_each_other(dev):
    with pytest.raises(vpp.UsageError, match="upload"):
        dev.borrow(numbers(4))
    with pytest.raises(vpp.UsageError, match="upload"):
        vpp.get_device("cpu").borrow(dev.allocate(4).array)


class Increment(vpp.VPP_ACC):
    def kernel(self, src, dst=None):
        return self.xp.add(src, 1, out=dst)


def test_an_accelerator_works_on_buffers_where_they_lie(dev):
    source = dev.upload(dev.upload(numbers(4)), stream=dev.create_stream())
    target = dev.allocate(4, np.int32)
    with Increment(dev) as acc:
        assert acc.submit(source).result().tolist() == [1, 2, 3, 4]
        pools = [acc.create_bufpool(way, dtype=np.int32) for way in (vpp.input, vpp.output)]
        acc.send_each([0], lambda _: acc.compute(*map(acc.user_buf, pools, (source, target))))
        acc.receive_all()
        acc.join()
        assert acc.stats().bytes_to_device == 0
    assert contents(target) == [1, 2, 3, 4]


def test_a_gpu_is_never_given_items_of_the_other_byte_order(gpu):
    with vpp.get_device("cuda").upload(np.arange(4, dtype=">i4")) as buffer:
        with pytest.raises(TypeError, match="byte order"):
            _ = buffer.array
        assert buffer.to_numpy().tolist() == [0, 1, 2, 3]

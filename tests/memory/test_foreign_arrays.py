"""Other libraries' GPU arrays at either end of a copy, by each protocol."""

import weakref

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import contents, numbers, on_cuda, second, xp_of
from tests.runtime.kit import unseen

pytestmark = on_cuda


class Tensor:
    """Like PyTorch's tensor: it has DLPack, and its memory belongs to a stream of its own."""

    def __init__(self, array, stream):
        self._array, self._stream = array, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        with self._stream:
            return self._array.__dlpack__(**options)


class NumbaArray:
    """Like Numba's device array: it has no DLPack, and NumPy can make a host copy of it."""

    def __init__(self, array, stream):
        self._array = array
        with stream:
            self.__cuda_array_interface__ = array.__cuda_array_interface__

    def __array__(self, dtype=None, copy=None):
        return self._array.get()


@pytest.fixture
def cupy(dev):
    return xp_of(dev)


@pytest.fixture
def theirs(cupy):
    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture(params=[Tensor, NumbaArray])
def foreign(request, theirs):
    return lambda array: request.param(array, theirs)


def by_copy_from(dev, source, stream):
    buffer = dev.allocate(512)
    buffer.copy_from(source, stream=stream)
    return buffer


def by_upload(dev, source, stream):
    return dev.upload(source, stream=stream)


def by_writer(dev, source, stream):
    buffer = dev.allocate(512)
    with vpp.BufferWriter(buffer) as writer:
        writer.write(source)
    return buffer


@pytest.mark.parametrize("copy", [by_copy_from, by_upload, by_writer])
@pytest.mark.parametrize("queued", [False, True], ids=["blocking", "queued"])
@pytest.mark.parametrize("step", [1, 2, -2])
def test_a_source_may_be_dropped_once_the_call_returns(
    dev, cupy, theirs, foreign, copy, queued, step
):
    values = numbers(512 * abs(step), np.uint8)
    with theirs:
        source = foreign(cupy.asarray(values)[::step])
    buffer = copy(dev, source, dev.create_stream() if queued else None)
    del source
    with theirs:
        successors = [cupy.full(len(values), 2, np.uint8)]
    theirs.synchronize()
    successors.append(cupy.full(512, 3, np.uint8))  # would take the contiguous copy's memory
    cupy.cuda.get_current_stream().synchronize()
    assert contents(buffer) == values[::step].tolist()


def test_a_strided_source_is_safe_to_drop_after_a_refused_copy(gpu, dev, cupy, theirs, foreign):
    with theirs:
        source = foreign(cupy.full(1024, 1, np.uint8)[::2])
    with pytest.raises(ValueError, match="Slice the larger"):
        dev.allocate(4).copy_from(source)
    del source
    with theirs:
        cupy.full(1024, 2, np.uint8)
    assert not gpu.take_problems()


def test_a_strided_source_is_not_left_being_read_when_an_event_is_refused(gpu, dev, cupy):
    source, buffer = cupy.full(1024, 1, np.uint8)[::2], dev.allocate(512)
    gpu.fail("eventRecord", nth=2)
    with gpu.record() as log, pytest.raises(vpp.DeviceError):
        buffer.copy_from(source)
    assert log.kernels and not unseen(log)


@pytest.mark.parametrize("copy", [by_copy_from, by_upload, by_writer])
def test_a_blocking_copy_does_not_keep_its_strided_source(dev, cupy, copy):
    vpp.get_device(dev.name).trim()  # a call looks at only a few holds, so clear earlier ones
    source = cupy.full(1024, 1, np.uint8)[::2]
    watched = weakref.ref(source)
    buffer = copy(dev, source, None)
    del source
    assert watched() is None
    assert set(contents(buffer)) == {1}


@pytest.mark.parametrize("copy", [by_copy_from, by_upload])
def test_a_strided_source_is_read_in_the_order_of_the_copys_stream(dev, cupy, copy):
    stream, source = dev.create_stream(), cupy.zeros(1024, np.uint8)
    dev.synchronize()
    with stream:
        source += 7
    assert set(contents(copy(dev, source[::2], stream))) == {7}


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (2, 3)])
def test_an_array_of_any_shape_is_uploaded_borrowed_and_filled(dev, cupy, foreign, shape):
    values = np.full(shape, 5, np.int16)
    array = cupy.zeros(shape, np.int16)
    dev.upload(values).copy_to(foreign(array))
    for take in (dev.upload, dev.borrow, second(dev).upload, vpp.get_device("cpu").upload):
        np.testing.assert_array_equal(take(foreign(array)).to_numpy(), values, strict=True)


def test_an_array_is_borrowed_only_by_its_own_device(dev, cupy, foreign):
    array = cupy.asarray(numbers(4))
    dev.synchronize()
    for other in (second(dev), vpp.get_device("cpu")):
        with pytest.raises(vpp.UsageError, match="not on"):
            other.borrow(foreign(array))


def test_a_reader_fills_an_array_where_it_lies(dev, cupy, foreign):
    array, buffer = cupy.zeros(3, np.int32), dev.upload(-numbers(2))
    with vpp.BufferReader(dev.upload(numbers(4))) as reader:
        assert reader.readinto(foreign(array)) == 12
        with pytest.raises(ValueError, match="strided"):
            reader.readinto(foreign(array[::2]))
        assert reader.readinto(buffer) == 4
    assert (array.tolist(), contents(buffer)) == ([0, 1, 2], [3, -1])


def test_arrow_reads_a_borrowed_array(dev, foreign):
    pa, arrow = pytest.importorskip("pyarrow"), pytest.importorskip("vppacc.arrow")
    original = pa.record_batch({"cents": [250, 100]})
    array = foreign(arrow.write_batch(original, dev).array)
    assert arrow.read_batch(dev.borrow(array)).to_pyarrow() == original

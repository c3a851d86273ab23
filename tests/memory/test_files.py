"""The reader and the writer, against io.BytesIO."""

import errno
import gzip
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.memory.kit import address, in_use, numbers, on_cuda

SIZE = 48
sizes = st.integers(-2, SIZE + 8)
texts = st.lists(st.sampled_from(b"ab\n\0\xff"), max_size=SIZE).map(bytes)
seeks = st.tuples(st.just("seek"), st.integers(-SIZE, SIZE + 8), st.integers(0, 3))
reads = st.one_of(
    seeks,
    st.tuples(st.sampled_from(["read", "read1", "readline", "read_slice"]), st.none() | sizes),
    st.tuples(st.sampled_from(["readinto", "readinto1"]), st.integers(0, SIZE)),
    st.tuples(st.sampled_from(["read", "readline", "readlines", "__next__"])),
)
pieces = st.binary(max_size=SIZE // 3)
writes = st.one_of(
    seeks,
    st.tuples(st.sampled_from(["write", "write", "write_buffer"]), pieces),
    st.tuples(st.just("flush")),
)


def outcome(file, name, *args):
    """What the call gives, and where it leaves the file."""
    try:
        if name.startswith("readinto"):
            target = bytearray(*args)
            result = getattr(file, name)(target), target
        elif name == "read_slice" and isinstance(file, vpp.BufferReader):
            result = file.read_slice(*args).to_numpy().tobytes()
        else:
            result = getattr(file, name.removesuffix("_slice"))(*args)
    except (ValueError, StopIteration) as error:
        result = type(error)
    return result, file.tell()


@settings(max_examples=60)
@given(texts, st.lists(reads, min_size=4, max_size=16))
def test_the_reader_agrees_with_bytesio(dev, data, steps):
    with vpp.BufferReader(dev.upload(data)) as ours, io.BytesIO(data) as theirs:
        for step in steps:
            assert outcome(ours, *step) == outcome(theirs, *step)


@settings(max_examples=60)
@given(st.sampled_from([0, 1, 7, 20, 1000]), st.lists(writes, min_size=4, max_size=16))
def test_the_writer_agrees_with_bytesio_but_does_not_grow(dev, buffer_size, steps):
    buffer, theirs = dev.upload(bytes(SIZE)), io.BytesIO(bytes(SIZE))
    with vpp.BufferWriter(buffer, buffer_size) as ours:
        for name, *args in steps:
            if name.startswith("write") and args[0] and theirs.tell() + len(args[0]) > SIZE:
                with pytest.raises(OSError, match="do not fit") as refusal:
                    ours.write(*args)
                assert (refusal.value.errno, ours.tell()) == (errno.ENOSPC, theirs.tell())
            elif name == "write_buffer":
                assert outcome(ours, "write", dev.upload(*args)) == outcome(theirs, "write", *args)
            else:
                assert outcome(ours, name, *args) == outcome(theirs, name, *args)
            if name == "flush":
                assert buffer.to_numpy().tobytes() == theirs.getvalue()
    assert buffer.to_numpy().tobytes() == theirs.getvalue()


def test_long_lines_are_read_whole(dev):
    lines = [b"x" * length + b"\n" for length in (255, 256, 0, 767, 5000)] + [b"y" * 300]
    assert list(vpp.BufferReader(dev.upload(b"".join(lines)))) == lines


def test_a_slice_is_read_where_it_lies_and_outlives_the_reader(dev):
    with dev.upload(b"headbody") as buffer, vpp.BufferReader(buffer) as reader:
        reader.seek(4)
        body = reader.read_slice()
    assert address(body) == address(buffer) + 4
    assert body.to_numpy().tobytes() == b"body"


def test_the_standard_library_takes_them_for_files(dev):
    buffer, value = dev.allocate(4096), {"numbers": list(range(99))}
    with vpp.BufferWriter(buffer, 256) as writer:
        with gzip.open(writer, "wb") as packed:
            pickle.dump(value, packed)
        size = writer.tell()
    with gzip.open(vpp.BufferReader(buffer[:size])) as unpacked:
        assert pickle.load(unpacked) == value
    assert list(io.TextIOWrapper(vpp.BufferReader(dev.upload(b"a\r\nb")), "ascii")) == ["a\n", "b"]


def test_arrays_of_either_side_are_written_and_read_as_their_bytes(dev):
    buffer, back = dev.allocate(6, np.int64), np.zeros((2, 3), np.int64)
    with vpp.BufferWriter(buffer, 32) as writer:
        assert writer.write(numbers(2, "M8[s]")) == 16
        assert writer.write(dev.upload(numbers(5, np.int64)).array[2:]) == 24
        assert writer.write(np.int64(5)) == 8
    assert vpp.BufferReader(buffer).readinto(back) == 48
    assert back.tolist() == [[0, 1, 2], [3, 4, 5]]


@on_cuda
def test_small_writes_gather_into_few_copies(dev, gpu):
    with gpu.record() as log, vpp.BufferWriter(dev.allocate(1000), 500) as writer:
        for _ in range(100):
            writer.write(b"0123456789")
    assert [upload.nbytes for upload in log.uploads] == [500, 500]


def test_a_dropped_writer_flushes(dev):
    buffer = dev.upload(b"....")
    vpp.BufferWriter(buffer, 4).write(b"ab")
    assert buffer.to_numpy().tobytes() == b"ab.."


def test_a_closed_file_holds_nothing_and_refuses_everything(dev):
    with dev.allocate(8) as buffer:
        reader, writer = vpp.BufferReader(buffer), vpp.BufferWriter(buffer, 4)
        reader.close()
        writer.close()
        assert not buffer.closed
    assert in_use(dev) == in_use(dev, pinned=True) == 0
    calls = [reader.read, reader.readline, reader.read_slice, reader.tell, writer.flush]
    for call in [*calls, lambda: writer.write(b"x"), lambda: writer.seek(0)]:
        with pytest.raises(ValueError, match="closed file"):
            call()


def test_bad_calls_are_refused(dev):
    buffer = dev.allocate(8)
    reader, writer = vpp.BufferReader(buffer), vpp.BufferWriter(buffer)
    for call, argument, error in [
        (vpp.BufferReader, b"bytes", TypeError),
        (vpp.BufferWriter, numbers(4), TypeError),
        (lambda size: vpp.BufferWriter(buffer, size), -1, ValueError),
        (reader.write, b"x", io.UnsupportedOperation),
        (writer.read, 1, io.UnsupportedOperation),
        (writer.write, "text", TypeError),
        (writer.write, numbers(4, np.uint8)[::2], BufferError),
        (reader.readinto, b"frozen", TypeError),
        (reader.read, 1.5, TypeError),
    ]:
        with pytest.raises(error):
            call(argument)
    assert reader.tell() == writer.tell() == 0

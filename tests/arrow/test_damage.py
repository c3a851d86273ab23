"""Input that is damaged, or that has another format."""

import re
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import vppacc as vpp
from tests.arrow.samples import every_layout, feather_file, read, serialized
from tests.support import run_python
from vppacc import arrow

SMALL = pa.record_batch({"n": [1, None, 3], "text": ["a", "bc", None]})
DAMAGED = "not Arrow IPC, or is damaged"


@pytest.mark.parametrize(
    "stream",
    [b"", b"abc", bytes(64), b"\xff" * 64, b"a,b\n1,2\n" * 9, b"ARROW1\0\0" + bytes(16)],
    ids=["empty", "short", "zeros", "ones", "text", "magic"],
)
def test_what_is_not_arrow_is_refused(device, stream):
    with pytest.raises(ValueError, match=DAMAGED):
        read(stream, device)


def test_parquet_is_called_by_its_name(device):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(SMALL), sink)
    with pytest.raises(ValueError, match=r"holds a Parquet file.*pyarrow\.parquet"):
        read(sink.getvalue(), device)


def test_a_tensor_is_not_taken_for_a_table():
    sink = pa.BufferOutputStream()
    pa.ipc.write_tensor(pa.Tensor.from_numpy(np.ones(3)), sink)
    with pytest.raises(ValueError, match="such as a tensor"):
        read(sink.getvalue())


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_stream_that_is_cut_anywhere_gives_no_partial_batch(compression):
    stream = serialized([SMALL], compression=compression)
    for end in range(len(stream) - 8):
        with pytest.raises(ValueError, match=f"{DAMAGED}|holds 0 batches"):
            arrow.read_batch(vpp.get_device("emu").upload(stream[:end]))


def test_a_file_that_is_cut_before_its_last_batch_has_ended_is_refused():
    file = serialized([SMALL, SMALL], pa.ipc.new_file)
    for end in range(8, len(serialized([SMALL, SMALL])) + 8, 4):
        with pytest.raises(ValueError, match="does not end in a footer"):
            read(file[:end])


def test_an_offset_outside_its_data_is_refused_before_the_batch_is_decoded():
    lists = pa.ListArray.from_arrays([1, 2], pa.array(["a", "bc", "def"]))
    stream = serialized([pa.record_batch({"lists": lists})])
    offsets, far = struct.pack("2i", 0, 2), struct.pack("2i", 0, 1 << 30)
    head, _, tail = stream.rpartition(offsets)
    unaligned = vpp.get_device("cpu").upload(b"-" + head + far + tail)[1:]
    with pytest.raises(ValueError, match=f"{DAMAGED}.*offset"):
        arrow.read_batches(unaligned)


def test_feather_v1_with_damage_that_would_crash_pyarrow_is_refused():
    file = feather_file(SMALL, version=1)
    metadata = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    for damaged in (file[:metadata] + b"\x7f" * 4 + file[metadata + 4 :], file[:-1]):
        with pytest.raises(ValueError, match=f"{DAMAGED}.*Feather V1"):
            read(damaged)


def test_one_batch_is_not_taken_for_several():
    with pytest.raises(ValueError, match="holds 2 batches"):
        arrow.read_batch(vpp.get_device("cpu").upload(serialized([SMALL, SMALL])))


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="to_batches"):
        arrow.write_batch(pa.table(SMALL))
    with pytest.raises(TypeError, match="upload"):
        arrow.read_batch(serialized([SMALL]))


def use_with_a_damaged_byte(stream, at, value):
    """Everything either works within the buffer, or is a `ValueError`."""
    buffer = vpp.get_device("cpu").upload(stream[:at] + bytes([value]) + stream[at + 1 :])
    try:
        for batch in arrow.read_batches(buffer):
            batch.to_pyarrow().validate(full=True)
            batch.__arrow_c_device_array__()
    except ValueError:
        return "refused"
    return "read"


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("opener", [pa.ipc.new_stream, pa.ipc.new_file], ids=["stream", "file"])
def test_any_damaged_byte_is_survived(opener, compression):
    random, whole, outcomes = np.random.default_rng(0), every_layout(), set()
    for name in whole.schema.names:
        stream = serialized([whole.select([name])], opener, compression=compression)
        for at, value in random.integers([len(stream), 256], size=(40, 2)):
            outcomes.add(use_with_a_damaged_byte(stream, at, value))
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("length", [-1, 1])
@pytest.mark.parametrize("first", ["numbers", "runs"])
def test_a_wrong_length_at_any_depth_is_refused(first, length):
    """pyarrow's validation stops at run ends that it cannot see, before the arrays after them."""
    rows = 7
    runs = pa.RunEndEncodedArray.from_arrays([rows], ["a"])
    before = runs if first == "runs" else pa.array([0] * rows)
    outer = pa.StructArray.from_arrays([before, pa.array([{"n": 1}] * rows)], ["before", "inner"])
    stream = serialized([pa.record_batch([before, outer, [0] * rows], ["before", "outer", "n"])])
    node = struct.pack("2q", rows, 0)  # a length and a count of nulls
    places = [match.start() for match in re.finditer(node, stream)]
    assert len(places) >= 6
    for at in places[-6:]:
        with pytest.raises(ValueError, match=DAMAGED):
            read(stream[:at] + struct.pack("q", length) + stream[at + 8 :])


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_huge_count_of_buffers_is_refused_before_room_is_made_for_them(compression):
    texts = pa.concat_arrays([pa.array(["longer than twelve bytes", ""], pa.string_view())] * 5)
    stream = serialized([pa.record_batch({"text": texts})], compression=compression)
    counts = struct.pack("<Iq", 1, len(texts.buffers()) - 2)  # a vector with one item
    assert stream.count(counts) == 1
    with pytest.raises(ValueError, match=f"{DAMAGED}.*more buffers"):
        read(stream.replace(counts, struct.pack("<Iq", 1, 2**31 - 1)))


def test_a_type_that_pyarrow_lacks_is_not_simply_called_damage():
    """Polars writes integers of 128 bits."""
    stream = serialized([pa.record_batch({"n": [1]})])
    with pytest.raises(ValueError, match=r"holds something that pyarrow .* cannot read.*64 bits"):
        read(stream.replace(struct.pack("i", 64), struct.pack("i", 128), 1))


def test_without_pyarrow_the_extra_is_named():
    script = "import sys; sys.modules['pyarrow'] = None; import vppacc.arrow"
    assert "its extra, arrow" in run_python("-c", script, check=False).stderr

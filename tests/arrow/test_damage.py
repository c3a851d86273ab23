"""Input that is damaged, or that cannot be read in place."""

import re
import struct

import numpy as np
import pyarrow as pa
import pytest

import vppacc as vpp
from tests.arrow.samples import every_layout, serialized
from tests.support import run_python
from vppacc import arrow

SMALL = pa.record_batch({"n": [1, None, 3], "text": ["a", "bc", None]})


def read(stream, device="emu"):
    return arrow.read_batches(vpp.get_device(device).upload(stream))


@pytest.mark.parametrize(
    "stream",
    [b"", b"abc", bytes(64), b"\xff" * 64, b"a,b\n1,2\n" * 9, b"ARROW1\0\0" + bytes(16)],
    ids=["empty", "short", "zeros", "ones", "text", "magic"],
)
def test_what_is_not_arrow_is_refused(device, stream):
    with pytest.raises(ValueError, match="cannot be read in place"):
        read(stream, device)


def test_a_stream_that_is_cut_anywhere_gives_no_partial_batch():
    stream = serialized([SMALL])
    for end in range(len(stream) - 8):
        with pytest.raises(ValueError, match=r"cannot be read in place|holds 0 batches"):
            arrow.read_batch(vpp.get_device("emu").upload(stream[:end]))


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize(
    "batch", [SMALL, pa.record_batch({"n": np.zeros(9999)})], ids=["small", "long"]
)
def test_a_compressed_stream_is_refused(codec, batch):
    with pytest.raises(ValueError, match="use write_batch"):
        read(serialized([batch], compression=codec))


def test_a_dictionary_in_pieces_is_refused():
    words = [pa.DictionaryArray.from_arrays([0], list(known)) for known in ("a", "ab")]
    batches = [pa.record_batch({"word": column}) for column in words]
    with pytest.raises(ValueError, match="in pieces"):
        read(serialized(batches, emit_dictionary_deltas=True))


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


def test_any_damaged_byte_is_survived():
    random, whole, outcomes = np.random.default_rng(0), every_layout(), set()
    for name in whole.schema.names:
        stream = serialized([whole.select([name])])
        for at, value in random.integers([len(stream), 256], size=(40, 2)):
            outcomes.add(use_with_a_damaged_byte(stream, at, value))
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("length", [-1, 1])
def test_a_wrong_length_at_any_depth_is_refused(length):
    rows = 7
    stream = serialized([pa.record_batch({"outer": [{"inner": {"n": 1}}] * rows})])
    node = struct.pack("2q", rows, 0)  # a length and a count of nulls
    places = [match.start() for match in re.finditer(node, stream)]
    assert len(places) >= 3
    for at in places[-3:]:
        with pytest.raises(ValueError, match="cannot be read in place"):
            read(stream[:at] + struct.pack("q", length) + stream[at + 8 :])


def test_without_pyarrow_the_extra_is_named():
    script = "import sys; sys.modules['pyarrow'] = None; import vppacc.arrow"
    assert "its extra, arrow" in run_python("-c", script, check=False).stderr

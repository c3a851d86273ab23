"""Arrow's C Device data interface, as a consumer sees it."""

import ctypes
import struct

import pyarrow as pa
import pytest

import vppacc as vpp
from tests.arrow.samples import assert_same, every_layout, generated
from tests.memory.kit import address, contents, in_use, own_accounts
from vppacc import arrow

# length, null count, offset, n_buffers, n_children, buffers, children, dictionary, release, private
ARRAY = "5q5P"
DEVICE_ARRAY = ARRAY + "qiP"  # and the device's id, its type, and the event to wait for
CPU, CUDA = 1, 2


def unpack(layout, at):
    return struct.unpack(layout, ctypes.string_at(at, struct.calcsize(layout)))


def contents_of(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"arrow_device_array")


def pointers(array):
    """Those to the buffers of an array and of all arrays within it."""
    _, _, _, n_buffers, n_children, buffers, children, dictionary, _, _ = unpack(ARRAY, array)
    yield from filter(None, unpack(f"{n_buffers}P", buffers))
    for child in filter(None, [*unpack(f"{n_children}P", children), dictionary]):
        yield from pointers(child)


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_pyarrow_imports_batches_and_columns_from_host_memory_with_no_copy(device):
    for expected in generated():
        batch = arrow.read_batch(arrow.write_batch(expected, device))
        assert_same(pa.record_batch(batch), expected)
        assert [pa.array(column) for column in batch.columns] == expected.columns
    column = arrow.read_batch(arrow.write_batch(every_layout(), device))["int32"]
    assert pa.array(column).buffers()[1].address == address(column.values)


def test_the_device_is_named_and_every_buffer_lies_on_it(device):
    whole = every_layout()
    # A view's list of buffer sizes is read on the host, as Arrow's C++ library does.
    names = [field.name for field in whole.schema if "string_view" not in str(field.type)]
    for rows in [whole.num_rows, 0] if device == "cuda" else [whole.num_rows]:
        expected = whole.select(names).slice(0, rows)
        buffer = arrow.write_batch(expected, device)
        schema, capsule = arrow.read_batch(buffer).__arrow_c_device_array__()
        length, *_, index, kind, event = unpack(DEVICE_ARRAY, contents_of(capsule))
        assert (length, event) == (rows, 0)
        assert (kind, index) == ((CUDA, 0) if device == "cuda" else (CPU, -1))
        assert pa.Schema._import_from_c_capsule(schema) == expected.schema
        offsets = [pointer - address(buffer) for pointer in pointers(contents_of(capsule))]
        assert 0 < min(offsets) <= max(offsets) <= buffer.nbytes


def test_the_data_is_ready_and_lives_until_the_consumer_releases_it(device):
    with own_accounts(device) as dev:
        column = arrow.read_batch(arrow.write_batch(pa.record_batch({"n": [1, 2]}), dev))["n"]
        end = column.values.copy_from(dev.upload(bytes(16)), stream=dev.create_stream())
        _, capsule = column.__arrow_c_device_array__()
        assert end.done
        del column
        [values] = pointers(contents_of(capsule))
        assert contents(dev.foreign_buffer(values, 16)) == [0] * 16
        assert in_use(dev)
        del capsule
        assert not in_use(dev)


def test_an_unknown_option_is_refused_as_the_protocol_asks():
    batch = arrow.read_batch(arrow.write_batch(every_layout(), vpp.get_device("cpu")))
    assert len(batch.__arrow_c_device_array__(future=None)) == 2
    with pytest.raises(NotImplementedError):
        batch.__arrow_c_device_array__(future=1)

"""Columns are views of device memory, which kernels can use."""

import numpy as np
import pyarrow as pa
import pytest

import vppacc as vpp
from tests.arrow.samples import ROWS, every_layout, serialized
from tests.benchmarks.memory import bytes_copied
from tests.memory.kit import address, contents, in_use, own_accounts
from vppacc import arrow


@pytest.fixture
def batch(device):
    return arrow.read_batch(arrow.write_batch(every_layout(), device))


@pytest.mark.parametrize("opener", [pa.ipc.new_stream, pa.ipc.new_file], ids=["stream", "file"])
def test_reading_100_mb_moves_under_64_kib(device, opener):
    column = pa.array(np.arange(1_250_000))
    large = pa.record_batch({f"column {number}": column for number in range(10)})
    with own_accounts(device) as dev, dev.upload(serialized([large], opener)) as buffer:
        assert buffer.nbytes > 100_000_000
        values, moved = bytes_copied(dev, lambda: arrow.read_batch(buffer)[9].values)
        assert 0 < moved < 64 << 10
        assert address(buffer) < address(values) <= address(buffer) + buffer.nbytes - values.nbytes
        assert contents(values[-2:]) == [1_249_998, 1_249_999]
        values.close()


def test_a_batch_describes_itself(batch):
    expected = every_layout()
    assert (batch.schema, batch.num_rows) == (expected.schema, ROWS)
    assert f"{ROWS} rows" in repr(batch)
    for ours, theirs in zip(batch.columns, expected.columns, strict=True):
        assert (ours.type, len(ours), ours.null_count) == (theirs.type, ROWS, theirs.null_count)
        assert (ours.device, ours.to_pyarrow()) == (batch.device, theirs)
    assert batch["int8"] is batch[0] is batch[-expected.num_columns]


@pytest.mark.parametrize(
    ("name", "dtype", "first"),
    [
        ("int16", np.int16, 1),
        ("uint64", np.uint64, 1),
        ("halffloat", np.float16, 1.5),
        ("double", np.float64, 1),
        ("date32[day]", np.int32, 11356),
        ("timestamp[us, tz=UTC]", np.int64, 11356 * 86_400_000_000),
        ("decimal32(5, 2)", np.int32, -125),
        ("decimal128(5, 2)", np.int64, [-125, -1]),
        ("fixed_size_binary[3]", np.uint8, list(b"abc")),
        ("uuid", np.uint8, [0] * 15 + [7]),
        ("dictionary", np.int32, 0),
    ],
)
def test_fixed_width_values_are_typed(name, dtype, first):
    values = arrow.read_batch(arrow.write_batch(every_layout().select([name]), "emu"))[0].values
    assert (values.dtype, len(values), contents(values)[0]) == (dtype, ROWS, first)


def bits(buffer):
    return np.unpackbits(buffer.to_numpy(), bitorder="little")[:3].tolist()


def test_bitmaps_have_their_lowest_bit_first(batch):
    assert bits(batch["bool"].validity) == [1, 0, 1]
    assert bits(batch["bool"].values)[::2] == [1, 0]
    assert [batch[name].validity for name in ("halffloat", "null", "sparse_union")] == [None] * 3


def test_strings_lists_and_dictionaries_are_reached_by_their_parts(batch):
    for name, dtype in [("string", np.int32), ("large_binary", np.int64)]:
        offsets, values = batch[name].offsets, batch[name].values
        assert (offsets.dtype, len(offsets)) == (dtype, ROWS + 1)
        assert values[slice(*contents(offsets[1:3]))].to_numpy().tobytes() == "é".encode()
    lists = batch["list<item: int16>"]
    assert contents(lists.children[0].values[slice(*contents(lists.offsets[3:5]))]) == [2, 3, 4]
    assert batch["dictionary"].dictionary.to_pyarrow()[1].as_py() == "é"
    assert lists.dictionary is None


def test_an_empty_column_has_one_offset(device):
    empty = pa.record_batch({"text": pa.array([], pa.string())})
    column = arrow.read_batch(arrow.write_batch(empty, device))["text"]
    assert (contents(column.offsets), contents(column.values)) == ([0], [])


def test_a_kernel_reads_a_column_with_no_upload(batch):
    class Increment(vpp.VPP_ACC):
        def kernel(self, values):
            return values + 1

    with Increment(batch.device) as acc:
        result = acc.submit(batch["int32"].values).result()
        assert (result[[0, 2]].tolist(), acc.stats().bytes_to_device) == ([2, 101], 0)


def test_a_write_to_a_column_changes_the_batch(batch):
    with batch["halffloat"].values as values:
        values.copy_from(np.arange(ROWS, dtype=np.float16))
    assert batch.to_pyarrow()["halffloat"].to_numpy().tolist() == list(range(ROWS))


def test_closing_a_columns_buffers_leaves_the_column_whole(batch):
    column = batch["string"]
    for buffer in [*column.buffers, column.values, column.offsets, column.validity]:
        buffer.close()
    assert column.to_pyarrow() == every_layout()["string"]


def test_memory_lives_as_long_as_any_view_and_no_longer_for_a_copy(device):
    with own_accounts(device) as dev:
        batch = arrow.read_batch(arrow.write_batch(every_layout(), dev))
        values, copy = batch["int8"].values, batch.to_pyarrow()
        del batch
        assert in_use(dev)
        del values
        assert in_use(dev) == in_use(dev, pinned=True) == 0
    assert copy == every_layout()


def test_a_part_that_a_column_lacks_is_refused(batch):
    for name, part in [("struct", "values"), ("string_view", "values"), ("int8", "offsets")]:
        with pytest.raises(TypeError, match=f"has no (flat )?{part}"):
            getattr(batch[name], part)
    with pytest.raises(KeyError, match="0 columns are named"):
        batch["missing"]
    twins = pa.record_batch([[1], [2]], names=["same", "same"])
    with pytest.raises(KeyError, match="2 columns are named"):
        arrow.read_batch(arrow.write_batch(twins))["same"]

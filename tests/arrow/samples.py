"""Batches of every Arrow layout, and the other process's part in sharing them."""

import datetime
import decimal
import uuid
import warnings

import numpy as np
import pyarrow as pa
from pyarrow import feather

import vppacc as vpp
from vppacc import arrow

ROWS = 11
_TEXTS = ["", "é", None, "longer than the twelve bytes of a view"]
_LISTS = [[1, None], None, [], [2, 3, 4]]
_AMOUNTS = [decimal.Decimal("-1.25"), None]
_TIMES = [datetime.datetime(2001, 2, 3), None]


def _column(values, kind=None):
    return pa.array((values * ROWS)[:ROWS], kind)


def _unions():
    codes = pa.array([0, 1] * ROWS, pa.int8())[:ROWS]
    children = [_column([1, None]), _column(_TEXTS)]
    offsets = pa.array(np.arange(ROWS) // 2, pa.int32())
    return {
        "sparse_union": pa.UnionArray.from_sparse(codes, children),
        "dense_union": pa.UnionArray.from_dense(codes, offsets, children),
    }


def _nested():
    coded = _column(_TEXTS).dictionary_encode()
    ids = _column([uuid.UUID(int=7).bytes, None], pa.uuid())
    starts = pa.array(range(ROWS + 1), pa.int32())
    return {
        "dictionary": coded,
        "dictionary_of_lists": pa.DictionaryArray.from_arrays(_column([3, None]), _column(_LISTS)),
        "list_of_dictionaries": pa.ListArray.from_arrays(starts, coded),
        "struct": pa.StructArray.from_arrays(
            [ids, _column(_LISTS), _column(_TEXTS, pa.string_view())],
            ["id", "items", "text"],
            mask=_column([False, False, True]),
        ),
        "empty_struct": _column([{}, None], pa.struct([])),
        "uuid": ids,
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 2, 3))),
        "run_ends": pa.RunEndEncodedArray.from_arrays([2, 3, ROWS], ["a", None, "b"]),
    }


def every_layout():
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    texts = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()]
    lists = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
    decimals = [pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256]
    columns = [
        *(_column([1, None, 100], name) for name in [*integers, "float32", "float64"]),
        *(_column(_TEXTS, kind) for kind in texts),
        *(_column(_LISTS, kind(pa.int16())) for kind in lists),
        *(_column(_AMOUNTS, kind(5, 2)) for kind in decimals),
        *(_column(_TIMES, kind) for kind in (pa.date32(), pa.timestamp("us", "UTC"))),
        _column([None]),
        _column([True, None, False]),
        _column([np.float16(1.5)], pa.float16()),
        _column([(1, 2, 3), None], pa.month_day_nano_interval()),
        _column([b"abc", None], pa.binary(3)),
        _column([[1, 2], None], pa.list_(pa.int8(), 2)),
        _column([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    ]
    named = {str(column.type): column for column in columns} | _unions() | _nested()
    return pa.record_batch(named, metadata={"origin": "generated"})


def generated():
    whole = every_layout()
    return [whole, whole.slice(3, 7), whole.slice(0, 0), whole.select([])]


def streams_in(data):
    streams = [path.read_bytes() for path in sorted((data / "arrow").glob("*.stream"))]
    assert streams
    return streams


def serialized(batches, opener=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with opener(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def read(stream, device="emu"):
    return arrow.read_batches(vpp.get_device(device).upload(stream))


def feather_file(batch, **options):
    sink = pa.BufferOutputStream()
    with warnings.catch_warnings(action="ignore"):  # version 1 is deprecated
        feather.write_feather(pa.table(batch), sink, **options)
    return sink.getvalue().to_pybytes()


def assert_same(found, expected):
    found.validate(full=True)
    assert found.equals(expected, check_metadata=True)
    assert found.num_rows == expected.num_rows


def read_shared(handle):
    """In the other process: the batch, copied to its host and serialised again."""
    with vpp.get_device(handle.device).open_ipc(handle) as buffer:
        return serialized([arrow.read_batch(buffer).to_pyarrow()])

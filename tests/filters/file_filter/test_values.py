"""Which items are kept: NumPy's, bit for bit, for every type and on every device."""

import io
import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.filters.file_filter.samples import (
    FLOATS,
    INTEGERS,
    awkward_values,
    kept_by_numpy,
    mixture,
)
from vppacc.filters.file_filter import Counts, filter_array, filter_files


def filtered(items, drop, run=filter_files):
    target = io.BytesIO()
    counts = run(io.BytesIO(items.tobytes()), target, dtype=items.dtype, drop=drop)
    assert counts == Counts(read=len(items), kept=target.tell() // items.itemsize)
    return target.getvalue()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@settings(max_examples=5)
@given(
    size=st.integers(0, 80) | st.integers(4000, 40_000),
    share=st.sampled_from([0.3, 0, 0.99, 1]),
    seed=st.integers(0, 1000),
)
def test_every_type_gives_numpys_bytes(acc, dtype, size, share, seed):
    values = awkward_values(dtype)
    drop = values[seed % len(values)]
    items = mixture(dtype, size, drop, share, seed)
    assert filtered(items, drop, acc.filter) == kept_by_numpy(items, drop).tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_go_together_as_do_nans_and_a_denormal_is_no_zero(acc, dtype):
    values = awkward_values(dtype)
    items, denormal = np.tile(values, 20), np.finfo(values.dtype.type).smallest_subnormal
    for drop, gone in [(0, 2), (-0.0, 2), (math.nan, 4), (denormal, 1), (-math.inf, 1)]:
        kept = filtered(items, drop, acc.filter)
        assert kept == kept_by_numpy(items, drop).tobytes()
        assert len(kept) == items.nbytes - 20 * gone * items.itemsize


@pytest.mark.parametrize(
    ("items", "drop", "kept"),
    [
        (np.array([2**64 - 1, 2**64 - 2], "u8"), 2**64 - 1, [2**64 - 2]),
        (np.array([2**53, 2**53 + 1], "i8"), Decimal(2**53 + 1), [2**53]),
        (np.array([3, 4], "i4"), 3.0, [4]),
        (np.array([0.1, 0.5], "f4"), 0.1, [0.5]),
    ],
)
def test_the_value_is_exact_for_integers_and_the_nearest_for_floats(items, drop, kept):
    assert np.frombuffer(filtered(items, drop), items.dtype).tolist() == kept


@pytest.mark.parametrize(
    ("dtype", "drop", "error", "complaint"),
    [
        ("u1", 256, ValueError, "No uint8 is 256. Drop a whole number from 0 to 255"),
        ("u1", -1, ValueError, "No uint8 is -1"),
        ("i4", 1.5, ValueError, "No int32 is 1.5"),
        ("i4", math.nan, ValueError, "No int32 is nan"),
        ("f2", 1e6, ValueError, "No float16 is near"),
        ("f4", 1e-60, ValueError, "No float32 is near"),
        pytest.param("f8", 10**400, ValueError, "No float64 is near", id="past any float"),
        ("c8", 0, ValueError, "Items of complex64 cannot be filtered"),
        ("?", 0, ValueError, "Items of bool cannot be filtered"),
        ("i4", "0", TypeError, "Pass one integer or float"),
        ("i4", [0, 1], TypeError, "Pass one integer or float"),
    ],
)
def test_a_value_that_the_type_lacks_is_refused(dtype, drop, error, complaint):
    with pytest.raises(error, match=complaint):
        filter_files(io.BytesIO(), io.BytesIO(), dtype=dtype, drop=drop)


class Applier(vpp.VPP_ACC):
    def kernel(self, function, *arrays):
        return function(self, *arrays)


@pytest.mark.parametrize("shape", [(0,), (3, 7), (9000,)])
def test_filter_array_takes_any_contiguous_part_of_an_array(device, shape):
    def keep(acc, padded):
        source = padded[1:].reshape(shape)
        target = acc.xp.empty(source.size + 3, source.dtype)[3:]
        return target[: filter_array(acc, source, target, -1).item()]

    items = mixture("i4", 1 + math.prod(shape), drop=-1)
    with Applier(device) as acc:
        assert np.array_equal(acc.submit(keep, items).result(), kept_by_numpy(items[1:], -1))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda acc, a, b: filter_array(acc, a, b.view("f4")), "View both as one type"),
        (lambda acc, a, b: filter_array(acc, a, b[1:]), "room for 7 items"),
        (lambda acc, a, b: filter_array(acc, a[::2], b), "strided"),
        (lambda acc, a, b: filter_array(acc, a[4:], a[1:]), "overlap"),
        (lambda acc, a, b: filter_array(acc, a, b, count=b[:1]), "one int64"),
    ],
)
def test_filter_array_refuses_what_the_kernel_would_get_wrong(device, call, complaint):
    with Applier(device) as acc, pytest.raises((TypeError, ValueError), match=complaint):
        acc.submit(call, np.ones(8, "i4"), np.ones(8, "i4")).result()

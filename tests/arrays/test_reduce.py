"""`arrays.reduce`."""

import collections
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Call
from tests.arrays.test_tile_cache import Counted
from vppacc import arrays

ITEMS = kit.values((23, 6, 5), "i4", noise=0)
NOISE = np.random.default_rng(0).normal(size=(301, 7)).astype("f4")


@st.composite
def jobs(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    tile, chunks = (tuple(draw(st.integers(2, 5)) for _ in shape) for _ in range(2))
    axes = st.lists(st.integers(-len(shape), -1), unique=True).map(tuple)
    return (
        tuple(shape),
        chunks,
        draw(st.sampled_from([tile, tile[0], None])),
        draw(st.none() | axes),
    )


@settings(max_examples=30)
@given(jobs())
def test_the_answer_is_numpys(reduce, job):
    shape, chunks, tile, axis = job
    items, weights = kit.values(shape, "i4", noise=0), np.arange(shape[-1], dtype="i4")

    def function(block, by):
        return (block * by).sum(axis), block.min(axis), block.max(axis)

    found = reduce(function, (Counted(items, chunks), weights), ("sum", "min", "max"), axis, tile)
    for part, expected in zip(found, function(items, weights), strict=True):
        assert type(part) is type(expected)
        kit.assert_same(np.asarray(part), expected)


def test_without_an_axis_a_result_has_any_fixed_shape(reduce):
    def histogram(block):
        return kit.library_of(block).bincount(block.ravel(), minlength=20)

    kit.assert_same(reduce(histogram, ITEMS, "sum", shape=(4, 4)), histogram(ITEMS))


@pytest.mark.parametrize("shape", [4, (4, 4, 2)])
def test_a_count_may_be_a_python_number(reduce, shape):
    Sums = collections.namedtuple("Sums", "total count")
    sums = reduce(lambda block: Sums(block.sum(0), len(block)), ITEMS, "sum", 0, shape)
    kit.assert_same(sums.total / sums.count, ITEMS.mean(0))


def test_a_function_gets_the_earlier_result_first(reduce):
    def join(earlier, later):
        return kit.library_of(earlier).concatenate([earlier, later])

    kit.assert_same(reduce(lambda block: block[:, 0, 0], ITEMS, join, shape=2), ITEMS[:, 0, 0])


def test_only_the_parts_with_a_name_must_keep_their_shape():
    with Call("cpu") as acc:
        options = {"shape": 4, "function": lambda block: (np.unique(block), len(block))}
        values, count = arrays.reduce(acc, ITEMS, (np.union1d, "sum"), **options)
    assert (values.tolist(), count) == (np.unique(ITEMS).tolist(), len(ITEMS))


def test_a_sum_counts_bools(reduce):
    found = reduce(lambda block: (True, block[0] > 1), ITEMS[:, 0], "sum", np.array([0]), 1)
    assert (found[0], found[1].tolist()) == (len(ITEMS), (ITEMS[:, 0] > 1).sum(0).tolist())


def test_a_last_block_may_have_the_shape_of_its_result(reduce):
    found = reduce(
        lambda block: block.sum(1)[:, None].repeat(2, 1), ITEMS[..., 0], "sum", 1, (9, 4)
    )
    kit.assert_same(found, ITEMS[..., 0].sum(1)[:, None].repeat(2, 1))


def test_nan_is_kept_as_in_numpy_unless_the_function_skips_it(reduce):
    items = np.array([[1, np.nan], [np.nan, np.nan], [3, 4]])
    found = reduce(lambda block: (block[0], block[0]), items, ("max", np.fmax), 0, 1)
    np.testing.assert_array_equal(found, [[np.nan, np.nan], [3, 4]])


def test_an_array_with_no_items_or_no_axes(reduce):
    assert reduce(lambda block: block.sum(0), np.ones((0, 3)), "sum", 0).tolist() == [0, 0, 0]
    assert reduce(lambda block: block.sum(), np.float64(3), "sum") == 3


def in_pairs(parts):
    while len(parts) > 1:
        parts = [sum(parts[n + 1 : n + 2], parts[n]) for n in range(0, len(parts), 2)]
    return parts[0]


@pytest.mark.parametrize("options", [{"ncu": 1}, {"ncu": 5}, {"ncu": 3, "memory_limit": 300}])
def test_every_run_gives_the_same_bits(device, options):
    def first_row(block):
        time.sleep(random.random() / 2000)
        return block[0]

    with Call(device, **options) as acc:
        total = arrays.reduce(acc, NOISE, "sum", 0, 1, function=first_row)
    kit.assert_same(total, in_pairs([*NOISE]))
    assert acc.stats().bytes_to_host == (device != "cpu") * total.nbytes
    assert acc.stats().peak_bytes <= options.get("memory_limit", 1 << 20)


def test_so_it_does_on_several_devices():
    pytest.importorskip("cupy")
    devices = [device for device in vpp.devices() if device.kind in ("cuda", "cpu")]
    with Call(devices) as acc:
        total = arrays.reduce(acc, NOISE, "sum", 0, 1, function=lambda block: block[0])
    kit.assert_same(total, in_pairs([*NOISE]))


def test_a_result_may_lie_in_the_units_state(device):
    class Reusing(vpp.VPP_ACC):
        def setup(self):
            return self.xp.zeros((6, 5), int)

        def kernel(self, block):
            return block.sum(0, out=self.state)

    counts = []
    with Reusing(device) as acc:
        total = arrays.reduce(acc, ITEMS, "sum", 0, 10, progress=counts.append)
    kit.assert_same(total, ITEMS.sum(0))
    assert counts == [1200, 1200, 360]


@pytest.mark.parametrize(
    ("function", "combine", "axis", "error", "message"),
    [
        (lambda b: b.sum(1), "sum", 0, ValueError, r"made \(4, 5\).* calls for \(6, 5\)"),
        (lambda b: b.sum(), "sum", 0, ValueError, r"made \(\)"),
        (lambda b: b, "sum", 2, ValueError, r"calls for \(4, 6\)"),
        (lambda b: b.sum(1), "sum", None, ValueError, "same kind each time"),
        (lambda b: b.sum(), "mean", None, ValueError, "return a sum and a count"),
        (lambda b: b.sum(), ("sum", "max"), None, ValueError, "1 arrays, and combine has 2"),
        (lambda b: b.sum(), "sum", 3, ValueError, "axis 3 is out of bounds"),
        (lambda b: None, "sum", None, TypeError, "is a NoneType"),
        (lambda b: b.sum(), lambda a, b: None, None, TypeError, "combine returned None"),
        (lambda b: 1 // (len(b) - 3), "sum", None, ZeroDivisionError, "by zero"),
    ],
)
def test_what_is_wrong_is_refused(reduce, function, combine, axis, error, message):
    with pytest.raises(error, match=message):
        reduce(function, ITEMS, combine, axis, 4)


def test_a_mask_is_refused():
    with Call("cpu") as acc, pytest.raises(TypeError, match="masked items"):
        arrays.reduce(acc, ITEMS, "sum", 0, function=lambda b: np.ma.masked_less(b, 99).sum(0))

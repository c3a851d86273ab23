"""Views, `concatenate` and `stack` give what NumPy's do."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import kit
from tests.arrays.test_properties import check, indices, parts_of
from vppacc import arrays

SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
DTYPES = st.sampled_from(["u1", ">i2", "<f4", "<c16", "u1,<f4", "S3"]).map(np.dtype)
examples = settings(max_examples=30)


def stored(data, folder, items):
    """The items, on one of the routes."""
    path, shape = Path(tempfile.mkdtemp(dir=folder), "a.npy"), items.shape
    kind = data.draw(st.sampled_from(["C", "F", "memory", "lz4", "shuffle, gzip, checksum"]))
    if kind in "CF":
        np.save(path, np.asarray(items, order=kind))
        return arrays.open(path)
    if kind == "memory" or not items.size:
        return arrays.open(items)
    return arrays.open(kit.write_hdf5(path, items, data.draw(parts_of(shape, 8)), kind))


@examples
@given(SHAPES, DTYPES, st.data())
def test_views_of_views(acc, shape, dtype, data):
    items = kit.values(shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        view = array = stored(data, folder, items)
        for _ in range(data.draw(st.integers(1, 3))):
            index = data.draw(indices(view.shape), label="view")
            view, items = arrays.open(view[index]), np.asarray(items[index], dtype)
            if not items.size:
                assert kit.read(acc, view[...]).shape == items.shape
                return
        assert check(acc, data, view, items).route == array.route


@pytest.mark.parametrize("join", ["concatenate", "stack"])
@examples
@given(SHAPES, DTYPES, st.data())
def test_joined(acc, join, shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - (join == "concatenate")), label="axis")
    parts = []
    for seed in range(data.draw(st.integers(1, 4))):
        own = list(shape)
        if join == "concatenate":
            own[axis] = data.draw(st.integers(0 if seed else 1, 6))
        differs = dtype.kind in "iuf" and data.draw(st.integers(0, 3)) == 3
        parts.append(kit.values(own, "i4" if differs else dtype, seed))
    with tempfile.TemporaryDirectory() as folder:
        joined = getattr(arrays, join)((stored(data, folder, part) for part in parts), axis)
        check(acc, data, joined, getattr(np, join)(parts, axis))


def test_a_view_of_a_tile_has_its_halo(acc):
    items = np.arange(30).reshape(5, 6)
    *_, tile = arrays.open(items).iter_blocks((3, 4), halo=1)
    kit.assert_same(kit.read(acc, arrays.open(tile)[...]), items[2:, 3:])


def test_compressed_bytes_cross_the_link_through_both(acc, tmp_path):
    items = np.ones((6, 50_000), "u4")
    parts = [kit.write_hdf5(tmp_path / name, items, (1, 50_000)) for name in "ab"]
    view = arrays.open(arrays.concatenate(parts)[3:9])
    assert view.decoded_on_device and view.chunks == (1, 50_000)
    kit.assert_same(kit.read(acc, view[...]), items)
    assert acc.stats().bytes_to_device < items.nbytes / 20


def test_the_slowest_route_is_the_one_that_is_named(tmp_path):
    items = np.ones((4, 4), "u2")
    parts = [kit.write_hdf5(tmp_path / name, items, (2, 2), name) for name in ("lz4", "gzip")]
    assert arrays.stack(parts).route == "host"
    assert "zlib" in arrays.stack(parts).why_not_on_device


def test_an_array_that_grows_in_a_loop(acc):
    joined = arrays.open(np.arange(1))
    for number in range(1, 600):
        joined = arrays.concatenate([joined, np.array([number])])
    kit.assert_same(kit.read(acc, joined[::50]), np.arange(0, 600, 50))


def test_work_in_place_through_a_view_reads_the_old_items(device):
    items = np.arange(40)
    with kit.Apply(device) as acc:
        turned = arrays.open(arrays.open(items)[::-1])
        arrays.map_blocks(acc, turned, items, 3, function=lambda block: block)
    assert items.tolist() == list(range(40))[::-1]


@pytest.mark.parametrize(
    ("join", "parts", "axis", "error", "message"),
    [
        ("concatenate", [], 0, ValueError, "at least one"),
        ("concatenate", "a.npy", 0, TypeError, "Pass a list"),
        ("concatenate", [np.ones((2, 3)), np.ones((2, 4))], 0, ValueError, r"1 .* \(2, 4\)"),
        ("concatenate", [np.ones((2, 3)), np.ones(2)], 1, ValueError, r"1 .* \(2,\)"),
        ("concatenate", [np.ones(2)], 1, ValueError, "axis 1"),
        ("concatenate", [np.ones(2), np.ones(2, "S1")], 0, TypeError, "Only numbers"),
        ("stack", [np.ones(2), np.ones(3)], 0, ValueError, r"1 .* \(3,\)"),
    ],
)
def test_arrays_that_do_not_fit_together_are_refused(join, parts, axis, error, message):
    with pytest.raises(error, match=message):
        getattr(arrays, join)(parts, axis)


def test_mixed_dtypes_in_a_loop_do_not_nest(acc):
    joined = arrays.open(np.zeros(1))
    for number in range(1, 600):
        joined = arrays.concatenate([joined, np.array([number], "i2")])
    kit.assert_same(kit.read(acc, joined[::50]), np.arange(0.0, 600, 50))


def test_the_chunks_are_those_of_a_part(tmp_path):
    items = kit.values((8, 8), "u2")
    parts = [kit.write_hdf5(tmp_path / str(c), items, c) for c in [(8, 1), (2, 8)]]
    assert arrays.concatenate(parts).chunks == (2, 8)


def test_a_thin_slice_of_many_arrays_does_not_hold_all_their_chunks(acc, tmp_path, monkeypatch):
    monkeypatch.setattr("vppacc.arrays._source._ALWAYS_HELD", 0)
    items = kit.values((1, 64, 64), "u2")
    block = arrays.concatenate([kit.write_hdf5(tmp_path / "a", items, items.shape)] * 9)[:, 5, 5]
    assert block.nbytes == 18
    kit.assert_same(kit.read(acc, block), items[:, 5, 5].repeat(9))

"""HDF5's virtual datasets take the route of their sources, and never hide a missing one."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import kit
from tests.arrays.test_properties import check
from vppacc import arrays

h5py = pytest.importorskip("h5py")
ITEMS = kit.values((4, 6), "u2")


def write_source(path, items=ITEMS, codec="bitshuffle"):
    kit.write_hdf5(path, items, tuple(min(n, 3) for n in items.shape), codec).file.close()
    return h5py.VirtualSource(path.name.replace("%", "%%"), "data", items.shape, items.dtype)


def write_master(path, shape, *mappings, dtype="u2", **options):
    layout = h5py.VirtualLayout(shape, dtype, **options)
    for place, source in mappings:
        layout[place] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("frames", layout, fillvalue=7)
    return path


def both_ways(path):
    return arrays.open(path, "frames"), arrays.open(h5py.File(path)["frames"])


@st.composite
def spreads(draw, count, length):
    """A way to select so many positions along an axis."""
    block = draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0]))
    blocks = count // block
    stride = draw(
        st.integers(block, (length - block) // max(1, blocks - 1) if blocks > 1 else block)
    )
    start = draw(st.integers(0, length - block - stride * (blocks - 1)))
    return h5py.MultiBlockSlice(start, stride, blocks, block)


@settings(max_examples=30)
@given(st.data())
def test_any_regular_layout(acc, data):
    shape, mappings = (9, 3, 12), []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(data.draw(st.integers(1, 4))):
            items = kit.values((6, 8), data.draw(st.sampled_from(["u2", ">u2", "u1"])), seed)
            codec = data.draw(st.sampled_from(["bitshuffle", "gzip", "none"]))
            source = write_source(Path(folder, f"{seed}%.h5"), items, codec)
            rows, columns = data.draw(st.tuples(st.integers(1, 6), st.integers(1, 8)))
            taken = data.draw(st.tuples(spreads(rows, 6), spreads(columns, 8)))
            place = data.draw(st.tuples(spreads(rows, 9), st.integers(0, 2), spreads(columns, 12)))
            mappings.append((place, source[taken]))
        path = write_master(Path(folder, "master.h5"), shape, *mappings)
        with h5py.File(path) as file:
            expected = file["frames"][...]
        assert check(acc, data, arrays.open(path), expected).route != "library"


def test_a_detectors_master_file_is_decoded_on_the_device(acc, tmp_path, monkeypatch):
    sources = [write_source(tmp_path / f"{n}.h5", ITEMS + n) for n in range(3)]
    mappings = [(np.s_[4 * n : 4 * n + 4], source) for n, source in enumerate(sources)]
    monkeypatch.chdir(tmp_path)
    opened = both_ways(write_master("master.h5", (12, 6), *mappings))
    dataset = h5py.File("master.h5")["frames"]
    monkeypatch.chdir("/")
    for array in *opened, arrays.open(dataset):
        assert array.decoded_on_device and array.chunks == (3, 3)
        kit.assert_same(kit.read(acc, array[...]), np.vstack([ITEMS, ITEMS + 1, ITEMS + 2]))


def test_sources_that_moved_with_their_master_file(acc, tmp_path):
    write_source(tmp_path / "a.h5")
    source = h5py.VirtualSource(tmp_path / "gone/a.h5", "data", ITEMS.shape)
    for array in both_ways(write_master(tmp_path / "master.h5", ITEMS.shape, (..., source))):
        kit.assert_same(kit.read(acc, array[...]), ITEMS)


def test_a_source_in_the_same_file(acc, tmp_path):
    write_source(path := tmp_path / "a.h5")
    write_master(path, ITEMS.shape, (..., h5py.VirtualSource(".", "data", ITEMS.shape)))
    for array in both_ways(path):
        assert array.decoded_on_device
        kit.assert_same(kit.read(acc, array[...]), ITEMS)


def growing(source):
    source = h5py.VirtualSource(source.path, "data", ITEMS.shape, maxshape=(None, 6))
    return np.s_[: h5py.h5s.UNLIMITED], source[: h5py.h5s.UNLIMITED]


LAYOUTS = {
    "": lambda source: ((4, 6), (..., source), {}),
    "another shape": lambda source: ((2, 2, 6), (..., source), {}),
    "irregular": lambda source: ((9, 6), ([0, 1, 5, 8], source), {}),
    "convert": lambda source: ((4, 6), (..., source), {"dtype": "u1"}),
    "grows": lambda source: ((4, 6), growing(source), {"maxshape": (None, 6)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_source_is_an_error_on_every_route(acc, tmp_path, layout):
    shape, mapping, options = LAYOUTS[layout](write_source(source := tmp_path / "a.h5"))
    path = write_master(tmp_path / "master.h5", shape, mapping, **options)
    with h5py.File(path) as file:
        expected = file["frames"][...]
    array = arrays.open(path)
    assert layout in (array.why_not_on_device or "")
    kit.assert_same(kit.read(acc, array[...]), expected)

    os.rename(source, tmp_path / "elsewhere.h5")
    with pytest.raises(OSError, match="changed") as caught:
        kit.read(acc, array[...])
    assert caught.value.filename == str(source)
    for arguments in [path], [h5py.File(path)["frames"]]:
        with pytest.raises(FileNotFoundError, match="missing") as caught:
            arrays.open(*arguments)
        assert caught.value.filename == str(source)
    h5py.File(source, "w").close()
    with pytest.raises(ValueError, match=r"a\.h5.*'data'"):
        arrays.open(path)


@pytest.mark.parametrize("taken", [..., np.s_[1:]], ids=["all", "some"])
def test_a_source_that_is_too_short_is_an_error(tmp_path, taken):
    source = write_source(tmp_path / "a.h5")
    source = source if taken is ... else source[taken]
    path = write_master(tmp_path / "master.h5", source.shape, (..., source))
    write_source(tmp_path / "a.h5", ITEMS[:3])
    with pytest.raises(ValueError, match=r"a\.h5: .* has the shape \(3, 6\)"):
        arrays.open(path)


def test_a_virtual_dataset_of_itself_is_refused(tmp_path):
    path = write_master(tmp_path / "a.h5", (3,), (..., h5py.VirtualSource(".", "frames", (3,))))
    with pytest.raises(ValueError, match="circle"):
        arrays.open(path)


@pytest.mark.parametrize("options", [{"mode": "r+"}, {"swmr": True}], ids=str)
def test_a_master_that_may_be_written_hides_no_missing_source(acc, tmp_path, options):
    source = write_source(tmp_path / "a.h5")
    path = write_master(tmp_path / "master.h5", ITEMS.shape, (..., source))
    with h5py.File(path, **options) as file:
        for _ in range(2):  # HDF5 has the source open the second time
            kit.assert_same(kit.read(acc, arrays.open(file["frames"])[...]), ITEMS)
    h5py.File(tmp_path / "a.h5", "w").close()
    with h5py.File(path, **options) as file, pytest.raises(ValueError, match=r"a\.h5.*'data'"):
        arrays.open(file["frames"])


def test_many_small_parts_of_one_chunk_are_left_to_hdf5(acc, tmp_path):
    items = kit.values((40, 2), "u2")
    source = h5py.VirtualSource(kit.write_hdf5(tmp_path / "a.h5", items, items.shape))
    rows = [(39 - row, source[row]) for row in range(40)]
    array = arrays.open(write_master(tmp_path / "master.h5", items.shape, *rows))
    assert "many small parts" in array.why_not_on_device
    kit.assert_same(kit.read(acc, array[...]), items[::-1])

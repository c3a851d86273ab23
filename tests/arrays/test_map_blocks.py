"""`map_blocks`."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import kit
from tests.arrays.kit import Apply
from tests.arrays.test_tile_cache import Counted
from vppacc import arrays
from vppacc.arrays._tiles import defaults

ITEMS = kit.values((23, 17), "i4", noise=0)


@pytest.fixture
def apply(device):
    with Apply(device) as acc:
        yield lambda function, *args, **kwargs: arrays.map_blocks(
            acc, *args, function=function, **kwargs
        )


def neighbours(items):
    """It reaches two rows and one column, and treats the array's edges unlike its middle."""
    total = items * 3
    total[2:] += items[:-2]
    total[:-1, 1:] -= items[1:, :-1]
    return total


def doubled(items):
    return items * 2


@settings(max_examples=15)
@given(st.none() | st.integers(3, 30) | st.tuples(st.integers(5, 30), st.integers(5, 20)))
def test_a_stencil_gives_what_it_would_on_the_whole_array(apply, tmp_path, shape):
    np.save(tmp_path / "in.npy", ITEMS)
    apply(neighbours, tmp_path / "in.npy", tmp_path / "out.npy", shape, halo=2, overwrite=True)
    kit.assert_same(np.load(tmp_path / "out.npy"), neighbours(ITEMS))
    assert (tmp_path / "out.npy").stat().st_size == 128 + ITEMS.nbytes
    apply(neighbours, ITEMS, out := np.zeros_like(ITEMS), shape, halo=(2, 1))
    kit.assert_same(out, neighbours(ITEMS))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda block: block.sum(axis=1), 5),
        (lambda block: block[:, :3] / 2, (5, 17)),
        (lambda block: block[:2] > 1, (None, 4)),
        (lambda block: block[..., None].repeat(3, axis=2), (5, 4)),
        (lambda block: block.sum(), (23, 17)),
    ],
)
def test_axes_that_are_not_cut_and_the_dtype_are_the_results(apply, tmp_path, function, shape):
    apply(function, ITEMS, tmp_path / "out.npy", shape, halo=1)
    kit.assert_same(np.load(tmp_path / "out.npy"), function(ITEMS))


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_an_array_with_no_axes_or_no_items(apply, tmp_path, shape):
    apply(lambda block: block / 2, np.ones(shape, "i4"), tmp_path / "out.npy")
    kit.assert_same(np.load(tmp_path / "out.npy"), np.full(shape, 0.5))


def test_records_with_any_names_reach_the_file(tmp_path):
    items = np.arange(10, dtype="u2").view([("波長", "u2"), ("it's", "u2")])
    with Apply() as acc:
        arrays.map_blocks(acc, items, tmp_path / "out.npy", 2, function=np.copy)
    kit.assert_same(np.load(tmp_path / "out.npy"), items)


def test_keywords_reach_the_kernel_with_their_arrays_on_the_device(apply):
    weights, out = np.arange(17), np.zeros(ITEMS.shape)
    apply(lambda block, by: block * by, ITEMS, out, 4, by=weights)
    assert (out == ITEMS * weights).all()


@pytest.mark.parametrize(
    ("function", "shape", "error", "message"),
    [
        (lambda block: block[1:], 5, ValueError, "length of axis 0"),
        (lambda block: block[1:], None, ValueError, "length of axis 0"),
        (lambda block: block.sum(axis=1), (5, 5), ValueError, "length of axis 1"),
        (lambda block: block[:, : len(block)], 5, ValueError, "same kind each time"),
        (lambda block: block if len(block) == 5 else block / 2, 5, ValueError, "same kind"),
        (lambda block: None, 5, TypeError, "returned a NoneType"),
        (lambda block: block * (1 // (len(block) - 3)), 5, ZeroDivisionError, "by zero"),
    ],
)
def test_a_failure_leaves_the_old_file(apply, tmp_path, function, shape, error, message):
    (out := tmp_path / "out.npy").write_bytes(b"old")
    with pytest.raises(error, match=message):
        apply(function, ITEMS, out, shape, overwrite=True)
    assert (os.listdir(tmp_path), out.read_bytes()) == (["out.npy"], b"old")
    with pytest.raises(FileExistsError):
        apply(doubled, ITEMS, out)
    apply(doubled, ITEMS, out, overwrite=True)
    kit.assert_same(np.load(out), ITEMS * 2)


def test_a_wrong_out_is_refused_before_it_is_written(apply, tmp_path):
    out = np.zeros((24, 17))
    with pytest.raises(ValueError, match=r"out has the shape \(24, 17\)"):
        apply(doubled, ITEMS, out, 5)
    assert not out.any()
    with pytest.raises(TypeError, match="out is of type NoneType"):
        apply(doubled, ITEMS, None)
    with pytest.raises(ValueError, match="For another format"):
        apply(doubled, ITEMS, tmp_path / "out.H5")


def writable_pairs(folder):
    """For each kind of array, a source and another handle on the same items."""
    h5py, _ = kit.need_hdf5()
    items = ITEMS.copy()
    yield items, items[...]
    np.save(npy := folder / "a.npy", ITEMS)
    yield npy, np.load(npy, mmap_mode="r+")
    np.save(npy := folder / "b.npy", ITEMS)
    yield np.load(npy, mmap_mode="r"), np.load(npy, mmap_mode="r+")
    kit.write_hdf5(folder / "a.h5", ITEMS, (10, 10)).file.close()
    file = h5py.File(folder / "a.h5", "r+")
    yield file["data"], file["data"]
    stored = kit.write_zarr(folder / "a.zarr", ITEMS, (10, 10), shards=(20, 20))
    yield stored, pytest.importorskip("zarr").open_array(folder / "a.zarr/../a.zarr")


def test_out_may_be_the_source_only_without_a_halo(apply, tmp_path):
    for source, out in writable_pairs(tmp_path):
        with pytest.raises(ValueError, match="overlaps the source"):
            apply(doubled, source, out, 2, halo=1)
        apply(doubled, source, out, 2)
        kit.assert_same(out[...], ITEMS * 2)


def test_the_same_goes_for_a_path(apply, tmp_path):
    np.save(path := tmp_path / "a.npy", ITEMS)
    with pytest.raises(ValueError, match="overlaps the source"):
        apply(doubled, path, path, 2, halo=1, overwrite=True)
    apply(doubled, path, path, 2, overwrite=True)
    kit.assert_same(np.load(path), ITEMS * 2)


def test_out_may_not_be_a_shifted_view_of_the_source(apply):
    items = ITEMS.copy()
    with pytest.raises(ValueError, match="overlaps the source"):
        apply(doubled, items[:-1], items[1:], 2)
    apply(doubled, items[:, :8], items[:, 8:16], 2, halo=1)
    kit.assert_same(items[:, 8:16], ITEMS[:, :8] * 2)


def test_an_overlap_is_seen_through_a_wrapper(apply):
    torch, items = pytest.importorskip("torch"), ITEMS.copy()
    with pytest.raises(ValueError, match="overlaps the source"):
        apply(doubled, torch.from_numpy(items), items, 2, halo=1)


def test_the_sources_hdf5_file_is_never_replaced(apply, tmp_path):
    dataset = kit.write_hdf5(tmp_path / "scan", ITEMS, (10, 10))
    with pytest.raises(ValueError, match="overlaps the source"):
        apply(doubled, dataset, tmp_path / "scan", overwrite=True)


def test_rows_may_go_to_a_pipe(apply, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = threading.Thread(target=lambda: (tmp_path / "a.npy").write_bytes(pipe.read_bytes()))
    reader.start()
    apply(doubled, ITEMS, pipe, 5)
    reader.join()
    kit.assert_same(np.load(tmp_path / "a.npy"), ITEMS * 2)


@pytest.fixture
def rows_too_large(monkeypatch):
    """An array whose default blocks are tiles."""
    monkeypatch.setattr(defaults, "_MOST_BYTES", 500)
    monkeypatch.setattr(defaults, "_USUAL_BYTES", 200)
    monkeypatch.setattr(defaults, "_LARGEST_ROW_OF_CHUNKS", 300)
    return Counted(ITEMS, (10, 5))


def test_a_kernel_that_reduces_rows_is_told_how_to_get_whole_ones(apply, rows_too_large):
    out = np.zeros(len(ITEMS), int)
    with pytest.raises(ValueError, match="needs whole rows, pass a number"):
        apply(lambda block: block.sum(1), rows_too_large, out)
    assert not out.any()
    apply(lambda block: block.sum(1), rows_too_large, out, 3)
    kit.assert_same(out, ITEMS.sum(1))


def test_a_file_that_takes_no_tiles_gets_whole_rows_by_default(apply, rows_too_large, tmp_path):
    with open(tmp_path / "a.npy", "ab") as file:
        apply(doubled, rows_too_large, f"/proc/self/fd/{file.fileno()}")
    kit.assert_same(np.load(file.name), ITEMS * 2)


def test_a_descriptor_that_appends_takes_rows_but_no_tiles(apply, tmp_path):
    with open(tmp_path / "a.npy", "ab") as file:
        apply(doubled, ITEMS, f"/proc/self/fd/{file.fileno()}", 5)
        kit.assert_same(np.load(file.name), ITEMS * 2)
        with pytest.raises(OSError, match="Cut only the rows"):
            apply(doubled, ITEMS, f"/proc/self/fd/{file.fileno()}", (5, 5))


def test_progress_is_shown_only_on_request(apply, capsys):
    pytest.importorskip("tqdm")
    out, counts = np.zeros_like(ITEMS), []
    apply(doubled, ITEMS, out, 10, halo=1, progress=counts.append)
    apply(doubled, ITEMS, out, 10)
    assert (counts, capsys.readouterr().err) == ([680, 680, 204], "")
    apply(doubled, ITEMS, out, 10, progress=True)
    assert "100%" in capsys.readouterr().err

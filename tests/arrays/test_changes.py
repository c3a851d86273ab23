"""A source that changes during a job is an error, and never a mix of old and new values."""

import itertools
import os
import pickle
import shutil
import time
from functools import partial

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Apply
from tests.arrays.test_overlap import ITEMS, in_hdf5, in_netcdf, in_npy, in_zarr, lazy, need
from vppacc import arrays
from vppacc.arrays import _changes
from vppacc.arrays._changes import Watch
from vppacc.arrays._folders import Snapshot
from vppacc.arrays._places import Place, Whereabouts

CLOCK_TICK_S = 0.02  # files' times are this coarse at worst
NEW = ITEMS + 1


class Changing(vpp.VPP_ACC):
    """Its third job makes the change."""

    def __init__(self, change):
        super().__init__("cpu", ncu=1, depth=2)
        self.steps = iter([int, int, lambda: (time.sleep(CLOCK_TICK_S), change())])

    def kernel(self, block):
        next(self.steps, int)()
        return block


def by_map_blocks(acc, array):
    arrays.map_blocks(acc, array, out := np.zeros_like(ITEMS), 4)
    return out


def by_iter_blocks(acc, array):
    return np.concatenate(list(acc.map(array.iter_blocks(4))))


def by_indexing(acc, array):
    return np.concatenate(list(acc.map(array[row : row + 4] for row in range(0, 40, 4))))


def npy_saved_over(folder):
    np.save(path := folder / "a.npy", ITEMS)
    return path, lambda: np.save(path, NEW)


def mapping_written_by_another(folder):
    path, _ = npy_saved_over(folder)
    return np.load(path, mmap_mode="r"), lambda: np.load(path, mmap_mode="r+").fill(1)


def hdf5_copied_over(folder, codec="bitshuffle"):
    kit.write_hdf5(folder / "new.h5", NEW, (4, 40), codec).file.close()
    dataset = kit.write_hdf5(folder / "a.h5", ITEMS, (4, 40), codec)
    return dataset, lambda: shutil.copyfile(folder / "new.h5", folder / "a.h5")


def xarrays_file_replaced(folder):
    in_netcdf(folder).group().close()
    shutil.copy(folder / "a.nc", folder / "b.nc")
    lazy_array = need("xarray").open_dataset(folder / "a.nc")["a"]
    return lazy_array, lambda: os.rename(folder / "b.nc", folder / "a.nc")


def zarr_changed(change, view=lambda stored: stored, **options):
    def prepare(folder):
        stored = kit.write_zarr(folder / "a.zarr", ITEMS, (4, 40), **options)
        return view(stored), lambda: change(stored)

    return prepare


def assigned(create, value):
    def prepare(folder):
        stored = create(folder)
        return stored, lambda: stored.__setitem__(slice(None), value)

    return prepare


def remove(stored):
    shutil.rmtree(stored.store.root)


def make_anew(stored):
    kit.write_zarr(stored.store.root, 0 * ITEMS, (4, 40), overwrite=True)


def rewrite_the_end(stored):
    stored[32:] = NEW[32:]


SEEN_BY_ANY_BLOCK = {
    ".npy saved over": npy_saved_over,
    "a mapped file written": mapping_written_by_another,
    "HDF5 copied over": hdf5_copied_over,
    "HDF5 with gzip copied over": lambda folder: hdf5_copied_over(folder, "gzip"),
    "xarray's file replaced": xarrays_file_replaced,
    "Zarr removed": zarr_changed(remove),
    "Zarr with zstd removed": zarr_changed(remove, compressors="auto"),
    "Zarr in Dask removed": zarr_changed(remove, lazy),
}
SEEN_BY_A_PASS = {
    "Zarr in Dask made anew": zarr_changed(make_anew, lazy),
    "Zarr in Dask rewritten": zarr_changed(rewrite_the_end, lazy),
    "Zarr's chunks emptied": assigned(in_zarr, 0),
    "Zarr made anew": zarr_changed(make_anew),
    "Zarr partly rewritten": zarr_changed(rewrite_the_end),
    "Zarr 2 partly rewritten": zarr_changed(rewrite_the_end, version=2),
    "shards rewritten": zarr_changed(rewrite_the_end, shards=(8, 40), compressors="auto"),
}
SEEN_AT_THE_END = {
    "the one shard and the attributes": zarr_changed(
        lambda stored: (rewrite_the_end(stored), stored.attrs.update(v=2)), shards=(40, 40)
    ),
    "a writable HDF5 dataset": assigned(in_hdf5, NEW),
    "a writable mapping": assigned(in_npy, NEW),
    "an array in memory": assigned(lambda _: ITEMS.copy(), NEW),
}
CASES = {
    f"{name} {job.__name__}": (prepare, job)
    for changes, jobs in [
        (SEEN_BY_ANY_BLOCK, [by_map_blocks, by_iter_blocks, by_indexing]),
        (SEEN_BY_A_PASS, [by_map_blocks, by_iter_blocks]),
        (SEEN_AT_THE_END, [by_map_blocks]),
    ]
    for name, prepare in changes.items()
    for job in jobs
}


@pytest.mark.parametrize(("prepare", "job"), CASES.values(), ids=CASES)
def test_a_change_is_an_error(tmp_path, prepare, job):
    source, change = prepare(tmp_path)
    with Changing(change) as acc, pytest.raises(OSError, match="changed or moved while"):
        job(acc, arrays.open(source))


def test_the_new_file_of_such_a_job_never_appears(tmp_path):
    source, change = assigned(in_zarr, 0)(tmp_path)
    with Changing(change) as acc, pytest.raises(OSError, match=r"a\.zarr"):
        arrays.map_blocks(acc, source, tmp_path / "out.npy", 4)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize("options", [{}, {"compressors": "auto"}], ids=["LZ4", "zstd"])
def test_a_zarr_folder_that_has_gone_before_the_job_is_not_read_as_empty(tmp_path, options):
    array = arrays.open(stored := kit.write_zarr(tmp_path / "a", ITEMS, (4, 40), **options))
    os.rename(tmp_path / "a", tmp_path / "b")
    with Changing(int) as acc:
        for read in lambda: by_iter_blocks(acc, array), lambda: arrays.open(stored):
            with pytest.raises(OSError, match="moved"):
                read()


@pytest.mark.parametrize("job", [by_map_blocks, by_iter_blocks])
@pytest.mark.parametrize("prepare", [npy_saved_over, assigned(in_zarr, NEW)], ids=["npy", "Zarr"])
def test_a_change_between_two_jobs_is_none(tmp_path, prepare, job):
    source, change = prepare(tmp_path)
    with Changing(int) as acc:
        assert (job(acc, array := arrays.open(source)) == ITEMS).all()
        change()
        assert (job(acc, array) == NEW).all()


def test_indexing_reports_a_change_once_and_then_reads_the_new_values(tmp_path):
    path, change = npy_saved_over(tmp_path)
    array = arrays.open(path)
    with Changing(change) as acc:
        with pytest.raises(OSError, match="Run the job again"):
            [acc.submit(array[row]).result() for row in range(4)]
        assert (by_indexing(acc, array) == NEW).all()


def another_dataset(folder):
    dataset = in_hdf5(folder)
    return dataset, lambda: (dataset.file.create_dataset("log", data=NEW), dataset.file.flush())


def swmr_append(folder):
    h5py, plugin = kit.need_hdf5()
    file = h5py.File(folder / "a.h5", "w", libver="latest")
    options = {"chunks": (3, 40), "maxshape": (None, 40), **plugin.Bitshuffle()}
    dataset, file.swmr_mode = file.create_dataset("a", data=ITEMS, **options), True
    return dataset, lambda: (dataset.resize(50, 0), dataset.__setitem__(45, 1), dataset.flush())


def zarr_append(folder, view=lambda stored: stored):
    """Some of its chunks hold only the fill value, and so are never written."""
    stored = kit.write_zarr(folder / "a.zarr", ITEMS, (3, 1), fill_value=2)
    return view(stored), lambda: need("zarr").open_array(folder / "a.zarr").append(NEW[:4])


def clock_ahead(folder):
    stored, soon = in_zarr(folder), time.time() + CLOCK_TICK_S
    for path in folder.rglob("*"):
        os.utime(path, (soon, soon))
    return stored, int


@pytest.mark.parametrize("job", [by_map_blocks, by_iter_blocks])
@pytest.mark.parametrize(
    "prepare",
    [
        another_dataset,
        swmr_append,
        zarr_append,
        lambda folder: zarr_append(folder, lazy),
        clock_ahead,
        zarr_changed(lambda stored: stored.attrs.update(done=True)),
        zarr_changed(lambda stored: stored.attrs.update(done=True), version=2),
    ],
)
def test_nor_is_a_write_that_leaves_the_items_alone(tmp_path, prepare, job):
    source, change = prepare(tmp_path)
    with Changing(change) as acc:
        assert (job(acc, arrays.open(source)) == ITEMS).all()


@pytest.mark.parametrize("create", [in_zarr, in_hdf5, in_npy])
def test_a_loop_over_map_may_work_in_place_even_across_chunks(tmp_path, create):
    array = arrays.open(stored := create(tmp_path))
    with Apply("cpu", depth=1) as acc:
        results = acc.map(array.iter_blocks(3), function=lambda block: block + 1)
        for block, result in zip(array.iter_blocks(3), results, strict=True):
            time.sleep(CLOCK_TICK_S / 4)
            stored[block.slices] = result
    assert (stored[...] == NEW).all()


@pytest.mark.parametrize("options", [{}, {"compressors": "auto"}], ids=["LZ4", "zstd"])
def test_a_shard_may_be_read_while_work_in_place_replaces_it(tmp_path, options):
    stored = kit.write_zarr(tmp_path, ITEMS, (2, 20), shards=(40, 40), **options)
    with Apply("cpu") as acc:
        arrays.map_blocks(acc, stored, stored, 1, function=lambda block: block * 1000 + 7)
    assert (stored[...] == ITEMS * 1000 + 7).all()


@pytest.mark.parametrize("shape", [(4, 40), (3, 7)])
def test_a_change_is_seen_in_chunks_that_are_cached(tmp_path, shape):
    stored = kit.write_zarr(tmp_path, ITEMS, (20, 20))
    change = partial(stored.__setitem__, np.s_[20:], NEW[20:])
    with Changing(change) as acc, pytest.raises(OSError, match="changed or moved while"):
        list(acc.map(arrays.open(stored).iter_blocks(shape, halo=(19, 1))))


@pytest.mark.parametrize("most", [1000, 20])
def test_a_tile_looks_at_the_watched_files_that_begin_in_it(tmp_path, most):
    stored = kit.write_zarr(tmp_path, NEW[:10, :21], (2, 3))
    snapshot, seen = Snapshot(stored, str(tmp_path), most), []
    for row, column in np.ndindex(5, 7):
        status = os.stat(path := tmp_path / f"c/{row}/{column}")
        os.utime(path, ns=(0, 0))
        corners = itertools.product(range(0, 10, 3), range(0, 21, 7))
        found = [
            (y, x) for y, x in corners if snapshot.changed_in((range(y, y + 3), range(x, x + 7)))
        ]
        seen.append(snapshot.any_changed())
        assert found == [(2 * row // 3 * 3, 3 * column // 7 * 7)] * seen[-1]
        os.utime(path, ns=(0, status.st_mtime_ns))
    assert seen == [most > 35 or number % 2 == 0 for number in range(35)]


def test_a_grid_of_more_files_than_64_bits_can_count_is_watched(tmp_path):
    stored = need("zarr").create_array(tmp_path, shape=(2**40, 2**40), chunks=(1, 1), dtype="u1")
    snapshot, last = Snapshot(stored, str(tmp_path), 100), range(2**40 - 1, 2**40)
    assert not snapshot.any_changed()
    stored[-1, -1] = 1
    assert snapshot.changed_in((last, last)) and not snapshot.changed_in((last, range(9)))


def test_of_many_files_a_block_checks_a_few_in_turn_and_the_end_all(tmp_path, monkeypatch):
    paths = [tmp_path / str(number) for number in range(100)]
    for path in paths:
        path.touch()
    source, looks, look = arrays.open(ITEMS)._source, [], _changes.version_of
    source.whereabouts = Whereabouts(Place(0), tuple(Place(p, path=str(p)) for p in paths))
    by_blocks, whole = Watch(source), Watch(source)
    paths[-1].write_text("new")
    monkeypatch.setattr(_changes, "version_of", lambda path: looks.append(path) or look(path))

    def read_block():
        with by_blocks.reading(None):
            pass
        return len(looks)

    assert [read_block() for _ in range(3)] == [32, 64, 96]
    with pytest.raises(OSError, match=r"changed.*99"):
        read_block()
    with pytest.raises(OSError, match=r"changed.*99"), whole.whole_job(may_be_rewritten=False):
        pass


def test_blocks_can_be_pickled_for_a_loaders_workers(tmp_path):
    array = arrays.open(npy_saved_over(tmp_path)[0])
    with Changing(int) as acc:
        for block in array[:4], next(array.iter_blocks(4)), array[:4]:
            assert (acc.submit(block).result() == ITEMS[:4]).all()
            assert (acc.submit(pickle.loads(pickle.dumps(block))).result() == ITEMS[:4]).all()

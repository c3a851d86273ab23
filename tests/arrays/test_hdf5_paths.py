"""An HDF5 file that is given by its path is kept closed, and must stay as it was."""

import os
import pickle
import resource
import shutil

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Apply
from tests.arrays.test_changes import NEW, Changing, by_indexing, by_iter_blocks, by_map_blocks
from tests.arrays.test_overlap import ITEMS, need, stencil
from tests.arrays.test_packing import write_netcdf
from tests.support import run_python
from vppacc import arrays
from vppacc._files.routes import PLAIN

pytestmark = pytest.mark.usefixtures("no_old_garbage")

CODECS = {"bitshuffle": "device", "gzip": "host", "none": "direct", "lzf": "library"}
every_route = pytest.mark.parametrize("codec", CODECS)


def write(path, codec="bitshuffle", items=ITEMS, **options):
    kit.write_hdf5(path, items, None if codec == "none" else (4, 40), codec, **options).file.close()
    return path


@every_route
@pytest.mark.parametrize("mode", [vpp.h2c, vpp.p2p])
def test_it_takes_its_route_and_keeps_nothing_of_h5pys(acc, tmp_path, codec, mode):
    path, h5f = write(tmp_path / "a", codec, file_options={"userblock_size": 512}), need("h5py").h5f
    before = h5f.get_obj_count()
    array = arrays.open(path, mode=mode)
    assert array.route == CODECS[codec]
    for block in array[3:], pickle.loads(pickle.dumps(array[3:])):
        kit.assert_same(kit.read(acc, block), ITEMS[3:])
    assert h5f.get_obj_count() == before


def test_chunks_that_hdf5_lists_wrongly_are_fetched(acc, tmp_path):
    path = write(tmp_path / "a", maxshape=(40, None), file_options={"libver": "latest"})
    kit.assert_same(by_iter_blocks_of(acc, arrays.open(path)), ITEMS)


def by_iter_blocks_of(acc, array):
    return np.concatenate([*map(kit.as_array, acc.map(array.iter_blocks(7)))])


MANY = """
import glob
from tests.arrays.kit import Apply
from vppacc import arrays

opened = [arrays.open(path) for path in glob.glob("*.h5")]
with Apply() as acc:
    print(len(opened), sum(acc.map((array[:] for array in opened), function=lambda x: x.sum())))
"""


def test_a_thousand_files_need_few_descriptors(tmp_path):
    originals = [write(tmp_path / codec, codec) for codec in CODECS]
    for number in range(1000):
        shutil.copy(originals[number % len(originals)], tmp_path / f"{number}.h5")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    done = run_python("-c", MANY, stand_in=False, cwd=tmp_path, preexec_fn=limit)
    assert done.stdout == f"1000 {1000 * ITEMS.sum()}\n"


SENT = """
import pathlib, pickle
from tests.arrays.kit import Apply

with Apply() as acc:
    block = pickle.loads(pathlib.Path("block").read_bytes())
    print(acc.submit(block, function=lambda x: x.sum()).result())
"""


def test_another_process_finds_the_filter_that_a_block_needs(tmp_path):
    block = arrays.open(write(tmp_path / "a.h5", "blosc, its own"))[:]
    (tmp_path / "block").write_bytes(pickle.dumps(block))
    assert run_python("-c", SENT, stand_in=False, cwd=tmp_path).stdout == f"{ITEMS.sum()}\n"


CHANGES = {
    "copied over": shutil.copyfile,
    "replaced": os.rename,
    "removed": lambda _, path: os.remove(path),
}


@every_route
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("job", [by_map_blocks, by_iter_blocks, by_indexing])
def test_a_change_after_open_is_an_error(tmp_path, codec, change, job):
    path, new = write(tmp_path / "a.h5", codec), write(tmp_path / "new.h5", codec, NEW)
    used, unused = arrays.open(path), arrays.open(path)
    with Changing(lambda: change(new, path)) as acc:
        for array in used, used, unused:
            with pytest.raises(OSError, match="changed") as caught:
                job(acc, array)
            assert caught.value.filename == str(path)


@pytest.mark.parametrize("codec", ["gzip", "bzip2"])
def test_a_damaged_chunk_is_named(acc, tmp_path, codec):
    with need("h5py").File(path := write(tmp_path / "a.h5", codec), "r+") as file:
        file["data"].id.write_direct_chunk((8, 0), b"\xff" * 99)
    with pytest.raises(ValueError, match=r"a\.h5: chunk \(2, 0\) of /data"):
        kit.read(acc, arrays.open(path)[:])


OPENERS = {
    "netCDF4": lambda path: need("netCDF4").Dataset(path),
    "xarray": lambda path: need("xarray").open_dataset(path),
    "h5py": lambda path: need("h5py").File(path),
    "h5py, writing": lambda path: need("h5py").File(path, "r+"),
    "h5py, not locking": lambda path: need("h5py").File(path, locking=False),
    "h5py, always locking": lambda path: need("h5py").File(path, locking=True),
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_the_program_may_have_it_open_too(acc, tmp_path, opener):
    kit.need_hdf5()
    with opener(path := write_netcdf(tmp_path / "a.nc", ITEMS, {}, zlib=True)) as file:
        variable = file["v"]
        kit.assert_same(by_iter_blocks_of(acc, arrays.open(path)), ITEMS)
        assert (variable[:] == ITEMS).all()


def test_but_not_for_writing_by_another_library_whose_cache_we_cannot_see(tmp_path):
    kit.need_hdf5()
    path = write_netcdf(tmp_path / "a.nc", ITEMS, {})
    with need("netCDF4").Dataset(path, "a"), pytest.raises(OSError, match="Close it first"):
        arrays.open(path)


def test_a_job_may_write_to_its_file_but_not_over_its_items(device, tmp_path):
    path = write(tmp_path / "scan")
    with Apply(device) as acc:
        with pytest.raises(ValueError, match="overlaps the source"):
            arrays.map_blocks(acc, path, path, overwrite=True)
        with need("h5py").File(path, "r+") as file:
            array, out = arrays.open(path), file.create_dataset("out", ITEMS.shape, "i4")
            arrays.map_blocks(acc, array, out, 4, halo=1, function=stencil)
            assert (out[...] == stencil(ITEMS)).all()
            with pytest.raises(ValueError, match="overlaps the source"):
                arrays.map_blocks(acc, array, file["data"], 4, halo=1, function=stencil)
            arrays.map_blocks(acc, array, file["data"], 4, function=lambda block: block + 1)
            assert (file["data"][...] == NEW).all()


@every_route
def test_the_caller_may_hold_h5pys_lock(acc, tmp_path, codec):
    with need("h5py").File(path := write(tmp_path / "a.h5", codec)) as file:
        (found,) = [by_iter_blocks_of(acc, arrays.open(path, name)) for name, _ in file.items()]
    kit.assert_same(found, ITEMS)


def master(path, **targets):
    h5py = need("h5py")
    with h5py.File(path, "w") as file:
        for name, target in targets.items():
            file[f"entry/{name}"] = h5py.ExternalLink(*target)
            file[f"soft/{name}"] = h5py.SoftLink(f"/entry/{name}")
    return path


@every_route
def test_a_link_takes_the_route_of_its_file(acc, tmp_path, codec):
    (tmp_path / "sub").mkdir()
    write(tmp_path / "sub/frames.h5", codec)
    master(tmp_path / "sub/middle.h5", data=("/moved/away/frames.h5", "data"))
    path = master(tmp_path / "master", a=("sub/frames.h5", "/"), b=("sub/middle.h5", "soft/data"))
    with need("h5py").File(path) as file:
        names = "entry/a/data", "soft/a/data", "entry/b"
        opened = [arrays.open(path), *(arrays.open(path, name) for name in names)]
        for array in *opened, *(arrays.open(file[name]) for name in names):
            assert array.route == CODECS[codec]
            kit.assert_same(kit.read(acc, array[:]), ITEMS)
    with pytest.raises(ValueError, match="overlaps the source"):
        arrays.map_blocks(acc, opened[0], path, overwrite=True)


def test_a_broken_link_names_the_file(tmp_path):
    write(tmp_path / "frames.h5")
    links = {"gone": ("gone.h5", "data"), "wrong": ("frames.h5", "x"), "round": ("m", "soft/round")}
    path = master(tmp_path / "m", **links)
    for name in "entry/gone", "soft/gone/deeper":
        with pytest.raises(FileNotFoundError, match="leads to a file that is missing") as caught:
            arrays.open(path, name)
        assert caught.value.filename == str(tmp_path / "gone.h5")
    with pytest.raises(ValueError, match=r"frames\.h5: it has no 'x'"):
        arrays.open(path, "entry/wrong")
    with pytest.raises(ValueError, match="in a circle"):
        arrays.open(path, "entry/round")
    with pytest.raises(ValueError, match=r"'entry/gone' \(its file is missing\)"):
        arrays.open(path)


def test_a_source_for_other_datasets_has_the_stored_values(acc, tmp_path):
    kit.need_hdf5()
    from vppacc.arrays._hdf5.opening import source_in_file

    path = str(write_netcdf(tmp_path / "a.nc", ITEMS, {"scale_factor": 0.5}))
    kit.assert_same(kit.read(acc, arrays.Array(source_in_file(path, "/v", PLAIN))[:]), ITEMS)
    with pytest.raises(ValueError, match="no array named '/'"):
        source_in_file(path, "/", PLAIN)


def test_a_file_that_is_written_without_a_lock_is_refused(tmp_path):
    with open(path := write(tmp_path / "a.h5"), "r+b"), pytest.raises(OSError, match="for writing"):
        arrays.open(path)


@pytest.mark.parametrize(("labels", "dims"), [(5, None), ("yx", None), (["y", "x"], ("y", "x"))])
def test_labels_of_any_kind_do_not_keep_the_items_away(tmp_path, labels, dims):
    with need("h5py").File(path := write(tmp_path / "a.h5"), "r+") as file:
        file["data"].attrs["DIMENSION_LABELS"] = labels
    assert arrays.open(path).dims == dims


def test_a_thread_may_read_after_the_main_one_has_ended(tmp_path):
    write(path := tmp_path / "a.h5", "gzip", np.ones((80_000, 40), "i4"))
    program = f"""
import threading
from tests.arrays import kit
from vppacc import arrays

def work():
    threading.main_thread().join()
    print(kit.read(acc, array[...]).sum())
    acc.close()

acc, array = kit.Bytes("cpu"), arrays.open({str(path)!r})
kit.read(acc, array[:1])
threading.Thread(target=work).start()
"""
    assert run_python("-c", program).stdout.split() == ["3200000"]

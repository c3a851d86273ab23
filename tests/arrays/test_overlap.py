"""`out` over the source's own storage gives the right result or is refused, by any way to it."""

import mmap
import os
import tempfile

import numpy as np
import pytest

from tests.arrays import kit
from tests.arrays.kit import Apply
from vppacc import arrays

ITEMS = kit.values((40, 40), "i4", noise=0)


def stencil(items):
    total = items * 2
    total[1:] += items[:-1]
    return total


def need(name):
    return pytest.importorskip(name)


class Wrapper:
    shape, dtype, ndim = ITEMS.shape, ITEMS.dtype, 2

    def __init__(self, get):
        self.get = get

    def __getitem__(self, key):
        return self.get()[key]

    def __setitem__(self, key, items):
        self.get()[key] = items


def in_hdf5(folder):
    h5py, _ = kit.need_hdf5()
    return h5py.File(folder / "a.h5", "w").create_dataset("a", data=ITEMS, chunks=(4, 40))


def in_zarr(folder):
    return kit.write_zarr(folder / "a.zarr", ITEMS, (4, 40))


def in_netcdf(folder):
    file = need("netCDF4").Dataset(folder / "a.nc", "w")
    file.createDimension("y", 40), file.createDimension("x", 40)
    (variable := file.createVariable("a", "i4", ("y", "x")))[:] = ITEMS
    return variable


def in_npy(folder):
    np.save(folder / "a.npy", ITEMS)
    return np.load(folder / "a.npy", mmap_mode="r+")


def in_memory(_):
    return ITEMS.copy()


def virtual(dataset):
    h5py = need("h5py")
    layout = h5py.VirtualLayout(dataset.shape, dataset.dtype)
    layout[...] = h5py.VirtualSource(dataset)
    return dataset.file.create_virtual_dataset("virtual", layout)


def hard_link(dataset):
    dataset.file["link"] = dataset
    return need("h5py").File(dataset.file.filename, "r+")["link"]


def mapped_again(items):
    os.link(items.filename, link := f"{items.filename}.link")
    with open(link, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return np.frombuffer(memory, "i4", offset=items.offset).reshape(items.shape)


def by_path(stored):
    path = str(stored.store.root)
    return Wrapper(lambda: need("zarr").open_array(path))


def by_tensorstore(stored):
    spec = {"driver": "zarr3", "kvstore": f"file://{stored.store.root}/"}
    return need("tensorstore").open(spec).result()


def lazy(items):
    return need("dask.array").from_array(items, chunks=(4, 40), name=False)


def by_fsspec(stored):
    need("fsspec")
    return need("zarr").open_array(need("zarr").storage.FsspecStore.from_url(f"{stored.store}"))


def by_xarray(stored):
    need("zarr").open_group(folder := stored.store.root.parent)
    return need("xarray").open_zarr(folder, chunks=None, consolidated=False)["a.zarr"]


def in_named_zarr(folder):
    return kit.write_zarr(folder / "a.zarr", ITEMS, (4, 40), dimension_names=("y", "x"))


WAYS = {
    "h5py's astype": (in_hdf5, lambda dataset: dataset.astype("i8")),
    "a hard link in HDF5": (in_hdf5, hard_link),
    "a virtual dataset": (in_hdf5, virtual),
    "a class that holds the file": (in_hdf5, lambda d: Wrapper(lambda file=d.file: file["a"])),
    "Dask in xarray": (in_hdf5, lambda dataset: need("xarray").DataArray(lazy(dataset))),
    "a class that holds the path": (in_zarr, by_path),
    "TensorStore": (in_zarr, by_tensorstore),
    "fsspec": (in_zarr, by_fsspec),
    "lazy xarray": (in_named_zarr, by_xarray),
    "a store in memory": (lambda _: kit.write_zarr({}, ITEMS, (4, 40)), lazy),
    "netCDF4": (in_netcdf, lambda variable: variable.group()["a"]),
    "netCDF4 in Dask": (in_netcdf, lazy),
    "another mapping": (in_npy, mapped_again),
    "a mapping as a plain array": (in_npy, np.asarray),
    "xarray in memory": (in_memory, lambda items: need("xarray").DataArray(items)),
    "a closure": (in_memory, lambda items: Wrapper(lambda: items)),
}


def run(source, out, function, halo=0):
    with Apply("cpu", depth=1) as acc:  # so that each block is read after the last is written
        arrays.map_blocks(acc, source, out, 4, halo=halo, function=function)


@pytest.mark.parametrize(("create", "reach"), WAYS.values(), ids=WAYS)
def test_a_halo_is_right_or_refused_and_work_in_place_is_right(tmp_path, create, reach):
    out = create(tmp_path)
    source, expected = reach(out), stencil(ITEMS)
    try:
        run(source, out, stencil, halo=1)
    except ValueError as error:
        assert "overlaps the source" in str(error)
        expected = ITEMS
    assert (out[...] == expected).all()
    run(source, out, lambda block: block + 1)
    assert (out[...] == expected + 1).all()


@pytest.mark.parametrize("create", [in_hdf5, in_zarr, in_npy])
@pytest.mark.parametrize("mix", [np.transpose, lambda x: x[::-1], lambda x: x - x.max(axis=0)])
def test_a_view_that_mixes_the_items_is_right_even_without_a_halo(tmp_path, create, mix):
    out = create(tmp_path)
    run(mix(lazy(Wrapper(lambda: out))), out, np.copy)
    assert (out[...] == mix(ITEMS)).all()


def test_so_is_an_out_that_is_the_view(tmp_path):
    run(tmp_path / "a.npy", (items := in_npy(tmp_path))[::-1], np.copy)
    assert (items == ITEMS[::-1]).all()
    stored = in_zarr(tmp_path)
    run(stored, Wrapper(lambda: stored), stencil, halo=1)
    assert (stored[...] == stencil(ITEMS)).all()


def test_so_are_two_views_in_tensorstore():
    stored = need("tensorstore").array(ITEMS.copy())
    run(stored[::-1].translate_to[0], stored, np.copy)
    assert (np.asarray(stored) == ITEMS[::-1]).all()


def test_neighbours_in_one_file_need_no_copy(tmp_path, monkeypatch):
    monkeypatch.delattr(tempfile, "TemporaryFile")
    dataset, variable = in_hdf5(tmp_path), in_netcdf(tmp_path)
    halves = np.memmap(tmp_path / "raw", "i4", "w+", shape=(2, 40, 40))
    halves[0] = ITEMS
    source, out = (in_named_zarr(tmp_path / "group" / name) for name in "ab")
    for pair in [
        (dataset.astype("i4"), dataset.file.create_dataset_like("b", dataset)),
        (variable, variable.group().createVariable("b", "i4", ("y", "x"))),
        (by_xarray(source), kit.write_zarr(tmp_path / "group/a/b", ITEMS, (4, 40))),
        (lazy(source), out),
        halves,
    ]:
        run(*pair, stencil, halo=1)
        assert (pair[1][...] == stencil(ITEMS)).all()


@pytest.mark.parametrize("is_view", [False, True])
def test_decoded_values_do_not_replace_their_packed_numbers(tmp_path, is_view):
    out = kit.write_zarr(path := tmp_path / "a", ITEMS, (8, 8), attributes={"scale_factor": 2.0})
    source = arrays.concatenate([arrays.open(path)[:]]) if is_view else path
    with Apply("cpu") as acc:
        with pytest.raises(ValueError, match="decode=False"):
            arrays.map_blocks(acc, source, out, function=lambda block: block)
        arrays.map_blocks(acc, arrays.open(path, decode=False), out, function=lambda b: b + 1)
    kit.assert_same(out[...], ITEMS + 1)

"""Paths, URLs and names lead to an array and its description, or to an error with a remedy."""

import os
import sys

import numpy as np
import pytest

from tests.arrays import kit
from tests.arrays.test_overlap import ITEMS, need
from tests.arrays.test_packing import assert_as_in_xarray, write_netcdf
from vppacc import arrays

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated")


def hdf5(path, names, **options):
    with kit.need_hdf5()[0].File(path, "w", **options) as file:
        for name in names:
            file.create_dataset(name, data=ITEMS, chunks=(4, 40), compression="gzip")


def zarr_store(path, names, version=3):
    group = need("zarr").open_group(path, zarr_format=version)
    for name in names:
        group.create_array(name, data=ITEMS, chunks=(4, 40))


WRITERS = {
    "HDF5": hdf5,
    "HDF5 with a user block": lambda path, names: hdf5(path, names, userblock_size=4096),
    "Zarr 2": lambda path, names: zarr_store(path, names, 2),
    "Zarr 3": zarr_store,
}
every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_format
def test_any_spelling_of_a_path_and_a_name_outlives_a_chdir(acc, tmp_path, monkeypatch, write):
    write(path := tmp_path / "no suffix", ["entry/data"])
    monkeypatch.chdir(tmp_path)
    paths = path, path.name, os.fsencode(path.name), path.as_uri(), f"file://{path}"
    opened = [arrays.open(each) for each in paths]
    opened += [arrays.open(path, name) for name in ("entry/data", "/entry//data/", "entry", "/")]
    monkeypatch.chdir("/")
    for array in opened:
        assert (array.chunks, array.dims, array.attrs) == ((4, 40), None, {})
        assert array.route != "library"
        kit.assert_same(kit.read(acc, array[:]), ITEMS)


@every_format
@pytest.mark.parametrize("name", [None, "c", "a/c", "b/c"])
def test_without_the_right_name_the_error_lists_them(tmp_path, write, name):
    write(path := tmp_path / "a", ["a/x", "b"])
    with pytest.raises(ValueError, match=r"names:\n  'a/x' \(40, 40\)\n  'b' \(40, 40\)$"):
        arrays.open(path, name)


@every_format
def test_a_file_may_hold_no_array(tmp_path, write):
    write(tmp_path / "a", [])
    with pytest.raises(ValueError, match="lists no array"):
        arrays.open(tmp_path / "a")


def test_the_list_is_bounded(tmp_path):
    hdf5(tmp_path / "a", [f"{number:03}{'x' * 999}" for number in range(300)])
    with pytest.raises(ValueError, match="and at least 181 more") as caught:
        arrays.open(tmp_path / "a")
    assert len(str(caught.value)) < 4000


def test_a_url_is_opened_by_its_name_or_else_listed(acc, tmp_path, monkeypatch):
    zarr_store(tmp_path, ["a/b"])

    def open_url(url, name, options):
        assert (url, options) == ("s3://me:secret@bucket", {"region": "here"})
        return need("zarr").open(tmp_path, path=name, mode="r")

    def open_remote(name):
        return arrays.open("s3://me:secret@bucket", name, storage_options={"region": "here"})

    monkeypatch.setattr("vppacc.arrays._opening.open_url", open_url)
    for name in None, "/a/b":
        kit.assert_same(kit.read(acc, open_remote(name)[:]), ITEMS)
    with pytest.raises(ValueError, match="'a/b'") as caught:
        open_remote("c")
    assert "secret" not in str(caught.value)


@pytest.fixture(params=["netCDF", 2, 3])
def climate(request, tmp_path):
    """One variable, and all that may describe it."""
    kit.need_hdf5(), need("zarr"), need("netCDF4")
    attrs = {"units": "K", "grid_mapping": "crs", "levels": [1, 2]}
    dataset = need("xarray").Dataset(
        {"v": (("time", "x"), ITEMS, attrs), "crs": 0, "edges": (("time", "two"), ITEMS[:, :2])},
        {"time": ("time", np.arange(40), {"bounds": "edges"}), "lat": ("x", ITEMS[0]), "z": 2},
    )
    if request.param == "netCDF":
        dataset.to_netcdf(tmp_path / "a", encoding={"v": {"chunksizes": (7, 9)}})
    else:
        dataset.to_zarr(
            tmp_path / "a", zarr_format=request.param, encoding={"v": {"chunks": (7, 9)}}
        )
    return tmp_path / "a"


def test_the_one_data_variable_needs_no_name(acc, climate):
    kit.assert_same(kit.read(acc, arrays.open(climate)[:]), ITEMS)
    with pytest.raises(ValueError, match=r"named 'two'.*\n  'v' \(40, 40\)\n  'crs' \(\)"):
        arrays.open(climate, "two")
    for name in "v", "time", "lat", "z":
        assert_as_in_xarray(acc, climate, name=name)


def test_every_way_to_an_array_describes_it_alike(climate):
    need("dask.array")
    engine = "zarr" if climate.is_dir() else "netcdf4"
    lazy, cut = (need("xarray").open_dataset(climate, engine=engine, chunks=c) for c in (None, {}))
    if climate.is_dir():
        files = [need("zarr").open_group(climate)]
    else:
        files = [need("h5py").File(climate), need("netCDF4").Dataset(climate)]
    for source in climate, *(file["v"] for file in [lazy, cut, *files]), lazy["v"].variable:
        array = arrays.open(source)
        assert (array.chunks, array.dims) == ((7, 9), ("time", "x"))
        assert array.attrs.keys() - {"coordinates"} == {"units", "grid_mapping", "levels"}
        assert array.attrs["units"] == "K"
    assert arrays.open(lazy["v"].T).chunks == (9, 7)
    assert arrays.open(lazy["v"][3]).chunks == (9,)
    assert arrays.open(lazy["v"].load()).chunks is None
    array = arrays.open(data := cut["v"].data)
    assert (array.chunks, array.dims, array.attrs) == ((7, 9), None, {})
    assert arrays.open(data[3:]).chunks is arrays.open(data.rechunk(-1)).chunks is None


@pytest.mark.parametrize("decode", [True, False])
def test_the_oddities_of_netcdf(acc, tmp_path, decode):
    kit.need_hdf5()
    with need("netCDF4").Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, length in ("t", None), ("y", 3), ("x", 4):
            file.createDimension(name, length)
        file.createVariable("t", "f8", "t")[:2] = 1, 2
        file.createVariable("y", "i2", "x")[:] = ITEMS[0, :4]
        file.createVariable("x", "i2", ("x", "y"))[:] = ITEMS[:4, :3]
        file.createVariable("empty", "f4", ("t", "y"), fill_value=-1)
        short = file.createVariable("short", "i2", ("t", "y"), fill_value=7, zlib=True)
        short[:2] = ITEMS[:2, :3]
        short.setncatts({"none": "", "words": ["a", "b"], "one": [1.5], "two": [1, 2], "é": "ü"})
        for dtype in "i1", "u2", "i8", "u8", "f4":
            file.createVariable(dtype, dtype, "t", fill_value=False)[:1] = 1
        file.createVariable("group/long", "f4", "t")[:7] = np.arange(7)
        file.createVariable("group/wide", "f4", ("y", "t"), fill_value=-1)[:, :2] = ITEMS[:3, :2]
        names = list(file.variables)
    for name in names:
        for index in np.s_[:], np.s_[:1], np.s_[[3, 0]], np.s_[2:]:
            assert_as_in_xarray(acc, path, index, name, decode)
    assert arrays.open(path, "group/long").dims == ("t",)
    expected = np.full((3, 7), np.nan if decode else -1, "f4")
    expected[:, :2] = ITEMS[:3, :2]
    kit.assert_same(kit.read(acc, arrays.open(path, "group/wide", decode=decode)[:]), expected)
    with pytest.raises(ValueError, match=r"'y' \(4,\)") as caught:
        arrays.open(path, "z")
    assert "_nc4" not in str(caught.value)


def test_an_axis_may_have_a_label_or_no_name(tmp_path):
    hdf5(path := tmp_path / "a.h5", ["a"])
    with need("h5py").File(path, "r+") as file:
        file["a"].dims[1].label = "x"
        file["a"].attrs.update(CLASS="IMAGE", nothing=need("h5py").Empty("S1"))
    array = arrays.open(path)
    assert (array.dims, array.attrs) == ((None, "x"), {"CLASS": "IMAGE", "nothing": ""})
    kit.write_zarr(tmp_path / "b", ITEMS, (4, 4), dimension_names=[None, "x"])
    assert arrays.open(tmp_path / "b").dims == (None, "x")


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_netcdf_3_is_read_only_through_its_library(acc, tmp_path, kind):
    with need("netCDF4").Dataset(path := tmp_path / "a.nc", "w", format=kind) as file:
        file.createVariable("v", "i4", file.createDimension("x", 40))[:] = ITEMS[0]
        kit.assert_same(kit.read(acc, arrays.open(file["v"])[:]), ITEMS[0])
    with pytest.raises(ValueError, match=r"netCDF-3.*xarray\.open_dataset"):
        arrays.open(path, "v")


@pytest.mark.parametrize("kept", [8, 40, 1000, -1])
def test_a_file_that_is_cut_short(tmp_path, kept):
    kit.need_hdf5()
    path = write_netcdf(tmp_path / "a.nc", ITEMS, {})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"a\.nc: cut short or damaged"):
        arrays.open(path, "v")


def test_damaged_metadata(tmp_path):
    hdf5(path := tmp_path / "a.h5", ["a"])
    path.write_bytes(path.read_bytes().replace(b"SNOD", b"????"))
    zarr_store(tmp_path / "b", ["a"])
    (tmp_path / "b/a/zarr.json").write_text('{"zarr_format": 3, "no')
    for source in path, tmp_path / "b":
        for name in "a", None:
            with pytest.raises(ValueError, match="Get a new copy"):
                arrays.open(source, name)


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    hdf5(tmp_path / "hdf5", ["a"]), zarr_store(tmp_path / "zarr", ["a"])
    for library in "h5py", "zarr":
        monkeypatch.setitem(sys.modules, library, None)
    for source in tmp_path / "hdf5", tmp_path / "zarr", "s3://remote":
        with pytest.raises(ImportError, match=rf"vppacc\[{os.path.basename(source)}\]"):
            arrays.open(source)


def test_arguments_that_do_not_apply_are_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", ITEMS)
    kit.write_zarr(tmp_path / "b", ITEMS, (4, 40))
    for source in path, tmp_path / "b":
        with pytest.raises(ValueError, match="is one array"):
            arrays.open(source, "name")
    with pytest.raises(ValueError, match="from the root"):
        arrays.open(tmp_path, "b/../b")
    with pytest.raises(TypeError, match="Pass a str"):
        arrays.open(tmp_path / "b", 0)
    for source in ITEMS, arrays.open(ITEMS):
        with pytest.raises(TypeError, match="name is for a path"):
            arrays.open(source, "name")
    for source in ITEMS, path, path.as_uri():
        with pytest.raises(TypeError, match="remote store"):
            arrays.open(source, storage_options={"region": "here"})

"""A path gives xarray's values, bit for bit, and a netCDF4 variable its own with NaN for gaps."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import kit
from tests.arrays.test_overlap import need
from vppacc import arrays
from vppacc.arrays import _packing

pytestmark = pytest.mark.filterwarnings(
    "ignore:variable .* has", "ignore:Consolidated", "ignore:.*encountered in"
)

SHAPE = 9, 13
INDEXES = st.sampled_from([np.s_[:], np.s_[::-2, 3:], np.s_[[7, 1, 1]], np.s_[4, 5]])
examples = settings(max_examples=60)


@st.composite
def packings(draw):
    """Stored numbers, and attributes whose fill values are among them."""
    dtype = np.dtype(draw(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"])))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    if dtype.kind == "f":
        items = rng.normal(0, 1000, SHAPE).astype(dtype)
        items[-1, -1] = np.nan
    else:
        items = kit.values(SHAPE, dtype, rng.integers(99), noise=0.8)
    fills, attrs = items[[0, 0, 1, -1], [0, 1, 1, -1]], {}
    choices = {
        "_FillValue": [fills[0], fills[3]],
        "missing_value": [fills[0], fills[1], fills[1:3]],
        "scale_factor": [kind(rng.uniform(0.001, 3)) for kind in (np.float32, np.float64)],
        "add_offset": [kind(rng.uniform(-300, 300)) for kind in (np.float32, np.float64)],
        "_Unsigned": ["true", "false"] if dtype.kind in "iu" else [],
    }
    for key, values in choices.items():
        if (value := draw(st.sampled_from([None, *values]))) is not None:
            attrs[key] = value
    return items, {**attrs, "units": "K"}


def write_netcdf(path, items, attrs, **options):
    with need("netCDF4").Dataset(path, "w") as file:
        dims = [file.createDimension(*each) for each in zip("yx", items.shape, strict=False)]
        attrs = dict(attrs)
        fill = attrs.pop("_FillValue", None)
        variable = file.createVariable("v", items.dtype, dims, fill_value=fill, **options)
        variable[...] = items
        variable.setncatts(attrs)
    return path


def assert_as_in_xarray(acc, path, index=..., name="v", decode=True):
    options = {"engine": "zarr"} if Path(path).is_dir() else {}
    options |= {"decode_times": False, "decode_coords": False, "mask_and_scale": decode}
    with need("xarray").open_dataset(path, **options) as dataset:
        array, expected = arrays.open(path, name, decode=decode), dataset[name]
        kit.assert_same(kit.read(acc, array[index]), expected.values[index])
        assert array.dims == (expected.dims or None)
        np.testing.assert_equal(array.attrs, dict(expected.attrs))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(_packing, "_HOST_PIECE", 50)
    monkeypatch.setattr(_packing, "_GPU_PIECE", 100)


@examples
@given(packings(), INDEXES, st.sampled_from([{}, {"zlib": True, "chunksizes": (4, 5)}]))
def test_netcdf_by_path(acc, small_pieces, packing, index, options):
    kit.need_hdf5()
    with tempfile.TemporaryDirectory() as folder:
        path = write_netcdf(f"{folder}/a.nc", *packing, **options)
        assert_as_in_xarray(acc, path, index)
        assert_as_in_xarray(acc, path, index, decode=False)


@pytest.mark.parametrize("version", [2, 3])
@settings(max_examples=25)
@given(packings(), INDEXES)
def test_zarr_by_path(acc, version, packing, index):
    need("zarr")
    items, attrs = packing
    if attrs.get("_Unsigned") == "false":  # xarray overflows on such a fill value from JSON
        attrs.pop("_FillValue", None)
    dataset = need("xarray").Dataset({"v": (("y", "x"), items, attrs)})
    with tempfile.TemporaryDirectory() as folder:
        dataset.to_zarr(folder, zarr_format=version, encoding={"v": {"chunks": (4, 5)}})
        assert_as_in_xarray(acc, folder, index)


@examples
@given(packings(), st.booleans(), st.booleans())
def test_a_netcdf_variable(acc, packing, masks, scales):
    items, attrs = packing
    with tempfile.TemporaryDirectory() as folder:
        path = write_netcdf(f"{folder}/a.nc", items, attrs)
        with need("netCDF4").Dataset(path) as file:
            (variable := file["v"]).set_auto_mask(masks)
            variable.set_auto_scale(scales)
            kit.assert_same(kit.read(acc, arrays.open(variable, decode=False)[:]), items)
            assert (variable.mask, variable.scale) == (masks, scales)
            try:
                expected = variable[:]
            except TypeError:  # netCDF4 itself fails on some unsigned bytes
                return
            if masks and attrs.keys() & {"_FillValue", "missing_value"}:
                dtype = expected.dtype
                dtype = dtype if dtype.kind == "f" else "f4" if dtype.itemsize <= 2 else "f8"
                expected = expected.astype(dtype)
            if expected.dtype.kind != "f" and np.ma.is_masked(expected):
                with pytest.raises(TypeError, match="has no NaN"):
                    kit.read(acc, arrays.open(variable)[:])
            else:
                expected = expected.filled(np.nan) if np.ma.is_masked(expected) else expected
                kit.assert_same(kit.read(acc, arrays.open(variable)[:]), expected)


@pytest.mark.parametrize("attrs", [{}, {"valid_range": np.array([0, 5], "i2")}])
def test_integers_that_declare_no_fill_value_stay_so_and_never_show_a_gap(acc, tmp_path, attrs):
    path = write_netcdf(tmp_path / "a.nc", np.array([1, 2, 9 if attrs else -32767], "i2"), attrs)
    with need("netCDF4").Dataset(path, "a") as file:
        kit.assert_same(kit.read(acc, arrays.open(file["v"])[:2]), np.array([1, 2], "i2"))
        with pytest.raises(TypeError, match="Give the variable a missing_value"):
            kit.read(acc, arrays.open(file["v"])[:])
        file["v"].missing_value = np.int16(-1)
        expected = np.array([1, 2, np.nan], "f4")
        kit.assert_same(kit.read(acc, arrays.open(file["v"])[:]), expected)


def test_a_variable_of_one_masked_item_and_one_of_text(acc, tmp_path):
    with need("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        scalar = file.createVariable("scalar", "f4")
        kit.assert_same(kit.read(acc, arrays.open(scalar)[...]), np.float32("nan"))
        text = file.createVariable("text", "S1", file.createDimension("x", 2))
        text[0] = b"a"
        assert kit.read(acc, arrays.open(text)[:]).tolist() == [b"a", b""]


@pytest.mark.parametrize("name", ["packed-lst.nc", "modis.nc", "titiler-3d.nc"])
def test_files_that_others_wrote(acc, data, name):
    kit.need_hdf5()
    with need("xarray").open_dataset(path := data / "codecs" / name, decode_cf=False) as dataset:
        ranks = {key: v.ndim for key, v in dataset.variables.items() if v.dtype.kind in "iuf"}
    assert ranks
    for key, rank in ranks.items():
        assert_as_in_xarray(acc, path, np.s_[-1:] if rank > 2 else ..., key)


@pytest.mark.parametrize("version", [None, 2, 3], ids=["netCDF", "Zarr 2", "Zarr 3"])
def test_what_xarray_writes_of_bools_and_times(acc, tmp_path, version):
    kit.need_hdf5(), need("zarr"), need("netCDF4")
    times = np.array(["2020-01-01", "NaT", "2020-01-05"], "M8[ns]")
    dataset = need("xarray").Dataset({"v": ("x", [True, False, True]), "t": ("x", times)})
    path, encoding = tmp_path / "a", {"t": {"dtype": "i4", "_FillValue": -1}}
    if version:
        dataset.to_zarr(path, zarr_format=version, encoding=encoding)
    else:
        dataset.to_netcdf(path, encoding=encoding)
    for name in dataset:
        assert_as_in_xarray(acc, path, name=name)


@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_zarr_arrays_fill_value_is_no_gap(acc, tmp_path, version):
    items = np.array([0, 1, 0, 0], "u2")
    kit.write_zarr(tmp_path, items, (2,), version, fill_value=0)
    kit.assert_same(kit.read(acc, arrays.open(tmp_path)[:]), items)


def with_attributes(path, items, **attrs):
    kit.write_hdf5(path, items, items.shape).file.close()
    with need("h5py").File(path, "r+") as file:
        file["data"].attrs.update(attrs)
    return path


@pytest.mark.parametrize("device", ["emu"], indirect=True)
def test_the_packed_numbers_cross_the_link_and_the_values_count_against_the_limit(acc, tmp_path):
    items = np.arange(30_000, dtype=">i2")
    path = write_netcdf(tmp_path / "a.nc", items.astype("i2"), {"scale_factor": 0.5})
    kit.assert_same(kit.read(acc, block := arrays.open(path)[:]), items * 0.5)
    assert acc.stats().bytes_to_device == items.nbytes
    assert block.unpacked_nbytes == 8 * len(items)
    array = arrays.open(with_attributes(tmp_path / "a.h5", items, add_offset=np.array([1], ">f4")))
    assert array.decoded_on_device
    kit.assert_same(kit.read(acc, array[:]), items + 1.0)


def test_an_object_is_not_decoded(acc, tmp_path):
    path = with_attributes(tmp_path / "a.h5", items := np.arange(3), scale_factor=0.5)
    with need("h5py").File(path) as file:
        array = arrays.open(file["data"])
        kit.assert_same(kit.read(acc, array[:]), items)
        assert array.attrs == {"scale_factor": 0.5}


def test_a_whole_number_as_the_scale_cuts_no_value(acc, tmp_path):
    path = with_attributes(tmp_path / "a.h5", np.array([1.25], "f4"), scale_factor=2)
    assert kit.read(acc, arrays.open(path)[:]).tolist() == [2.5]
    path = with_attributes(tmp_path / "b.h5", np.array([1, 3], "i2"), scale_factor=2, _FillValue=3)
    kit.assert_same(kit.read(acc, arrays.open(path)[:]), [2, np.nan])


@pytest.mark.parametrize("scale", ["0.5", [1.0, 2.0]])
def test_a_scale_that_is_not_one_number_is_refused(tmp_path, scale):
    path = with_attributes(tmp_path / "a.h5", np.arange(3), scale_factor=scale)
    with pytest.raises(ValueError, match=r"a\.h5: its scale_factor .*decode=False"):
        arrays.open(path)
    assert arrays.open(path, decode=False).dtype == int


def test_what_is_decoded_already_cannot_be_undone(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", np.arange(3), {"scale_factor": 0.5})
    with need("xarray").open_dataset(path) as dataset:
        for source in dataset["v"], arrays.open(dataset["v"]):
            with pytest.raises(TypeError, match="decode=False"):
                arrays.open(source, decode=False)


def test_the_advice_for_a_masked_array_keeps_its_mean(acc):
    array = np.ma.masked_equal([1, 3, -999], -999)
    with pytest.raises(TypeError, match=r"array\.astype\(float\)\.filled\(np\.nan\)"):
        arrays.open(array)
    assert np.nanmean(kit.read(acc, arrays.open(array.astype(float).filled(np.nan))[:])) == 2

"""The examples of `vppacc.arrays`."""

import importlib
import sys

import numpy as np
import pytest

from tests.arrays import kit
from tests.support import run_python


@pytest.fixture
def run(device, monkeypatch, tmp_path):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        importlib.import_module(f"examples.{name}").main()

    monkeypatch.setenv("VPPACC_DEVICE", device)
    monkeypatch.chdir(tmp_path)
    return run


def test_the_detector_counts_what_reaches_the_threshold_and_is_not_masked(run, capsys):
    image = pytest.importorskip("PIL.Image")
    frames = np.ones((5, 8, 9), np.uint16)
    frames[:, 2, 3], frames[0, 4, 4], frames[:, 7] = 51, 15, 65535
    kit.write_hdf5("a.h5", frames, (1, 8, 9)).file.close()
    run("detector", "a.h5", "a.png", "--dataset", "data", "--threshold", 2)
    assert capsys.readouterr().out.endswith("decoded on the device.>\n270 counts\n")
    expected = np.zeros((8, 9))
    expected[2, 3], expected[4, 4] = 255, 127.5
    with image.open("a.png") as picture:
        assert np.abs(np.asarray(picture) - expected).max() < 1


def test_the_detector_leaves_out_nan_and_does_not_overflow(run, capsys):
    pytest.importorskip("PIL")
    frames = np.full((4, 1, 2), [60_000, np.nan], np.float16)
    kit.write_hdf5("a.h5", frames, (1, 1, 2)).file.close()
    run("detector", "a.h5", "a.png", "--dataset", "data")
    assert capsys.readouterr().out.endswith("240,000.0 counts\n")


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_detector_reads_a_real_frame_without_hdf5plugin(device, data, tmp_path):
    for name in "PIL", "h5py", "lz4":
        pytest.importorskip(name)
    program = (
        "import sys; sys.modules['hdf5plugin'] = None; import examples.detector as e; e.main()"
    )
    frame = data / "arrays/bitshuffle.h5"
    done = run_python("-c", program, frame, tmp_path / "a.png", device=device)
    assert done.stdout.endswith("168,427,642 counts\n")


def test_the_stencil_blurs_across_blocks(run):
    items = kit.values((20, 7), "u1")
    np.save("in.npy", items)
    run("stencil", "in.npy", "out.npy", "--sigma", 1, "--rows", 6)
    weights = np.exp(-(np.arange(-3, 4) ** 2) / 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(items, 3, "edge"), (7, 7))
    expected = windows @ weights @ weights / weights.sum() ** 2
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-5)


def test_the_flat_field_gives_back_the_photons(run):
    h5py, _ = kit.need_hdf5()
    run("flat_field")
    with h5py.File("scan.h5") as scan, h5py.File("corrected.h5") as corrected:
        frames, dark, flat = (scan[name][...] for name in ("frames", "dark", "flat"))
        photons = corrected["frames"][...]
    assert np.abs(photons * flat + dark - frames).max() < 0.51 and 1.9 < photons.mean() < 2.1


def test_the_volume_is_what_scipy_makes_of_the_whole(run, device):
    ndimage, zarr = pytest.importorskip("scipy.ndimage"), pytest.importorskip("zarr")
    for _ in range(1 + (device == "cpu")):  # a second run finds its files there
        run("ome_zarr")
    expected = ndimage.gaussian_filter(kit.read_zarr("cells.ome.zarr/0"), 1)[::2, ::2, ::2]
    smooth, mask = (kit.read_zarr(f"{name}.ome.zarr/half.zarr") for name in ("smooth", "mask"))
    assert np.abs(smooth.astype(int) - expected).max() <= 3 * (device == "cuda")  # its rounding
    kit.assert_same(mask, (smooth > 100).astype("u1"))
    image = zarr.open_group("mask.ome.zarr")
    level = image[image.attrs["ome"]["multiscales"][0]["datasets"][0]["path"]]
    assert level.metadata.dimension_names == ("z", "y", "x")


def test_the_mean_over_time_is_xarrays(run, capsys, tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    run("mean_over_time")
    days = [xarray.load_dataarray(path, engine="netcdf4").values for path in tmp_path.glob("*.nc")]
    mean = np.nanmean(np.concatenate(days), axis=0)
    assert (
        f"744 hours; the means run from {mean.min():.3f} to {mean.max():.3f}"
        in capsys.readouterr().out
    )

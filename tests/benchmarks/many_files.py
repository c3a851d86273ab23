"""The mean over time of many packed netCDF files, as one array, on `cpu`."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import ON_CPU, Figure, benchmark, peak_mib, require
from vppacc import arrays


class Total(vpp.VPP_ACC):
    most_descriptors = 0

    def kernel(self, block):
        Total.most_descriptors = max(Total.most_descriptors, len(os.listdir("/proc/self/fd")))
        return block.sum(axis=0, dtype=np.float64)


def write_days(bench, count, shape):
    """Each has its own packing, as a download from an archive has."""
    shape, rng = bench.size(shape, toy=(2, 3, 4)), np.random.default_rng(0)
    field = 2000 * np.cos(np.linspace(-1.5, 1.5, shape[1]))[:, None] + rng.normal(0, 20, shape)
    paths = [bench.folder / f"{day:04}.nc" for day in range(count)]
    netcdf = require("netCDF4")
    with netcdf.Dataset(paths[0], "w") as file:
        dims = [file.createDimension(*pair) for pair in zip(("t", "y", "x"), shape, strict=True)]
        options = {"zlib": True, "fill_value": -32767, "chunksizes": (1, *shape[1:])}
        file.createVariable("t2m", "i2", dims, **options)[:] = field.astype("i2")
    unpacked = paths[0].read_bytes()
    for day, path in enumerate(paths):
        path.write_bytes(unpacked)
        with netcdf.Dataset(path, "a") as file:
            file["t2m"].setncatts({"scale_factor": 0.01, "add_offset": 270 + day / 100})
    return paths


def our_mean(paths):
    days = arrays.concatenate([arrays.open(path, "t2m") for path in paths])
    with Total("cpu") as acc:
        return arrays.reduce(acc, days, "sum", axis=0) / len(days)


def with_dask(paths, **options):
    """The mean of a chunk for each file, or for each time."""
    xarray = require("xarray")
    with xarray.open_mfdataset(paths, combine="nested", concat_dim="t", **options) as days:
        return days["t2m"].mean("t", skipna=False).values


def without_dask(paths):
    total, count = 0, 0
    for path in paths:
        with require("xarray").open_dataset(path, create_default_indexes=False) as day:
            total, count = total + day["t2m"].sum("t", skipna=False).values, count + day.sizes["t"]
    return total / count


MEANS = {
    "ours": our_mean,
    "xarray": without_dask,
    "with Dask, by files": partial(with_dask, chunks={"t": -1}),
    "with Dask, by chunks": with_dask,
}


def race_means(bench, what, paths, **others):
    expected = our_mean(paths)
    for mean in MEANS.values():
        np.testing.assert_allclose(mean(paths), expected, rtol=1e-12)
    seconds = bench.race(3, **{name: partial(MEANS[name], paths) for name in MEANS}, **others)
    detail = ", ".join(f"{name} {seconds[name]:.2f} s" for name in MEANS)
    ratio = min(seconds[name] for name in MEANS if name != "ours") / seconds["ours"]
    return Figure(f"{what}, against xarray's best", ratio, at_least=1.5, detail=detail), seconds


def peak_for(folder, count):
    program = (
        f"from {__name__} import *; our_mean(sorted(Path(sys.argv[1]).glob('*.nc'))[:{count}])"
    )
    return peak_mib(sys.executable, "-c", program, folder, cwd=Path(__file__).parents[2], **ON_CPU)


@benchmark
def many_netcdf_files(bench):
    require("h5py"), require("dask")
    paths = write_days(bench, bench.size(10, toy=2), (24, 721, 1440))
    yield race_means(bench, "10 files of 24 x 721 x 1440", paths)[0]
    paths = write_days(bench, bench.size(1000, toy=10), (24, 181, 360))
    few, Total.most_descriptors = paths[: len(paths) // 10], 0
    our_mean(paths)
    yield Figure("most descriptors in the process", Total.most_descriptors, "", at_most=199)
    figure, seconds = race_means(bench, "100 of 24 x 181 x 360", few, more=partial(our_mean, paths))
    yield figure
    yield Figure("time for ten times the files", seconds["more"] / seconds["ours"], at_most=10)
    peak, larger = (peak_for(bench.folder, len(each)) for each in (few, paths))
    yield Figure("peak memory for them", larger / peak, at_most=10, detail=f"{larger:.0f} MiB")

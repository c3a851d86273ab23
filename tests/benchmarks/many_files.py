"""The mean over time of many packed netCDF files, as one array, on `cpu`."""

import os
import sys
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


def write_days(bench, count):
    """Each has its own packing, as a download from an archive has."""
    shape, rng = bench.size((24, 181, 360), toy=(2, 3, 4)), np.random.default_rng(0)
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
        return sum(acc.map(days.iter_blocks())) / len(days)


def xarrays_mean(paths):
    with require("xarray").open_mfdataset(paths, combine="nested", concat_dim="t") as days:
        return days["t2m"].mean("t", skipna=False).values


def peak_for(folder, count):
    program = (
        f"from {__name__} import *; our_mean(sorted(Path(sys.argv[1]).glob('*.nc'))[:{count}])"
    )
    return peak_mib(sys.executable, "-c", program, folder, cwd=Path(__file__).parents[2], **ON_CPU)


@benchmark
def many_netcdf_files(bench):
    require("h5py"), require("dask")
    paths, means = write_days(bench, bench.size(1000, toy=10)), {}
    few = paths[: len(paths) // 10]
    our_mean(paths)
    yield Figure("most descriptors in the process", Total.most_descriptors, "", at_most=199)
    seconds = bench.race(
        3,
        ours=lambda: means.update(ours=our_mean(few)),
        peer=lambda: means.update(peer=xarrays_mean(few)),
        more=lambda: our_mean(paths),
    )
    np.testing.assert_allclose(means["ours"], means["peer"], rtol=1e-12)
    detail = f"{seconds['ours']:.2f} s against {seconds['peer']:.2f}"
    yield Figure("speed against xarray with Dask", seconds["peer"] / seconds["ours"], detail=detail)
    yield Figure("time for ten times the files", seconds["more"] / seconds["ours"], at_most=10)
    peak, larger = (peak_for(bench.folder, len(each)) for each in (few, paths))
    yield Figure("peak memory for them", larger / peak, at_most=10, detail=f"{larger:.0f} MiB")

"""The mean over time of many packed netCDF files, which it makes first.

It needs the `hdf5` extra.

    python examples/mean_over_time.py
"""

from typing import Any

import h5py
import numpy as np

import vppacc as vpp
from vppacc import arrays


class Total(vpp.VPP_ACC):
    def kernel(self, hours: Any) -> Any:  # unpacked, with NaN for the gaps
        return self.xp.nansum(hours, axis=0), (~self.xp.isnan(hours)).sum(axis=0)


def make_day(path: str, seed: int) -> None:
    """A netCDF-4 file is an HDF5 file. This one has hourly temperatures, packed into int16."""
    packed = np.random.default_rng(seed).integers(-999, 999, (24, 90, 180), np.int16)
    with h5py.File(path, "w") as file:
        t2m = file.create_dataset("t2m", data=packed, chunks=(1, 90, 180), compression="gzip")
        t2m.attrs.update(scale_factor=0.01, add_offset=280.0, _FillValue=np.int16(-999))


def main() -> None:
    paths = [f"day-{day:02}.nc" for day in range(31)]
    for day, path in enumerate(paths):
        make_day(path, day)

    month = arrays.concatenate([arrays.open(path, "t2m") for path in paths])
    with Total() as acc:
        total, count = arrays.reduce(acc, month, "sum", axis=0)
    mean = total / count
    print(f"{len(month)} hours; the means run from {mean.min():.3f} to {mean.max():.3f} K")


if __name__ == "__main__":
    main()

"""Correct a detector's frames for dark current and gain, from one compressed HDF5 file to another.

The dark and the flat frame are uploaded once. On a GPU, the frames cross the link compressed in
both directions. It needs the `hdf5` extra.

    python examples/flat_field.py
"""

from typing import Any

import h5py
import hdf5plugin
import numpy as np

import vppacc as vpp
from vppacc import arrays


class Correct(vpp.VPP_ACC):
    def kernel(self, frames: Any, dark: Any, flat: Any) -> Any:
        counts = (frames - dark) / flat
        return self.xp.rint(counts).clip(0, 65535).astype(np.uint16)


def make_scan(path: str) -> None:
    rng, size = np.random.default_rng(0), (128, 128)
    dark, flat = rng.normal(100, 5, size).astype("f4"), rng.uniform(2, 3, size).astype("f4")
    frames = np.rint(rng.poisson(2, (24, *size)) * flat + dark).astype(np.uint16)
    with h5py.File(path, "w") as file:
        file["dark"], file["flat"] = dark, flat
        file.create_dataset("frames", data=frames, chunks=(1, *size), **hdf5plugin.Bitshuffle())


def main() -> None:
    make_scan("scan.h5")

    frames, dark, flat = (arrays.open("scan.h5", name) for name in ("frames", "dark", "flat"))
    with Correct() as acc, h5py.File("corrected.h5", "w") as file:
        options = {"chunks": frames.chunks, **hdf5plugin.Bitshuffle()}
        out = file.create_dataset("frames", frames.shape, np.uint16, **options)
        arrays.map_blocks(acc, (frames, dark, flat), out)
        print(f"{out.nbytes:,} bytes of frames are stored in {out.id.get_storage_size():,}")


if __name__ == "__main__":
    main()

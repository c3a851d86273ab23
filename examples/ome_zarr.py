"""Smooth an OME-Zarr volume, halve it and threshold it, into two new images.

If it is stopped, the same call of `map_blocks` goes on where it was. It needs the `zarr` extra, and
SciPy unless there is a GPU.

    python examples/ome_zarr.py
"""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

import vppacc as vpp
from vppacc import arrays

AXES = "z", "y", "x"


class Segment(vpp.VPP_ACC):
    def kernel(self, block: Any, level: float) -> Any:
        smooth = self.scipy.ndimage.gaussian_filter(block, sigma=1)  # which reaches 4 voxels
        half = smooth[::2, ::2, ::2]
        return half, (half > level).astype(np.uint8)


def image_at(path: str, name: str, microns: float) -> zarr.Group:
    """The group around an array with this name and this size of voxel."""
    axes = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in AXES]
    scale = {"type": "scale", "scale": [microns] * len(AXES)}
    levels = [{"path": name, "coordinateTransformations": [scale]}]
    ome: Any = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}
    return zarr.open_group(path, mode="a", attributes={"ome": ome})


def make_volume(path: str) -> None:
    """A bright ball in noise."""
    z, y, x = np.ogrid[-24:24, -32:32, -32:32]
    voxels = np.random.default_rng(0).poisson(np.where(z**2 + y**2 + x**2 < 400, 120, 80))
    image_at(path, "0", 0.5).create_array(
        "0", data=voxels.astype(np.uint16), chunks=(16, 16, 16), dimension_names=AXES
    )


def main() -> None:
    if not Path("cells.ome.zarr").exists():
        make_volume("cells.ome.zarr")

    volume, outs = arrays.open("cells.ome.zarr", "0"), []
    for name in "smooth.ome.zarr", "mask.ome.zarr":
        image_at(name, "half.zarr", 1.0)
        outs.append(f"{name}/half.zarr")
    with Segment() as acc:
        arrays.map_blocks(
            acc, volume, outs, halo=4, zoom=0.5, resume=True, overwrite=True, level=100
        )
    print(f"the ball takes {np.sum(zarr.open_array(outs[1])[...]):,} cubic microns")


if __name__ == "__main__":
    main()

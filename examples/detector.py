"""Sum the frames of an X-ray detector's HDF5 file, above a threshold, and save the picture.

With bitshuffle and LZ4, as detectors write, the frames cross the link compressed and the device
decodes them. It needs the `hdf5` extra, and Pillow.

    python examples/detector.py INPUT.h5 OUTPUT.png --threshold 2
"""

import argparse
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import vppacc as vpp
from vppacc import arrays
from vppacc.filters import atomic_output


class SumFrames(vpp.VPP_ACC):
    """Each compute unit keeps a sum of its own on the device, so no frame ever comes back."""

    def setup(self) -> int:
        return 0

    def kernel(self, frames: Any, threshold: float) -> None:
        counted = frames >= threshold
        if frames.dtype.kind == "u":  # a detector gives its gaps and dead pixels the largest value
            counted &= frames != np.iinfo(frames.dtype).max
        wide = np.float64 if frames.dtype.kind == "f" else np.int64
        self.state += self.xp.where(counted, frames, 0).sum(axis=0, dtype=wide)


def sum_frames(frames: arrays.Array, threshold: float) -> NDArray[Any]:
    with SumFrames() as acc:
        for _ in acc.map(frames.iter_blocks(), threshold=threshold):
            pass
        sums = [state.get() if hasattr(state, "get") else state for state in acc.states()]
    return np.broadcast_to(sum(sums), frames.shape[1:])


def picture_of(counts: NDArray[Any]) -> Image.Image:
    """On a logarithmic scale, since a few peaks outshine everything else."""
    levels = np.log1p(counts.clip(min=0).astype(np.float32))
    return Image.fromarray((levels * (255 / (levels.max() or 1))).round().astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("input", help="an HDF5 file")
    parser.add_argument("output", help="the PNG file to write")
    parser.add_argument("--dataset", default="entry/data/data", help="of frames, rows and columns")
    parser.add_argument("--threshold", type=float, default=1, help="the least value that counts")
    args = parser.parse_args()

    with (
        h5py.File(args.input) as file,
        atomic_output(args.output, overwrite=True, inputs=[args.input]) as output,
    ):
        if getattr(file.get(args.dataset), "ndim", 0) != 3:
            parser.error(f"the file has no stack of frames at {args.dataset!r}; pass --dataset")
        frames = arrays.open(file[args.dataset])
        print(frames)
        counts = sum_frames(frames, args.threshold)
        picture_of(counts).save(output, "PNG")
    print(f"{counts.sum():,} counts")


if __name__ == "__main__":
    main()

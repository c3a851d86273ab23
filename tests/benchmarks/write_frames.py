"""Writing detector frames as bitshuffle-LZ4 HDF5, on `cpu`, against h5py with hdf5plugin."""

from functools import partial

import numpy as np

import vppacc as vpp
from tests.benchmarks.array_files import pixels
from tests.benchmarks.harness import Figure, benchmark, require
from vppacc import arrays


class Same(vpp.VPP_ACC):
    def kernel(self, block):
        return block


def ours(frames, dataset):
    with Same("cpu") as acc:
        arrays.map_blocks(acc, frames, dataset)


def at_once(frames, dataset):
    dataset[...] = frames


def in_turn(frames, dataset):
    for number, frame in enumerate(frames):
        dataset[number] = frame


@benchmark
def write_hdf5_frames(bench):
    """The frames lie in memory, so the peer has nothing to do but to write them."""
    h5py, frame, path = require("h5py"), pixels(bench), bench.folder / "frames.h5"
    frames = np.stack([np.roll(frame, shift) for shift in range(bench.size(60, toy=3))])
    options = {"chunks": (1, *frame.shape), **require("hdf5plugin").Bitshuffle()}

    def write(how):
        with h5py.File(path, "w") as file:
            how(frames, file.create_dataset("data", frames.shape, frames.dtype, **options))

    jobs, sizes = {how.__name__: partial(write, how) for how in (ours, at_once, in_turn)}, {}
    for name, job in jobs.items():
        job()
        with h5py.File(path) as file:
            assert np.array_equal(file["data"], frames), f"{name} gave a wrong result"
        sizes[name] = path.stat().st_size
    seconds = bench.race(5, partial(bench.clear_for_output, path), **jobs)
    detail = ", ".join(f"{name} {frames.nbytes / s / 1e9:.2f}" for name, s in seconds.items())
    ratio = min(seconds["at_once"], seconds["in_turn"]) / seconds["ours"]
    yield Figure("speed against h5py", ratio, at_least=1.5, detail=f"{detail} GB/s")
    yield Figure("size against h5py's", sizes["ours"] / sizes["at_once"], at_most=1.1)

"""A Gaussian filter with a halo over a zstd Zarr volume, on `cpu`, against Dask's `map_overlap`."""

import math
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import vppacc as vpp
from tests.benchmarks.array_codecs import ZSTD, volume
from tests.benchmarks.harness import ON_CPU, Figure, benchmark, peak_mib, require
from vppacc import arrays

HALO = 4  # the reach of the filter


def smooth(items):
    return require("scipy.ndimage").gaussian_filter(items, sigma=1, radius=HALO)


class Smooth(vpp.VPP_ACC):
    kernel = staticmethod(smooth)


def in_chunks(stored, out):
    by_default(stored, out, stored.chunks)


def by_default(source, out, shape=None):
    with Smooth("cpu") as acc:
        arrays.map_blocks(acc, source, out, shape, halo=HALO)


def by_dask(stored, out):
    lazy = require("dask.array").from_zarr(stored)
    lazy.map_overlap(smooth, depth=HALO, boundary="none", dtype=lazy.dtype).store(out, lock=False)


OURS = {"blocks of one chunk": in_chunks, "default blocks": by_default}


def write_volume(bench, path, part, repeats=1):
    items = volume(bench)[part]
    chunks = bench.size((64, 256, 256), toy=(10, 10, 10))
    options = {"dtype": items.dtype, "chunks": chunks, "compressors": ZSTD}
    stored = require("zarr").create_array(path, shape=(0, *items.shape[1:]), **options)
    for _ in range(repeats):
        stored.append(items)
    return stored


def reads_per_chunk(stored, shape, out):
    array = arrays.open(stored)
    with mock.patch.object(array._source, "plan", wraps=array._source.plan) as plan:
        by_default(array, out, shape)
    touched = sum(call.args[0].count_chunks(stored.chunks) for call in plan.call_args_list)
    return touched / math.prod(stored.cdata_shape)


def in_a_process(job, stored, *out):
    """Its seconds, and its peak in MiB. Without a path to write, it fills a NumPy array."""
    program = f"from {__name__} import main; main()"
    command = sys.executable, "-c", program, job.__name__, stored.store.root, *out
    start = time.perf_counter()
    peak = peak_mib(*command, cwd=Path(__file__).parents[2], **ON_CPU)
    return time.perf_counter() - start, peak


def main():
    job, path, *out = sys.argv[1:]
    stored = require("zarr").open_array(path, mode="r")
    globals()[job](stored, out[0] if out else np.empty(stored.shape, stored.dtype))


@benchmark
def halo_filter(bench):
    stored = write_volume(bench, bench.folder / "volume.zarr", np.s_[:128])
    jobs = {**OURS, "Dask": by_dask}
    outs = {name: np.zeros(stored.shape, stored.dtype) for name in jobs}
    seconds = bench.race(3, **{name: partial(jobs[name], stored, outs[name]) for name in jobs})
    expected = smooth(stored[...])
    for name, out in outs.items():
        assert np.array_equal(out, expected), f"{name} gave a wrong result"
    _, dasks_peak = in_a_process(by_dask, stored)
    for (name, job), shape in zip(OURS.items(), (stored.chunks, None), strict=True):
        reads = reads_per_chunk(stored, shape, outs[name])
        yield Figure(f"{name}, reads of a chunk", reads, at_most=1.5)
        detail = f"{seconds[name]:.2f} s against {seconds['Dask']:.2f}"
        yield Figure(f"{name}, speed against Dask", seconds["Dask"] / seconds[name], detail=detail)
        detail = f"Dask {dasks_peak:,.0f}; each with the result of {expected.nbytes >> 20}"
        yield Figure(f"{name}, peak memory", in_a_process(job, stored)[1], "MiB", detail=detail)


@benchmark
def halo_filter_at_ten_times(bench):
    require("scipy")
    out, runs = bench.folder / "out.npy", []
    for repeats in 1, 10:
        # The smaller has four layers of chunks, since with fewer the cache would never be full.
        stored = write_volume(bench, bench.folder / f"{repeats}.zarr", np.s_[..., :512], repeats)
        runs.append(in_a_process(in_chunks, stored, out))
        last = np.load(out, mmap_mode="r")[-HALO:]
        assert np.array_equal(last, smooth(stored[-2 * HALO :])[HALO:]), "a wrong result"
        out.unlink()
    (seconds, peak), (more_seconds, larger_peak) = runs
    detail = f"{more_seconds:.1f} s against {seconds:.1f}"
    yield Figure("time", more_seconds / seconds, at_most=10, detail=detail)
    detail = f"{larger_peak:,.0f} MiB against {peak:,.0f}"
    yield Figure("peak memory", larger_peak / peak, at_most=1.2, detail=detail)

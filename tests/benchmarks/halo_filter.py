"""Filters with a halo from zstd Zarr to zstd Zarr, on `cpu`, against Dask's `map_overlap`."""

import math
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import vppacc as vpp
from tests.benchmarks.array_codecs import CORES, WITH_ZARRS, ZSTD, volume, write_zarr
from tests.benchmarks.harness import ON_CPU, Figure, benchmark, peak_mib, require
from vppacc import arrays


def gaussian(items):
    return require("scipy.ndimage").gaussian_filter(items, sigma=1, radius=4)


def dilation(items):
    """The greatest of each item and its six neighbours."""
    greatest = items.copy()
    for axis in range(items.ndim):
        out, shifted = np.moveaxis(greatest, axis, 0), np.moveaxis(items, axis, 0)
        np.maximum(out[1:], shifted[:-1], out=out[1:])
        np.maximum(out[:-1], shifted[1:], out=out[:-1])
    return greatest


FILTERS = {"gaussian": (gaussian, 4), "dilation": (dilation, 1)}  # each with its reach
# The width of Dask's tasks in chunks or shards, and whether zarrs does its coding.
DASK_SETTINGS = [(width, with_zarrs) for width in (1, 2) for with_zarrs in (False, True)]


class Filter(vpp.VPP_ACC):
    def kernel(self, block, name):
        return FILTERS[name][0](block)


def ours(name, source, out):
    with Filter("cpu") as acc:
        arrays.map_blocks(acc, source, out, halo=FILTERS[name][1], name=name)


def by_dask(name, source, out, width, with_zarrs):
    zarr, (function, reach), width = require("zarr"), FILTERS[name], int(width)
    with zarr.config.set(WITH_ZARRS if int(with_zarrs) else {}):
        stored = zarr.open_array(source, mode="r")
        rows, *sides = stored.shards or stored.chunks
        options = {"shape": stored.shape, "dtype": stored.dtype, "chunks": stored.chunks}
        target = zarr.create_array(out, compressors=ZSTD, shards=stored.shards, **options)
        lazy = require("dask.array").from_zarr(stored, chunks=(rows, *(width * n for n in sides)))
        filtered = lazy.map_overlap(function, depth=reach, boundary="none", dtype=lazy.dtype)
        filtered.store(target, lock=False)


def bare(name, source):
    """Only what every way must do, on all cores: libzstd both ways, and the filter with its halo.

    It pads each chunk in place of fetching its neighbours, and writes nothing.
    """
    stored, (function, reach) = require("zarr").open_array(source, mode="r"), FILTERS[name]
    codec = require("numcodecs").Zstd(0)

    def of_chunk(path):
        items = np.frombuffer(codec.decode(path.read_bytes()), stored.dtype).reshape(stored.chunks)
        codec.encode(function(np.pad(items, reach, "edge"))[(slice(reach, -reach),) * 3].copy())

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(of_chunk, Path(source).glob("c/*/*/*")))


def write_volume(bench, path, repeats=1):
    items = volume(bench)
    chunks = bench.size((64, 256, 256), toy=(10, 10, 10))
    options = {"dtype": items.dtype, "chunks": chunks, "compressors": ZSTD}
    stored = require("zarr").create_array(path, shape=(0, *items.shape[1:]), **options)
    for _ in range(repeats):
        stored.append(items)
    return stored


def reads_per_chunk(name, stored, out):
    array = arrays.open(stored)
    with mock.patch.object(array._source, "plan", wraps=array._source.plan) as plan:
        ours(name, array, out)
    touched = sum(call.args[0].count_chunks(stored.chunks) for call in plan.call_args_list)
    return touched / math.prod(stored.cdata_shape)


def in_a_process(job, *args):
    """Its seconds, and its peak in MiB."""
    program = f"import sys; from {__name__} import *; {job.__name__}(*sys.argv[1:])"
    start = time.perf_counter()
    peak = peak_mib(sys.executable, "-c", program, *args, cwd=Path(__file__).parents[2], **ON_CPU)
    return time.perf_counter() - start, peak


def remove(path):
    shutil.rmtree(path, ignore_errors=True)


def race(bench, what, name, source, rounds, **others):
    """The figure of our speed, everyone's seconds, and Dask's best settings."""
    out, zarr = bench.folder / "out.zarr", require("zarr")
    expected = FILTERS[name][0](zarr.open_array(source)[...])
    jobs = {"ours": partial(ours, name, source, out)}
    jobs |= {str(each): partial(by_dask, name, source, out, *each) for each in DASK_SETTINGS}
    for who, job in jobs.items():
        remove(out), job()
        assert np.array_equal(zarr.open_array(out)[...], expected), f"{who} gave a wrong result"
    seconds = bench.race(rounds, partial(remove, out), **jobs, **others)
    best = min(DASK_SETTINGS, key=lambda each: seconds[str(each)])
    detail = ", ".join(f"{who} {taken:.2f} s" for who, taken in seconds.items())
    ratio = seconds[str(best)] / seconds["ours"]
    return Figure(f"{what} against Dask's best", ratio, at_least=1.3, detail=detail), seconds, best


def figures_for(bench, name, source, stored):
    out = bench.folder / "out.zarr"
    speed, seconds, best = race(bench, name, name, source, 5, bare=partial(bare, name, source))
    yield speed
    yield Figure(f"{name}, the bare work against Dask's best", seconds[str(best)] / seconds["bare"])

    peaks = {}
    for each in bench.size(DASK_SETTINGS, toy=[best]):
        remove(out)
        peaks[each] = in_a_process(by_dask, name, source, out, *map(int, each))[1]
    remove(out)
    peak = in_a_process(ours, name, source, out)[1]
    detail = f"{peak:,.0f} MiB against {min(peaks.values()):,.0f}; its quickest {peaks[best]:,.0f}"
    ratio = peak / min(peaks.values())
    yield Figure(f"{name}, peak memory against Dask's least", ratio, at_most=1, detail=detail)
    remove(out)
    yield Figure(f"{name}, reads of a chunk", reads_per_chunk(name, stored, out), at_most=1.5)


@benchmark
def halo_filter(bench):
    require("zarrs")
    stored = write_volume(bench, source := bench.folder / "volume.zarr")
    for name in bench.size(FILTERS, toy=["dilation"]):
        yield from figures_for(bench, name, source, stored)


@benchmark
def halo_filter_in_shards(bench):
    require("zarrs")
    layout = bench.size([(32, 32, 32), (64, 256, 256)], toy=[(5, 5, 5), (10, 20, 20)])
    source = write_zarr(bench.folder / "volume.zarr", volume(bench), ZSTD, *layout)
    for name in bench.size(FILTERS, toy=["dilation"]):
        yield race(bench, name, name, source, 3)[0]


@benchmark
def halo_filter_at_ten_times(bench):
    out, runs = bench.folder / "out.zarr", []
    for repeats in 1, 10:
        source = bench.folder / f"{repeats}.zarr"
        stored = write_volume(bench, source, repeats=repeats)
        runs.append(in_a_process(ours, "dilation", source, out))
        last = require("zarr").open_array(out)[-4:]
        assert np.array_equal(last, dilation(stored[-5:])[1:]), "a wrong result"
        remove(out), remove(source)
    (seconds, peak), (more_seconds, larger_peak) = runs
    detail = f"{more_seconds:.1f} s against {seconds:.1f}"
    yield Figure("time", more_seconds / seconds, at_most=10, detail=detail)
    detail = f"{larger_peak:,.0f} MiB against {peak:,.0f}"
    yield Figure("peak memory", larger_peak / peak, at_most=1.2, detail=detail)

"""Reading and summing compressed arrays on `cpu`, against the quickest way with their libraries."""

import os
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tests.benchmarks.array_files import Total, our_total, total
from tests.benchmarks.harness import Figure, benchmark, require

CHUNKS = 16, 256, 256
CORES = len(os.sched_getaffinity(0))
ZSTD = {"name": "zstd", "configuration": {"level": 0, "checksum": False}}
WITH_ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}


def blosc(name):
    options = {"cname": name, "clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
    return {"name": "blosc", "configuration": options}


ZARR_CODECS = {
    "zstd": ZSTD,
    "Blosc-zstd": blosc("zstd"),
    "Blosc-LZ4": blosc("lz4"),
    "gzip": {"name": "gzip", "configuration": {"level": 5}},
}


def volume(bench):
    """Silesia's magnetic resonance image, repeated to 512 MiB. No two chunks are the same."""
    if bench.made_up:
        pixels = np.random.default_rng(0).poisson(200, 9999).astype(np.uint16)
    else:
        pixels = np.frombuffer(zipfile.ZipFile(bench.data() / "silesia/mr.zip").read("mr"), "<u2")
    return np.resize(pixels, bench.size((256, 1024, 1024), toy=(20, 40, 40)))


def open_tensorstore(kvstore):
    return require("tensorstore").open({"driver": "zarr3", "kvstore": kvstore}).result()


def write_zarr(path, items, codec, chunks=CHUNKS, shards=None):
    options = {"shape": items.shape, "dtype": items.dtype, "chunks": chunks, "shards": shards}
    require("zarr").create_array(path, compressors=codec, **options)
    open_tensorstore(f"file://{path}/").write(items).result()  # which is the quickest writer
    return path


def slab_total(source, rows, threads):
    def of_slab(row):
        return int(total(np.asarray(source[row : min(row + rows, source.shape[0])])))

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(of_slab, range(0, source.shape[0], rows)))


def loops_over(name, source, rows):
    """A row of chunks on each core, and four rows at a time with the library's own threads."""
    return {
        (name, "on each core"): partial(slab_total, source, rows, CORES),
        (name, "in turn"): partial(slab_total, source, 4 * rows, 1),
    }


def zarr_peers(store, kvstore, rows):
    zarr, _ = require("zarr"), require("zarrs")
    with zarr.config.set(WITH_ZARRS):
        with_zarrs = zarr.open_array(store, mode="r")
    return {
        **loops_over("zarr", zarr.open_array(store, mode="r"), rows),
        **loops_over("zarrs", with_zarrs, rows),
        **loops_over("TensorStore", open_tensorstore(kvstore), rows),
    }


def race(bench, what, items, source, peers, at_least, rounds=5):
    """Ours opens the array anew in each round, and every total is compared with NumPy's."""
    expected = int(total(items))

    def checked(name, run):
        assert run() == expected, f"{name} gave a wrong result"

    with Total("cpu") as acc:
        runs = {("ours", ""): partial(our_total, acc, source), **peers}
        named = {" ".join(key): partial(checked, key[0], run) for key, run in runs.items()}
        seconds = bench.race(rounds, **named)
    speeds = {}
    for key in runs:
        speeds[key[0]] = max(speeds.get(key[0], 0), items.nbytes / seconds[" ".join(key)] / 1e9)
    detail = ", ".join(f"{name} {speed:.2f}" for name, speed in speeds.items()) + " GB/s"
    ours = speeds.pop("ours")
    return Figure(what, ours / max(speeds.values()), at_least=at_least, detail=detail)


def race_zarr(bench, what, items, path, rows):
    source = require("zarr").open_array(path, mode="r")
    return race(bench, what, items, source, zarr_peers(path, f"file://{path}/", rows), at_least=1)


@benchmark
def zarr_codecs(bench):
    items = volume(bench)
    for name, codec in ZARR_CODECS.items():
        path = write_zarr(bench.folder / name, items, codec)
        yield race_zarr(bench, f"{name} against the best peer", items, path, CHUNKS[0])


@benchmark
def zarr_small_chunks(bench):
    items = volume(bench)
    for name, shards in ("in shards", (64, 256, 256)), ("in files of their own", None):
        path = write_zarr(bench.folder / name, items, ZSTD, (32, 32, 32), shards)
        yield race_zarr(bench, f"chunks of 32³ {name}", items, path, (shards or [32])[0])


@benchmark
def hdf5_codecs(bench):
    h5py, plugin, items = require("h5py"), require("hdf5plugin"), volume(bench)
    chunks = tuple(map(min, CHUNKS, items.shape))
    deflate = {"compression": "gzip", "shuffle": True, "fletcher32": True}
    for name, options, at_least in (
        ("deflate, shuffle and Fletcher32", deflate, 3),
        ("bitshuffle-zstd", plugin.Bitshuffle(cname="zstd"), 1.5),
    ):
        with h5py.File(path := bench.folder / "a.h5", "w") as file:
            file.create_dataset("data", data=items, chunks=chunks, **options)
        with h5py.File(path) as file:
            peers = loops_over("h5py", file["data"], CHUNKS[0])
            yield race(bench, f"{name} against h5py", items, file["data"], peers, at_least)


@benchmark
def inflaters(bench):
    """Why libdeflate is the library: each on one core, with the volume's first chunks."""
    deflate, isal, zlib_ng = map(require, ["deflate", "isal.isal_zlib", "zlib_ng.zlib_ng"])
    items = volume(bench)[:16].reshape(16, -1).view(np.uint8)
    for name, chunks in ("plain", items), ("shuffled", items.reshape(16, -1, 2).swapaxes(1, 2)):
        streams, size = [zlib.compress(chunk.tobytes()) for chunk in chunks], chunks[0].size
        functions = {
            "libdeflate": lambda stream, size=size: deflate.zlib_decompress(stream, size),
            "ISA-L": partial(isal.decompress, bufsize=size),
            "zlib-ng": partial(zlib_ng.decompress, bufsize=size),
            "zlib": partial(zlib.decompress, bufsize=size),
        }
        assert all(each(streams[0]) == chunks[0].tobytes() for each in functions.values())
        seconds = bench.race(
            **{key: partial(each_of, functions[key], streams) for key in functions}
        )
        plain = seconds.pop("zlib")
        for library, taken in seconds.items():
            yield Figure(f"{library} against zlib, {name}", plain / taken)


def each_of(function, streams):
    for stream in streams:
        function(stream)

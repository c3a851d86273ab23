"""zstd on a GPU: the kernels against nvCOMP, and whole arrays against the host's threads."""

import sys
from functools import partial
from unittest import mock

import numpy as np

from tests.benchmarks.array_codecs import CHUNKS, ZARR_CODECS, volume, write_zarr
from tests.benchmarks.array_files import Total, pixels, total
from tests.benchmarks.harness import Figure, benchmark, require
from tests.benchmarks.lz4_speed import OnDevice, speed_figure
from vppacc import arrays
from vppacc.codecs.zstd import ZSTD

BATCH = 256 << 20
DISTINCT = (
    16 << 20
)  # Each stream is decoded alone, so copies of these take as long as others would.


def zstd_on(route):
    """Sends zstd arrays of any size to the device, or keeps them on the host."""
    fewest = {"device": 1, "host": sys.maxsize}[route]
    return mock.patch.object(ZSTD, "fewest_streams", return_value=fewest)


def by_bytes(items):
    return items.view(np.uint8).reshape(len(items), -1).T


def by_bits(items):
    bits = np.unpackbits(by_bytes(items), axis=0, bitorder="little")
    return np.packbits(bits, axis=1, bitorder="little")


# With their defaults: the bytes in a stream, its shuffle, libzstd's level, and our target in GB/s.
FORMATS = {
    "Zarr's zstd": (2 << 20, np.asarray, 3, 10),
    "Blosc-zstd": (256 << 10, by_bytes, 9, 20),
    "bitshuffle-zstd": (8 << 10, by_bits, 3, 20),
}


def images(bench):
    return {"mr": volume(bench).ravel(), "the frame": pixels(bench).ravel()}


def batch_of(bench, items, size, shuffle, level):
    """The streams, aligned as nvCOMP likes them, their table, and what they decode to."""
    zstandard, size = require("zstandard"), bench.size(size, toy=512)
    pieces = items[: bench.size(DISTINCT, toy=1024) // items.itemsize].reshape(
        -1, size // items.itemsize
    )
    contents = [shuffle(piece).tobytes() for piece in pieces]
    copies = bench.size(BATCH // DISTINCT, toy=2)
    streams = [zstandard.compress(content, level) for content in contents] * copies
    sizes, places = np.array([*map(len, streams)]), np.arange(len(streams)) * size
    steps, streams = sizes + -sizes % 16, [each + bytes(-len(each) % 16) for each in streams]
    table = np.column_stack([steps.cumsum() - steps, sizes, places, np.full_like(sizes, size)])
    source, decoded = (np.frombuffer(b"".join(each), "u1") for each in (streams, contents * copies))
    return source, table, decoded


def nvcomp_contender(acc, source, table):
    """nvCOMP with the same streams, if it is installed."""
    try:
        from nvidia import nvcomp
    except ImportError:
        return {}
    raw, stream = nvcomp.BitstreamKind.RAW, acc.stream.ptr
    codec = nvcomp.Codec(algorithm="Zstd", bitstream_kind=raw, cuda_stream=stream)
    pieces = [source[start : start + size] for start, size in table[:, :2].tolist()]
    streams = nvcomp.as_arrays(pieces, cuda_stream=stream)
    # Ours is told the sizes and given its output too.
    known = {
        "out": codec.decode(streams),
        "decompression_config": codec.decompression_config(streams),
    }
    return {"peer": lambda: (codec.decode(streams, **known), acc.stream.synchronize())}


def race_decoders(bench, nbytes, acc, source, table):
    target = acc.xp.zeros(nbytes, np.uint8)
    seconds = bench.race(
        ours=lambda: ZSTD.decode(acc, source, table, target).get(),
        **nvcomp_contender(acc, source, table),
    )
    return seconds, target


@benchmark(gpu=True)
def zstd_kernels(bench):
    """Each call is timed whole, with its allocations and its wait. Nothing is unshuffled."""
    with OnDevice("cuda") as acc:
        for image, items in images(bench).items():
            for name, (*how, at_least) in FORMATS.items():
                source, table, expected = batch_of(bench, items, *how)
                job = partial(race_decoders, bench, len(expected))
                seconds, decoded = acc.submit(job, source, table).result()
                assert np.array_equal(decoded, expected), "ours gave a wrong result"
                what, speed = f"{image} as {name}", len(expected) / seconds["ours"] / 1e9
                detail = "" if "peer" in seconds else "nvCOMP is not installed"
                yield Figure(what, speed, "GB/s", at_least=at_least, detail=detail)
                if "peer" in seconds:
                    yield speed_figure(f"{what}, against nvCOMP", seconds, len(expected))


def files_of(bench, items):
    """A path for each format."""
    for name in "zstd", "Blosc-zstd":
        yield f"{name} in Zarr", write_zarr(bench.folder / name, items, ZARR_CODECS[name])
    plugin, chunks = require("hdf5plugin"), tuple(map(min, CHUNKS, items.shape))
    filters = {"zstd": plugin.Zstd(), "bitshuffle-zstd": plugin.Bitshuffle(cname="zstd")}
    for name, options in filters.items():
        with require("h5py").File(path := bench.folder / f"{name}.h5", "w") as file:
            file.create_dataset("data", data=items, chunks=chunks, **options)
        yield f"{name} in HDF5", path


@benchmark(gpu=True)
def zstd_arrays_on_gpu(bench):
    """A sum with `reduce`, from the page cache. The volume is read four times over."""
    items, copies = volume(bench), 4

    def summed(acc, path, route):
        with zstd_on(route):
            array = arrays.concatenate([arrays.open(path)] * copies)
        assert array.route == route
        assert arrays.reduce(acc, array, "sum") == expected, f"the {route} gave a wrong result"

    expected, nbytes = copies * total(items), copies * items.nbytes
    with Total("cuda") as acc:
        for name, path in files_of(bench, items):
            on = partial(summed, acc, path)
            seconds = bench.race(2, ours=partial(on, "device"), peer=partial(on, "host"))
            yield speed_figure(f"{name}, against decoding on the host", seconds, nbytes, 1)

"""Writing arrays with their own libraries, and comparing a kernel's blocks with theirs."""

import sys
import warnings

import numpy as np
import pytest

import vppacc as vpp


class Bytes(vpp.VPP_ACC):
    """CuPy can do little with some dtypes, so a block comes back as its bytes."""

    def kernel(self, block):
        assert isinstance(block, self.xp.ndarray)
        assert block.flags.c_contiguous and block.dtype.isnative
        data = block.reshape(-1).view(np.uint8) if block.size else self.xp.empty(0, np.uint8)
        return block.shape, block.dtype, data


class Apply(vpp.VPP_ACC):
    def kernel(self, block, function, **kwargs):
        return function(block, **kwargs)


class Call(vpp.VPP_ACC):
    def kernel(self, *blocks, function, **kwargs):
        return function(*blocks, **kwargs)


def library_of(array):
    return sys.modules[type(array).__module__.partition(".")[0]]


def as_array(result):
    shape, dtype, data = result
    return np.ndarray(shape, dtype, data)


def read(acc, block):
    return as_array(acc.submit(block).result())


def assert_same(found, expected):
    """Bit for bit, apart from the byte order and the padding of records."""
    expected = np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for name in found.dtype.names or ():
        assert_same(found[name], expected[name])
    if found.dtype.char == "g":
        np.testing.assert_array_equal(found, expected)
    elif not found.dtype.names:
        np.testing.assert_array_equal(
            *(np.frombuffer(a.tobytes(), "u1") for a in (found, expected))
        )


def values(shape, dtype, seed=0, noise=0.5):
    """Small numbers, which compress; and for a share of the rows, any bytes, which do not."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.names:
        items = np.zeros(shape, dtype)
        for name in dtype.names:
            items[name] = values(items[name].shape, dtype[name].base, seed + 1, noise)
        return items
    items = np.array(rng.poisson(2, shape)).astype(dtype)
    if dtype.kind in "iu":
        flat = items.reshape(-1)[: int(noise * items.size)]
        flat[...] = np.frombuffer(rng.bytes(flat.nbytes), dtype)
    return items


def need_hdf5():
    return pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")


def hdf5_filter(name):
    _, plugin = need_hdf5()
    return {
        "bitshuffle": plugin.Bitshuffle(),
        "bitshuffle, small blocks": plugin.Bitshuffle(nelems=24),
        "lz4": plugin.LZ4(),
        "lz4, small blocks": plugin.LZ4(nbytes=100),
        "blosc": plugin.Blosc("lz4"),
        "blosc, bits": plugin.Blosc("lz4hc", shuffle=plugin.Blosc.BITSHUFFLE),
        "blosc, unshuffled": plugin.Blosc("lz4", shuffle=plugin.Blosc.NOSHUFFLE),
        "bitshuffle, zstd": plugin.Bitshuffle(cname="zstd"),
        "bitshuffle, small zstd": plugin.Bitshuffle(nelems=256, cname="zstd"),
        "blosc, zstd": plugin.Blosc("zstd"),
        "zstd": plugin.Zstd(),
        "shuffle, then zstd": {**plugin.Zstd(), "shuffle": True},
        "blosc, zlib": plugin.Blosc("zlib", shuffle=plugin.Blosc.BITSHUFFLE),
        "gzip": {"compression": "gzip"},
        "shuffle, gzip, checksum": {"compression": "gzip", "shuffle": True, "fletcher32": True},
        "shuffle, then lz4": {**plugin.LZ4(), "shuffle": True},
        "lz4, then a checksum": {**plugin.LZ4(), "fletcher32": True},
        "a shuffle alone": {"shuffle": True},
        "a checksum alone": {"fletcher32": True},
        "none": {},
        "bzip2": plugin.BZip2(),
        "lzf": {"compression": "lzf"},
        "blosc, its own": plugin.Blosc("blosclz"),
    }[name]


HDF5_ON_DEVICE = ["bitshuffle", "bitshuffle, small blocks", "lz4", "lz4, small blocks"]
HDF5_ON_DEVICE += ["blosc", "blosc, bits", "blosc, unshuffled"]
HDF5_ZSTD = ["bitshuffle, zstd", "blosc, zstd", "zstd", "shuffle, then zstd"]
"""A small array of these is decoded on the host."""
HDF5_ON_HOST = [*HDF5_ZSTD, "blosc, zlib", "gzip"]
HDF5_ON_HOST += ["shuffle, gzip, checksum", "shuffle, then lz4", "lz4, then a checksum"]
HDF5_ON_HOST += ["a shuffle alone", "a checksum alone"]
HDF5_BY_LIBRARY = ["lzf", "blosc, its own"]


def write_hdf5(path, items, chunks, codec="bitshuffle", part=(), file_options=(), **options):
    """Returns the dataset, open for reading. Only `part` of it has been written."""
    h5py, _ = need_hdf5()
    with h5py.File(path, "w", **dict(file_options)) as file:
        options = {"chunks": chunks, **hdf5_filter(codec), **options}
        file.create_dataset("data", items.shape, items.dtype, **options)[part] = items[part]
    return h5py.File(path)["data"]


def write_zarr(path, items, chunks, version=3, part=(), blosc=(), **options):
    zarr = pytest.importorskip("zarr")
    blosc = {"cname": "lz4", "shuffle": 1, **dict(blosc)}
    if version == 2:
        options.setdefault("compressors", {"id": "blosc", **blosc})
    else:
        blosc["shuffle"] = ["noshuffle", "shuffle", "bitshuffle"][blosc["shuffle"]]
        options.setdefault("compressors", zarr.codecs.BloscCodec(**blosc))
    with warnings.catch_warnings(action="ignore"):  # Zarr 3 has no standard for some dtypes yet
        array = zarr.create_array(
            path,
            shape=items.shape,
            dtype=items.dtype,
            chunks=chunks,
            zarr_format=version,
            **options,
        )
        array[part] = items[part]
        return zarr.open_array(path, mode="r+")


def read_zarr(path):
    return np.asarray(pytest.importorskip("zarr").open_array(path, mode="r")[...])


def files_in(folder):
    """The bytes of each, by its name within the folder."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}

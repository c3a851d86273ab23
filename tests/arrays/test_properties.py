"""Every block, index and halo equals what the array's own library reads."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.arrays import kit
from vppacc import arrays
from vppacc.arrays import _ranges
from vppacc.arrays._chunked import device_route, host_route

RECORDS = ["u1,<f4", np.dtype("i2,f8", align=True), [("pair", ">i2", 2), ("flag", "?")]]
NUMBERS = ["?", "u1", "<i2", ">u2", "<u4", ">i4", "<i8", ">u8", "<f2", ">f4", "<f8", ">c8", "<c16"]
DTYPES = st.sampled_from([*NUMBERS, *RECORDS[:2]]).map(np.dtype)
SEEDS = st.integers(0, 99)
examples = settings(max_examples=40)


@st.composite
def shapes(draw, least_rank=1):
    rank = draw(st.integers(least_rank, 3))
    longest = [0, 6000, 90, 20][rank]
    side = st.integers(1, longest) | st.integers(longest // 2, longest)
    return tuple(draw(side) for _ in range(rank))


def parts_of(shape, most):
    """A tile's or a chunk's shape, of which up to about `most` cover the array."""
    cuts = round(most ** (1 / max(1, len(shape))))
    return st.tuples(*(st.just(n) | st.integers(-(-n // cuts), n) for n in shape))


def written_parts(shape):
    return st.just(()) | st.tuples(*(st.integers(0, n).map(slice) for n in shape))


@st.composite
def indices(draw, shape):
    if not shape or draw(st.booleans()):
        return draw(hnp.basic_indices(shape, allow_newaxis=True))
    rows = draw(st.lists(st.integers(-shape[0], shape[0] - 1), max_size=8))
    others = draw(hnp.basic_indices(shape[1:]))
    return rows, *(others if isinstance(others, tuple) else [others])


def check(acc, data, source, expected):
    array = arrays.open(source)
    assert array.shape == expected.shape
    chosen = data.draw(st.lists(indices(array.shape), min_size=3, max_size=3), label="indices")
    for index, result in zip(chosen, acc.map(array[index] for index in chosen), strict=True):
        kit.assert_same(kit.as_array(result), np.asarray(expected[index], expected.dtype))

    tile = data.draw(st.none() | parts_of(array.shape, 8), label="tile")
    if tile and data.draw(st.booleans(), label="rows"):
        tile = tile[0]
    halo = data.draw(
        st.just(0) | st.tuples(*(st.integers(0, 3) for _ in array.shape)), label="halo"
    )
    blocks, times_covered = list(array.iter_blocks(tile, halo=halo)), np.zeros(array.shape, int)
    for block, result in zip(blocks, acc.map(blocks), strict=True):
        widths = zip(block.slices, np.broadcast_to(halo, len(array.shape)), strict=True)
        widened = tuple(slice(max(0, own.start - by), own.stop + by) for own, by in widths)
        kit.assert_same(found := kit.as_array(result), expected[*widened, ...])
        kit.assert_same(found[*block.inner, ...], expected[*block.slices, ...])
        times_covered[block.slices] += 1
    assert (times_covered == 1).all()
    corners = [[axis.start for axis in block.slices] for block in blocks]
    assert corners == sorted(corners)
    return array


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """So that small arrays take several waves, and are read in several slabs."""
    monkeypatch.setattr(host_route, "_WAVE", 5000)
    monkeypatch.setattr(device_route, "_LARGEST_WAVE", 20_000)
    monkeypatch.setattr(_ranges, "_WORTH_SKIPPING", 100)
    monkeypatch.setattr(_ranges, "_LARGEST_SLAB", 2000)


@examples
@given(
    shapes(least_rank=0),
    DTYPES | st.sampled_from([*RECORDS, "S3", ">U2", ">m8[s]", "g"]),
    st.sampled_from("CF"),
    st.data(),
)
def test_npy(acc, shape, dtype, order, data):
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "a.npy"), np.asarray(kit.values(shape, dtype), order=order))
        check(acc, data, path, np.load(path))


HDF5_ROUTES = {
    "device": kit.HDF5_ON_DEVICE,
    "host": [*kit.HDF5_ON_HOST, "none"],
    "library": kit.HDF5_BY_LIBRARY,
}


@pytest.mark.parametrize("route", HDF5_ROUTES)
@examples
@given(shapes(), DTYPES, SEEDS, st.data())
def test_hdf5(acc, route, shape, dtype, seed, data):
    h5py, _ = kit.need_hdf5()
    items, codec = kit.values(shape, dtype, seed), data.draw(st.sampled_from(HDF5_ROUTES[route]))
    chunks = (
        None if codec == "none" and seed % 2 else data.draw(parts_of(shape, 27), label="chunks")
    )
    options = {
        "part": data.draw(written_parts(shape), label="written"),
        "fillvalue": data.draw(st.sampled_from([None, np.ones((), dtype)])),
        "file_options": data.draw(st.sampled_from([{}, {"userblock_size": 512, "libver": "v110"}])),
    }
    if chunks:
        options["maxshape"] = tuple(data.draw(st.sampled_from([n, 2 * n, None])) for n in shape)
    with tempfile.TemporaryDirectory() as folder:
        dataset = kit.write_hdf5(path := Path(folder, "a.h5"), items, chunks, codec, **options)
        if data.draw(st.booleans(), label="is being written"):
            dataset.file.close()
            dataset = h5py.File(path, "r+")["data"]
            array = arrays.open(dataset)
            kit.read(acc, array[...])
            dataset[shape[0] // 3 :] = kit.values(shape, dtype, seed + 1, 1)[shape[0] // 3 :]
        with dataset.file:
            array = check(acc, data, dataset, dataset[...])
    assert array.route == route or codec == "none"


def without_blosc(version, itemsize):
    """Lists of compressors. zarr takes only one in version 2, and the others as filters."""
    crc, shuffle = ("crc32c", {}), ("shuffle", {"elementsize": itemsize})
    zstd = st.builds(dict, level=st.sampled_from([0, -5, 9]), checksum=st.booleans())
    codecs = st.tuples(st.just("zstd"), zstd) | st.tuples(
        st.sampled_from(["gzip", "zlib"]), st.builds(dict, level=st.sampled_from([5, 0]))
    )
    checksums = st.lists(st.sampled_from([crc, ("fletcher32", {})]), max_size=1)
    before = st.sampled_from([[], [shuffle]]) | checksums
    steps = st.builds(lambda a, b, c: [*a, *b, *c], before, st.lists(codecs, max_size=1), checksums)

    def described(name, options):
        if version == 2:
            return pytest.importorskip("numcodecs").get_codec({"id": name, **options})
        is_standard = name in ("zstd", "gzip", "crc32c")
        return {"name": name if is_standard else f"numcodecs.{name}", "configuration": options}

    return steps.map(lambda steps: [described(*step) for step in steps])


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr version 3")
@pytest.mark.parametrize("has_blosc", [True, False], ids=["Blosc", "others"])
@pytest.mark.parametrize("version", [2, 3])
@examples
@given(shapes(least_rank=0), DTYPES, SEEDS, st.data())
def test_zarr(acc, version, has_blosc, shape, dtype, seed, data):
    zarr = pytest.importorskip("zarr")
    if dtype.isalignedstruct:  # zarr drops the padding
        dtype = np.dtype(RECORDS[0])
    chunks = data.draw(parts_of(shape, 16), label="chunks")
    blosc = {
        "cname": data.draw(st.sampled_from(["lz4", "lz4hc", "zlib", "zstd"])),
        "shuffle": data.draw(st.integers(0, 2)),
        "clevel": data.draw(st.sampled_from([5, 9, 0, 1])),
        "blocksize": data.draw(st.sampled_from([0, 256, 1000])),
    }
    options = {"part": data.draw(written_parts(shape), label="written"), "blosc": blosc}
    if not has_blosc:
        steps = data.draw(without_blosc(version, dtype.itemsize), label="steps")
        options["compressors"] = steps if version == 3 else steps[-1] if steps else None
        options["filters"] = steps[:-1] if version == 2 else ()
    if not dtype.names:
        options["fill_value"] = data.draw(st.sampled_from([None, 1]))
    if version == 2:
        options["order"] = data.draw(st.sampled_from("CF"))
        options["chunk_key_encoding"] = {"name": "v2", "separator": "./"[seed % 2]}
    elif shape:
        if not dtype.names:
            options["serializer"] = zarr.codecs.BytesCodec(endian=["little", "big"][seed % 2])
        if data.draw(st.booleans(), label="is transposed"):
            order = data.draw(st.permutations(range(len(shape))))
            options["filters"] = zarr.codecs.TransposeCodec(order=order)
        where = data.draw(st.sampled_from([None, "end", "start"]), label="index")
        if where and not dtype.names:  # zarr cannot write shards of records
            shards = tuple(size * data.draw(st.integers(1, 3)) for size in chunks)
            options["shards"] = {"shape": shards, "index_location": where}
    with tempfile.TemporaryDirectory() as folder:
        stored = kit.write_zarr(folder, kit.values(shape, dtype, seed), chunks, version, **options)
        array = check(acc, data, stored, np.asarray(stored[...]))
    assert array.route == ("device" if has_blosc and "lz4" in blosc["cname"] else "host")


class OnlySlices:
    def __init__(self, items):
        self._items, self.shape, self.dtype = items, items.shape, items.dtype

    def __getitem__(self, key):
        assert all(type(part) is slice and (part.step or 1) > 0 for part in key)
        return self._items[key]


@examples
@given(shapes(least_rank=0), DTYPES, st.sampled_from([np.asarray, OnlySlices]), st.data())
def test_anything_that_can_be_sliced(acc, shape, dtype, kind, data):
    items = kit.values(shape, dtype)
    assert not check(acc, data, kind(items), items).decoded_on_device


@pytest.mark.parametrize("shuffle", range(3))
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "u1,u2"])
def test_blosc_chunks_of_many_split_blocks(acc, tmp_path, dtype, shuffle):
    count = math.ceil(140_000 / np.dtype(dtype).itemsize) + 3
    items = kit.values(count, dtype, noise=0.2)
    blosc = {"shuffle": shuffle, "blocksize": 2048}
    array = arrays.open(kit.write_zarr(tmp_path, items, (count,), 2, blosc=blosc))
    for index in np.s_[:, count // 2 : count // 2 + 9, -2:]:
        kit.assert_same(kit.read(acc, array[index]), items[index])

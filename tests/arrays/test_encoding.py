"""What the encoders write, on the host and on the devices, is what others' libraries read."""

import contextlib
import gzip
import json
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from tests.support import run_python
from vppacc import arrays
from vppacc.codecs.choosing import Unsupported, encoder_for

h5py, plugin = kit.need_hdf5()
numcodecs, zarr = pytest.importorskip("numcodecs"), pytest.importorskip("zarr")

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
BLOSC, LZ4, BITSHUFFLE, ZSTD = 32001, 32004, 32008, 32015
BLOSC_NAMES = {"lz4": 1, "lz4hc": 2, "zlib": 4, "zstd": 5}


def blosc(cname="lz4", clevel=5, shuffle=1, blocksize=0):
    return "blosc", {"cname": cname, "clevel": clevel, "shuffle": shuffle, "blocksize": blocksize}


def bitshuffle(*values, item_size=4):
    return BITSHUFFLE, (0, 4, item_size, *values)


def chunks_of(nbytes, item_size=4, noises=(0, 1, 0.5), seed=0):
    """Small numbers, which compress; each chunk starts with its share of bytes that do not."""
    rng, chunks = np.random.default_rng(seed), np.zeros((len(noises), nbytes), np.uint8)
    chunks[:, ::item_size] = rng.poisson(2, chunks[:, ::item_size].shape)
    for chunk, noise in zip(chunks, noises, strict=True):
        chunk[: int(noise * nbytes)] = rng.integers(256, size=int(noise * nbytes))
    chunks.flags.writeable = False
    return chunks


class Starter(vpp.VPP_ACC):
    def kernel(self, chunks, encoder):
        return encoder.start(self, chunks)


@pytest.fixture
def encode(device):
    """On `cpu` it is all the host's work, and elsewhere the device starts it."""

    def encode(steps, chunks, item_size=4):
        encoder, count = encoder_for(steps, chunks.shape[1], item_size), len(chunks)
        if device == "cpu":
            return [chunk.tobytes() for chunk in encoder.encode(chunks)]
        started = acc.submit(chunks, encoder=encoder).result()
        parts = range(count // 2), range(count // 2, count)
        return [chunk.tobytes() for part in parts for chunk in encoder.finish(started, part)]

    with Starter(device) as acc:
        yield encode


def by_numcodecs(steps, stored):
    for name, options in reversed(steps):
        stored = numcodecs.get_codec({"id": name, **options}).decode(stored)
    return bytes(stored)


def create_dataset(file, filters, shape, dtype):
    """It gives the dataset, and its steps: HDF5 and the plugins add values of their own."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for code, values in filters:
        properties.set_filter(code, h5py.h5z.FLAG_OPTIONAL, values)
    dataset = file.create_dataset("data", shape, dtype, chunks=(1, shape[1]), dcpl=properties)
    properties = dataset.id.get_create_plist()
    return dataset, [properties.get_filter(i)[:3:2] for i in range(len(filters))]


@contextlib.contextmanager
def in_hdf5(encode, filters, items):
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "a.h5"), "w") as file:
            dataset, steps = create_dataset(file, filters, items.shape, items.dtype)
            for row, stored in enumerate(encode(steps, items.view(np.uint8), items.itemsize)):
                dataset.id.write_direct_chunk((row, 0), stored, filter_mask=0)
        with h5py.File(path) as file:
            yield file["data"]


def items_of(count, item_size, seed=0):
    dtype = f"<u{item_size}" if item_size in (1, 2, 4, 8) else [("bytes", "u1", (item_size,))]
    return chunks_of(count * item_size, item_size, seed=seed).view(dtype)


ITEM_SIZES = st.sampled_from([1, 2, 4, 8, 3, 12, 16, 17, 40, 255, 300])
SIZES = st.integers(1, 300) | st.integers(300, 20_000)
LEVELS = st.sampled_from([5, 0, 1, 3, 9])
SEEDS = st.integers(0, 99)
examples = settings(max_examples=50)

ZARR_CODECS = st.one_of(
    st.builds(
        blosc,
        st.sampled_from(["lz4", *BLOSC_NAMES]),
        LEVELS,
        st.integers(-1, 2),
        st.sampled_from([0, 1, 200, 1000, 4099]),
    ),
    st.tuples(st.sampled_from(["gzip", "zlib"]), st.fixed_dictionaries({"level": LEVELS})),
    st.tuples(
        st.just("zstd"),
        st.fixed_dictionaries({"level": st.integers(-5, 9), "checksum": st.booleans()}),
    ),
)
ZARR_CHECKSUMS = st.lists(st.sampled_from([("crc32c", {}), ("fletcher32", {})]), max_size=2)
HDF5_CODECS = st.one_of(
    st.builds(
        lambda *values: (BLOSC, (0, 0, 0, 0, *values)),
        LEVELS,
        st.integers(0, 2),
        st.sampled_from([1, *BLOSC_NAMES.values()]),
    ),
    st.tuples(st.just(BITSHUFFLE), st.sampled_from([(0, 2), (64, 2), (0, 3, 1), (200, 3, 5)])),
    st.tuples(st.just(LZ4), st.sampled_from([(0,), (100,), (4099,)])),
    st.sampled_from([(ZSTD, ()), (ZSTD, (2**32 - 3,)), (DEFLATE, (0,)), (DEFLATE, (4,))]),
)
HDF5_OTHERS = st.lists(st.sampled_from([(SHUFFLE, ()), (FLETCHER32, ())]), max_size=2, unique=True)


@examples
@given(ZARR_CODECS, ZARR_CHECKSUMS, ZARR_CHECKSUMS, st.booleans(), SIZES, ITEM_SIZES, SEEDS)
def test_numcodecs_reads_it(encode, codec, before, after, shuffles, nbytes, item_size, seed):
    steps = [*before, codec, *after]
    if shuffles:
        steps, nbytes = [("shuffle", {"elementsize": item_size}), *steps], nbytes // 8 + 1
        nbytes += -nbytes % item_size
    chunks = chunks_of(nbytes, item_size, seed=seed)
    for chunk, stored in zip(chunks, encode(steps, chunks, item_size), strict=True):
        assert by_numcodecs(steps, stored) == chunk.tobytes()


@examples
@given(HDF5_CODECS | st.none(), st.data())
def test_h5py_and_our_decoders_read_it(encode, acc, codec, data):
    others, item_size = data.draw(HDF5_OTHERS), data.draw(ITEM_SIZES)
    filters = data.draw(st.permutations([codec, *others] if codec else others))
    codes = [code for code, _ in filters]
    if BITSHUFFLE in codes and FLETCHER32 in codes[: codes.index(BITSHUFFLE)]:
        item_size = 2  # so that the checksum is whole items
    items = items_of(-(-data.draw(SIZES) // item_size), item_size, data.draw(SEEDS))
    with in_hdf5(encode, filters, items) as dataset:
        kit.assert_same(dataset[...], items)
        kit.assert_same(kit.read(acc, arrays.open(dataset)[...]), items)


@pytest.mark.parametrize(
    ("codec", "item_size", "count"),
    [
        (plugin.Blosc("lz4"), 4, 100_003),  # the last block is not split, and is over 64 KiB
        (plugin.Blosc("lz4", 9, plugin.Blosc.BITSHUFFLE), 2, 150_001),
        (plugin.Blosc("lz4", 5, plugin.Blosc.NOSHUFFLE), 17, 9001),
        (plugin.Bitshuffle(), 4, 70_005),
        (plugin.Bitshuffle(nelems=32_768), 4, 40_005),
        (plugin.LZ4(), 1, 140_001),
    ],
)
def test_large_chunks_in_lz4_are_read_on_the_device(encode, acc, codec, item_size, count):
    items = items_of(count, item_size)
    with in_hdf5(encode, [(codec.filter_id, codec.filter_options)], items) as dataset:
        kit.assert_same(dataset[...], items)
        array = arrays.open(dataset)
        assert array.decoded_on_device
        kit.assert_same(kit.read(acc, array[...]), items)


@settings(max_examples=15)
@given(
    st.sampled_from(["lz4", *BLOSC_NAMES]),
    LEVELS,
    st.sampled_from(["noshuffle", "shuffle", "bitshuffle"]),
    ITEM_SIZES.filter(lambda size: size < 256),
    SIZES,
)
def test_tensorstore_and_zarr_read_blosc(encode, name, level, shuffle, item_size, nbytes):
    tensorstore, chunks = pytest.importorskip("tensorstore"), chunks_of(nbytes, item_size)
    options = {**blosc(name, level, shuffle)[1], "typesize": item_size}
    codecs = [{"name": "bytes"}, {"name": "blosc", "configuration": options}, {"name": "crc32c"}]
    with tempfile.TemporaryDirectory() as folder:
        zarr.create_array(folder, shape=chunks.shape, dtype="u1", chunks=(1, nbytes))
        metadata = json.loads((path := Path(folder, "zarr.json")).read_text())
        path.write_text(json.dumps({**metadata, "codecs": codecs}))
        for row, stored in enumerate(encode([("blosc", options), ("crc32c", {})], chunks, 1)):
            assert stored[3] == item_size and len(stored) <= nbytes + 16 + 4
            Path(folder, f"c/{row}").mkdir(parents=True)
            Path(folder, f"c/{row}/0").write_bytes(stored)
        opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder}"}).result()
        kit.assert_same(opened.read().result(), chunks)
        kit.assert_same(zarr.open_array(folder)[...], chunks)


@examples
@given(
    st.sampled_from(list(BLOSC_NAMES)),
    st.integers(1, 9),
    st.integers(-1, 2),
    st.sampled_from([0, 0, 1, 200, 5000, 1 << 17, 1 << 22]),
    ITEM_SIZES,
    st.integers(2000, 100_000) | st.integers(1 << 20, 3 << 20),
)
def test_the_hosts_blosc_has_the_librarys_header(name, level, shuffle, block_size, item_size, size):
    chunks = np.zeros((1, size), np.uint8)
    (ours,) = encoder_for([blosc(name, level, shuffle, block_size)], size, item_size).encode(chunks)
    theirs = numcodecs.blosc.compress(chunks, name.encode(), level, shuffle, block_size, item_size)
    assert ours[:12].tobytes() == theirs[:12]


@pytest.mark.parametrize("name", [*kit.HDF5_ON_DEVICE, *kit.HDF5_ON_HOST])
def test_it_is_about_as_small_as_the_librarys(encode, device, name, tmp_path):
    items = chunks_of(40_000, noises=[0]).view("<u4")
    with (dataset := kit.write_hdf5(tmp_path / "a.h5", items, items.shape, name)).file:
        properties, theirs = dataset.id.get_create_plist(), dataset.id.get_storage_size()
        steps = [properties.get_filter(i)[:3:2] for i in range(properties.get_nfilters())]
    (ours,) = encode(steps, items.view(np.uint8))
    assert len(ours) <= theirs * (1.05 if device == "cpu" else 1.1)


@pytest.mark.parametrize(
    ("weak", "strong"),
    [
        (("zstd", {"level": -5}), ("zstd", {"level": 12})),
        ((ZSTD, (2**32 - 5,)), (ZSTD, (1,))),
        (("gzip", {"level": 0}), ("gzip", {"level": 1})),
        ((DEFLATE, (1,)), (DEFLATE, (9,))),
        (("zlib", {"level": 1}), ("zlib", {"level": -1})),
        (blosc(clevel=0), blosc(clevel=1)),
        (blosc("lz4"), blosc("lz4hc")),
        (blosc("zstd", 1, shuffle=0), blosc("zstd", 8, shuffle=0)),
        (bitshuffle(0, 3, 2**32 - 50), bitshuffle(0, 3, 15)),
        (bitshuffle(64, 2), bitshuffle(0, 2)),
    ],
)
def test_settings_are_honoured(encode, weak, strong):
    chunks = chunks_of(40_000, noises=[0])
    assert len(encode([strong], chunks)[0]) < len(encode([weak], chunks)[0])


@pytest.mark.parametrize("checksum", [False, True])
def test_a_frame_of_zstd_states_its_size(checksum):
    encoder = encoder_for([("zstd", {"level": 0, "checksum": checksum})], 1000, 4)
    frame = pytest.importorskip("zstandard").get_frame_parameters(
        encoder.encode(chunks_of(1000))[0]
    )
    assert (frame.content_size, frame.has_checksum) == (1000, checksum)


def test_gzip_has_no_timestamp():
    stored = (
        encoder_for([("gzip", {"level": 5})], 99, 4).encode(chunks := chunks_of(99))[0].tobytes()
    )
    assert stored[4:8] == bytes(4) and gzip.decompress(stored) == chunks[0].tobytes()


VARIED = [
    *([blosc(name, shuffle=2)] for name in BLOSC_NAMES),
    [bitshuffle(0, 2, item_size=1)],
    [(SHUFFLE, (4,)), (ZSTD, (7,)), (FLETCHER32, ())],
    [("zstd", {"level": 1, "checksum": True})],
    [("gzip", {"level": 9})],
]


def test_a_chunks_bytes_depend_on_nothing_else(encode):
    chunks = chunks_of(9001, noises=[0, 1, 0.5, 0.1])
    together = [encode(steps, chunks, 4) for steps in VARIED]

    def one_by_one(steps):
        return [encode(steps, chunks[row : row + 1])[0] for row in reversed(range(4))][::-1]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(one_by_one, VARIED[::-1])) == together[::-1]


@pytest.mark.parametrize("device", ["emu", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("steps", "starts"),
    [
        ([blosc("zstd", 1, shuffle=2, blocksize=4000)], True),
        ([blosc("lz4hc")], True),
        ([bitshuffle(0, 3)], True),
        ([(SHUFFLE, (4,)), (DEFLATE, (1,))], True),
        ([(SHUFFLE, (1,)), (DEFLATE, (1,))], False),
        ([blosc("zlib", shuffle=0)], False),
        ([blosc(clevel=0)], False),
        ([(FLETCHER32, ()), (SHUFFLE, (4,))], False),
        ([], False),
    ],
)
def test_a_device_that_only_shuffles_gives_the_hosts_bytes(encode, steps, starts):
    encoder, chunks = encoder_for(steps, 30_004, 4), chunks_of(30_004)
    assert encoder.starts_on_device == starts
    assert encode(steps, chunks) == [chunk.tobytes() for chunk in encoder.encode(chunks)]


@pytest.mark.parametrize("device", ["emu", "cuda"], indirect=True)
@pytest.mark.parametrize("step", [blosc(), bitshuffle(0, 2), (LZ4, (0,))])
def test_only_compressed_bytes_leave_the_device(device, step):
    encoder = encoder_for([step], 20_000, 4)
    with Starter(device) as acc:
        started = acc.submit(chunks_of(20_000), encoder=encoder).result()
    stored = encoder.finish(started, range(3))
    assert sum(part.nbytes for part in started) == sum(map(len, stored)) + 4 * 8


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "steps", [[blosc()], [blosc("zstd")], [bitshuffle(8, 2)], [(SHUFFLE, (4,)), (LZ4, (0,))]]
)
def test_the_device_allocates_no_more_than_it_says(device, steps):
    from cupy.cuda import MemoryHook

    class Counter(MemoryHook):
        total = 0

        def malloc_postprocess(self, mem_size, **_):
            self.total += mem_size

    class Counting(vpp.VPP_ACC):
        def kernel(self, chunks):
            with Counter() as counter:
                encoder.start(self, chunks)
            return counter.total

    encoder = encoder_for(steps, 10_004, 4)
    with Counting(device) as acc:
        total = acc.submit(chunks_of(10_004, noises=[1] * 3)).result()
    assert total <= encoder.device_bytes(3) <= 1.3 * total


def test_the_results_keep_no_spare_room():
    encoder, chunks = encoder_for([blosc()], 1 << 20, 4), np.zeros((4, 1 << 20), np.uint8)
    tracemalloc.start()
    try:
        stored = encoder.encode(chunks)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * sum(map(len, stored))


def test_no_steps_make_no_copy():
    stored = encoder_for([], 10, 1).encode(chunks := chunks_of(10))
    assert np.array_equal(stored, chunks) and all(np.shares_memory(row, chunks) for row in stored)


def test_no_chunks_give_nothing():
    assert encoder_for([blosc()], 10, 1).encode(np.empty((0, 10), np.uint8)) == []


@pytest.mark.parametrize("chunks", [chunks_of(9), chunks_of(20)[:, ::2], np.zeros((1, 10), "i2")])
def test_chunks_of_another_form_are_refused(chunks):
    with pytest.raises(ValueError, match="contiguous rows of 10 uint8"):
        encoder_for([blosc()], 10, 1).encode(chunks)


@pytest.mark.parametrize(
    ("steps", "nbytes", "reason"),
    [
        ([blosc("blosclz")], 800, "blosclz"),
        ([blosc(), ("zstd", {})], 800, "more than once"),
        ([blosc(clevel=10)], 800, "not valid for Blosc"),
        ([blosc(shuffle=3)], 800, "not valid for Blosc"),
        ([("gzip", {"level": 10})], 800, "no level 10"),
        ([bitshuffle(12, 2)], 800, "multiple of 8"),
        ([bitshuffle(1 << 30, 2)], 800, "blocks have over"),
        ([(FLETCHER32, ()), bitshuffle(0, 2, item_size=8)], 800, "whole items"),
        ([("shuffle", {"elementsize": 3})], 800, "part of an item"),
        ([("zstd", {}), ("shuffle", {"elementsize": 2})], 800, "part of an item"),
        ([(LZ4, ())], 2**31 - 1, "over 2000 MiB"),
    ],
)
def test_what_cannot_be_written_is_left_to_the_library(steps, nbytes, reason):
    with pytest.raises(Unsupported, match=reason):
        encoder_for(steps, nbytes, 4)


def test_a_missing_compiler_shows_at_once(tmp_path):
    program = "from vppacc.codecs.choosing import *; encoder_for([('crc32c', {})], 8, 1)"
    environment = {"CXX": str(tmp_path / "absent"), "VPPACC_CACHE_DIR": str(tmp_path)}
    done = run_python("-c", program, stand_in=False, env=environment, check=False)
    assert "CompileError: kernels need a C++ compiler" in done.stderr

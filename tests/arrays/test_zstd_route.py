"""zstd arrays whose chunks are decoded on the device, and the choice of that route."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from vppacc import arrays
from vppacc.arrays._chunked import device_route
from vppacc.arrays._jobs import runner
from vppacc.arrays._tiles import defaults
from vppacc.arrays._tiles.layout import Layout

zarr = pytest.importorskip("zarr")

ITEMS = kit.values((40, 25 * 256), "u4", noise=0)
CHUNKS = 1, 256  # a thousand
ZSTD = {"name": "zstd", "configuration": {"level": 3, "checksum": True}}


def in_zarr(path, items=ITEMS, chunks=CHUNKS, **options):
    """In shards, since a thousand files are slow to write."""
    return kit.write_zarr(path, items, chunks, shards=(10, items.shape[1]), **options)


WRITERS = {
    "Zarr": lambda path: in_zarr(path, compressors=ZSTD),
    "Blosc in Zarr": lambda path: in_zarr(
        path, chunks=(10, 6400), blosc={"cname": "zstd", "blocksize": 1024}
    ),
    "HDF5": lambda path: kit.write_hdf5(path, ITEMS, CHUNKS, "zstd"),
    "shuffled HDF5": lambda path: kit.write_hdf5(path, ITEMS, CHUNKS, "shuffle, then zstd"),
    "Blosc in HDF5": lambda path: kit.write_hdf5(path, ITEMS, CHUNKS, "blosc, zstd"),
    "bitshuffle": lambda path: kit.write_hdf5(path, ITEMS, (20, 6400), "bitshuffle, small zstd"),
}


@pytest.fixture
def gpu_acc(acc):
    if acc.device.kind == "cpu":
        pytest.skip("nothing is uploaded there")
    return acc


@pytest.mark.parametrize("writer", WRITERS)
def test_a_thousand_streams_cross_the_link_compressed(acc, tmp_path, writer):
    array = arrays.open(WRITERS[writer](tmp_path / "a"))
    assert array.decoded_on_device
    kit.assert_same(kit.read(acc, *array.iter_blocks()), ITEMS)
    assert acc.stats().bytes_to_device < ITEMS.nbytes / 2
    for index in np.s_[::-1, 3:-5], np.s_[7], np.s_[:, ::255]:
        kit.assert_same(kit.read(acc, array[index]), ITEMS[index])


@pytest.mark.parametrize("index", [np.s_[:3], np.s_[:, ::64]], ids=["small", "thin"])
def test_some_blocks_of_it_are_decoded_on_the_host(gpu_acc, tmp_path, index):
    array = arrays.open(WRITERS["Zarr"](tmp_path / "a"))
    kit.assert_same(kit.read(gpu_acc, array[index]), ITEMS[index])
    assert gpu_acc.stats().bytes_to_device == ITEMS[index].nbytes


@pytest.mark.parametrize(
    ("shape", "chunks", "is_on_device"),
    [
        ((1000,), (1,), True),
        ((999,), (1,), False),
        ((8, 1 << 21), (1, 1 << 21), False),
        ((4096, 1 << 21), (1, 1 << 21), True),
        ((4096, 1 << 24), (1, 1 << 24), False),
        ((1 << 20,) * 3, (64,) * 3, True),
        ((0, 5000), (1, 1), True),
    ],
)
def test_the_route_follows_the_work_in_a_default_block(tmp_path, shape, chunks, is_on_device):
    array = arrays.open(zarr.create_array(tmp_path, shape=shape, chunks=chunks, dtype="u1"))
    assert array.decoded_on_device == is_on_device
    assert is_on_device or "the host is quicker" in array.why_not_on_device


def test_a_tight_limit_leaves_it_to_the_host(device, tmp_path):
    array = arrays.open(WRITERS["Blosc in Zarr"](tmp_path / "a"))
    with kit.Bytes(device, memory_limit=2 * ITEMS.nbytes) as acc:
        kit.assert_same(kit.read(acc, array[...]), ITEMS)


def test_chunks_that_were_never_written(acc, tmp_path):
    stored = in_zarr(tmp_path, compressors=ZSTD, part=np.s_[5:30, 100:], fill_value=7)
    kit.assert_same(kit.read(acc, arrays.open(stored)[...]), stored[...])


def with_chunks(path, changes, **options):
    """An HDF5 dataset in which some rows' first chunks are replaced."""
    h5py, _ = kit.need_hdf5()
    kit.write_hdf5(path, ITEMS, CHUNKS, "zstd", **options).file.close()
    with h5py.File(path, "r+") as file:
        for row, change in changes.items():
            _, chunk = file["data"].id.read_direct_chunk((row, 0))
            file["data"].id.write_direct_chunk((row, 0), *change(chunk))
    return arrays.open(path)


def cut(chunk):
    return (chunk[:-3],)


def with_a_dictionary(chunk):
    return (chunk[:4] + bytes([chunk[4] | 1, 9]) + chunk[5:],)


@pytest.mark.parametrize("index", [np.s_[...], np.s_[:, 1:]], ids=["whole", "in waves"])
@pytest.mark.parametrize("harm", [cut, with_a_dictionary])
def test_damage_names_the_first_such_chunk(acc, tmp_path, monkeypatch, harm, index):
    monkeypatch.setattr(device_route, "_LARGEST_WAVE", 300_000)
    array = with_chunks(path := tmp_path / "a.h5", {21: harm, 33: harm})
    with pytest.raises(ValueError, match=re.escape(f"{path}: chunk (21, 0) of /data is damaged")):
        kit.read(acc, array[index])


def test_the_host_takes_over_a_frame_that_is_too_much_for_the_device(acc, tmp_path):
    from tests.codecs.kit import RAW, made_frame

    crumbs = made_frame((RAW, ITEMS[9, :256].tobytes()), *[(RAW, b"")] * 2500)
    array = with_chunks(tmp_path / "a.h5", {9: lambda _: (crumbs,)})
    kit.assert_same(kit.read(acc, array[...]), ITEMS)


def test_a_chunk_may_have_skipped_the_shuffle_or_the_codec(acc, tmp_path):
    compress, firsts = pytest.importorskip("zstandard").compress, ITEMS[:, :256]
    changes = {
        1: lambda _: (compress(firsts[1].tobytes()), 0b01),
        2: lambda _: (firsts[2].view("u1").reshape(-1, 4).T.tobytes(), 0b10),
        3: lambda _: (firsts[3].tobytes(), 0b11),
    }
    array = with_chunks(tmp_path / "a.h5", changes, shuffle=True)
    for index in np.s_[...], np.s_[:, 100:]:
        kit.assert_same(kit.read(acc, array[index]), ITEMS[index])


def test_the_host_waits_once_for_all_waves(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(device_route, "_LARGEST_WAVE", 300_000)
    array = arrays.open(WRITERS["HDF5"](tmp_path / "a"))
    with kit.Apply("cuda") as acc:
        acc.submit(array[:, 1:], lambda block: None).result()
        with gpu.record() as log:
            acc.submit(array[:, 1:], lambda block: None).result()
    assert sum("list_streams" in kernel.name for kernel in log.kernels) > 1
    assert log.counts["streamSynchronize"] == len(log.downloads) == 1


class Rows(vpp.VPP_ACC):
    def kernel(self, block):
        return self.xp.asarray(len(block))


@pytest.mark.parametrize(
    ("codec", "limit", "rows_on_a_gpu"),
    [("lz4", None, 20), ("lz4", 32 * 8 * 1024, 8), ("gzip", None, 4)],
)
def test_default_blocks_grow_for_a_gpus_decoder(
    device, tmp_path, monkeypatch, codec, limit, rows_on_a_gpu
):
    """Sizes are scaled down: a row has 1 KiB, a usual block 4, and the largest 20."""
    monkeypatch.setattr(defaults, "_USUAL_BYTES", 4 << 10)
    monkeypatch.setattr(defaults, "_MOST_BYTES", 20 << 10)
    items = kit.values((runner._BLOCKS_IN_A_JOB * 30, 256), "u4")
    source, out = kit.write_hdf5(tmp_path / "a", items, (2, 256), codec), np.zeros_like(items)
    expected = 4 if device == "cpu" else rows_on_a_gpu
    with Rows(device, memory_limit=limit) as acc:
        assert arrays.reduce(acc, source, "max") == expected
    with kit.Apply(device, memory_limit=limit) as acc:
        arrays.map_blocks(acc, source, out, function=lambda block: block * 0 + len(block))
    assert out.max() == expected
    assert next(arrays.open(source).iter_blocks()).shape[0] == 4


AXES = st.tuples(*map(st.sampled_from, [[50, 1024, 4096], [1, 16, 64, 200], [0, 0, 1, 16]]))


@settings(max_examples=500)
@given(st.lists(AXES, min_size=1, max_size=4), st.sampled_from([40, 100, 256, 4096]), st.booleans())
def test_no_block_grows_past_256_mib(axes, filling_mib, has_chunked_out):
    shape, chunks, halo = zip(*axes, strict=True)

    def nbytes(filling):
        theirs = chunks if has_chunked_out else ()
        wishes = defaults.Wishes(chunks=theirs, files=theirs, filling=filling)
        tile = defaults.default_tile(Layout(shape, 4, chunks), halo, wishes)
        return 4 * math.prod(map(min, np.add(tile, np.multiply(halo, 2)).tolist(), shape))

    assert nbytes(filling_mib << 20) <= max(nbytes(0), 256 << 20)

"""What is particular to each format: its routes, and files that change."""

import itertools
import os
import shutil
import threading
import warnings

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.support import run_python
from vppacc import arrays

pytestmark = pytest.mark.usefixtures("no_old_garbage")

ITEMS = kit.values((9, 700), "u4", noise=0.3)
CHUNKS = 2, 400


def assert_reads(acc, source, expected, reason=None):
    array = arrays.open(source)
    assert array.decoded_on_device if reason is None else reason in array.why_not_on_device
    kit.assert_same(kit.read(acc, array[...]), expected)
    kit.assert_same(kit.read(acc, array[[4, 1], ..., 1:]), expected[[4, 1], ..., 1:])


@pytest.mark.parametrize("names", [["波長"], [f"field {n}" for n in range(4000)]], ids=len)
def test_npy_headers_of_later_versions(acc, tmp_path, names):
    items = np.arange(3 * len(names), dtype="u2").view([(name, "u2") for name in names])
    with warnings.catch_warnings(action="ignore"):
        np.save(tmp_path / "a.npy", items)
    assert kit.read(acc, arrays.open(tmp_path / "a.npy")[1:]).tobytes() == items[1:].tobytes()


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_npy_file(acc, tmp_path, shape):
    np.save(tmp_path / "a.npy", np.zeros(shape))
    array = arrays.open(tmp_path / "a.npy")
    assert kit.read(acc, array[:]).shape == shape
    assert not list(array.iter_blocks())


@pytest.mark.parametrize(
    "change",
    [os.remove, lambda path: os.truncate(path, 999), lambda path: np.save(path, ITEMS.T.copy())],
    ids=["removed", "cut", "saved over"],
)
def test_an_npy_file_that_has_changed_is_not_misread(acc, tmp_path, change):
    np.save(path := tmp_path / "a.npy", ITEMS)
    array = arrays.open(path)
    change(path)
    with pytest.raises(OSError, match="Open it again") as caught:
        kit.read(acc, array[:])
    assert caught.value.filename == str(path)


def test_a_relative_npy_path_outlives_a_change_of_folder(acc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", ITEMS)
    array = arrays.open("a.npy")
    monkeypatch.chdir("/")
    kit.assert_same(kit.read(acc, array[:]), ITEMS)


@pytest.mark.parametrize("codec", ["bitshuffle", "none"])
def test_readers_do_not_need_h5pys_lock(acc, tmp_path, codec):
    h5py, _ = kit.need_hdf5()
    dataset = kit.write_hdf5(tmp_path / "a.h5", ITEMS, None if codec == "none" else CHUNKS, codec)
    block = arrays.open(dataset)[:]
    with h5py._objects.phil:
        kit.assert_same(kit.as_array(acc.submit(block).result(60)), ITEMS)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("codec", ["bitshuffle", "gzip", "lzf", "none"])
def test_a_loop_over_a_group_holds_h5pys_lock(acc, tmp_path, codec, mode):
    h5py, _ = kit.need_hdf5()
    kit.write_hdf5(tmp_path / "a.h5", ITEMS, CHUNKS, codec).file.close()
    results = []
    with h5py.File(tmp_path / "a.h5", mode) as file:
        for dataset in file.values():
            results += acc.map(arrays.open(dataset).iter_blocks(5))
            results += acc.map([arrays.open(dataset)[:]] * 2)
    kit.assert_same(np.concatenate([*map(kit.as_array, results)]), np.tile(ITEMS, (3, 1)))


def test_a_send_body_gives_up_on_that_lock(acc, tmp_path, monkeypatch):
    file = kit.write_hdf5(tmp_path / "a.h5", ITEMS, CHUNKS).file
    monkeypatch.setattr("vppacc.arrays._h5py_lock._PATIENCE_S", 0.05)
    with pytest.raises(vpp.UsageError, match=r"list\(group"):
        for dataset in file.values():
            acc.send_each(arrays.open(dataset).iter_blocks(), acc.compute)
            acc.receive_all()
            acc.join()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_hdf5_dataset_whose_only_chunk_is_still_in_the_cache(acc, tmp_path, libver):
    h5py, plugin = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("data", (9,), "i8", chunks=(9,), **plugin.Bitshuffle())
        array = arrays.open(dataset)
        for value in range(3):
            kit.assert_same(kit.read(acc, array[:]), np.full(9, value))
            dataset[:] = value + 1
        dataset.resize((5,))
        with pytest.raises(ValueError, match="has shrunk"):
            kit.read(acc, array[:])


def test_a_library_reads_on_the_readers_threads(acc):
    class Noting:
        shape, dtype = (2,), "u1"

        def __getitem__(self, key):
            return np.full(2, "reader" in threading.current_thread().name, "u1")

    assert kit.read(acc, arrays.open(Noting())[:]).all()


def test_an_hdf5_file_that_is_written_between_reads(acc, tmp_path):
    h5py, plugin = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", ITEMS.shape, "u4", chunks=CHUNKS, **plugin.Blosc())
        array = arrays.open(dataset)
        kit.assert_same(kit.read(acc, array[:]), np.zeros_like(ITEMS))
        dataset[...] = 1
        block = array[:]
        assert block.nbytes
        for items in ITEMS // 2**30, ITEMS, ITEMS[::-1]:
            dataset[...] = items  # which stays in HDF5's cache for now
            kit.assert_same(kit.read(acc, array[:]), items)
            kit.assert_same(kit.read(acc, block), items)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_kind_of_hdf5_index(acc, tmp_path, libver):
    """Which axes can grow decides the kind, and HDF5 lists one of them wrongly."""
    items = kit.values((5, 8, 10), "u4")
    for maxshape in itertools.product((5, None), (8, 20, None), (10, None)):
        options = {"maxshape": maxshape, "file_options": {"libver": libver}}
        dataset = kit.write_hdf5(tmp_path / "a.h5", items, (2, 3, 4), **options)
        with dataset.file:
            kit.assert_same(kit.read(acc, arrays.open(dataset)[:]), items)


def test_an_hdf5_file_that_has_been_removed_is_still_read(acc, tmp_path):
    dataset = kit.write_hdf5(tmp_path / "a.h5", ITEMS, CHUNKS)
    os.remove(tmp_path / "a.h5")
    assert_reads(acc, dataset, ITEMS)


@pytest.mark.parametrize("codec", ["bitshuffle", "gzip", "lzf", "none"])
def test_an_hdf5_file_that_has_been_closed_says_so(acc, tmp_path, codec):
    h5py, _ = kit.need_hdf5()
    path = tmp_path / "a.h5"
    dataset = kit.write_hdf5(path, ITEMS, None if codec == "none" else CHUNKS, codec)
    array = arrays.open(dataset)
    planned = array[:]
    assert planned.nbytes
    dataset.file.close()
    for block in planned, array[:]:
        with pytest.raises(OSError, match="closed") as caught:
            kit.read(acc, block)
        assert caught.value.filename == str(path)
    h5py.File(path, "r+").close()  # nothing of ours holds its lock


def test_hdf5_datasets_that_are_not_for_the_device(acc, tmp_path):
    h5py, plugin = kit.need_hdf5()
    path, large = tmp_path / "a.h5", kit.values((5, 60_000), "u4")
    with h5py.File(path, "w") as file:
        file.create_dataset("large", data=large, chunks=large.shape, **plugin.LZ4())
        file.create_dataset("vectors", (9,), "(700,)u4", **plugin.LZ4())[...] = ITEMS
        twelve_bits = h5py.h5t.STD_U16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(4)
        twelve_bits.commit(file.id, b"type")
        file.create_dataset("narrow", ITEMS.shape, file["type"], **plugin.LZ4())[...] = ITEMS % 99
    with h5py.File(path) as file:
        assert_reads(acc, file["large"], large, "over 1 MiB")
        assert_reads(acc, file["vectors"], ITEMS, "convert")
        assert_reads(acc, file["narrow"], (ITEMS % 99).astype("u2"), "convert")
    with open(path, "rb") as stream, h5py.File(stream) as file:
        assert_reads(acc, file["large"], large, "driver 'fileobj'")


def test_hdf5_chunks_that_skipped_their_filter_or_were_never_filled(acc, tmp_path):
    h5py, plugin = kit.need_hdf5()
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        options = {"chunks": (1, 700), "fillvalue": 7, "fill_time": "never", **plugin.Bitshuffle()}
        dataset = file.create_dataset("data", ITEMS.shape, "u4", **options)
        dataset.id.write_direct_chunk((4, 0), ITEMS[4].tobytes(), filter_mask=1)
    dataset = h5py.File(path)["data"]
    assert_reads(acc, dataset, dataset[...])
    assert dataset[4].any()


def test_zarr_stores_that_only_zarr_can_read(acc, tmp_path):
    zarr = pytest.importorskip("zarr")
    stored = kit.write_zarr(tmp_path / "a", ITEMS, CHUNKS)
    assert_reads(acc, kit.write_zarr({}, ITEMS, CHUNKS), ITEMS, "MemoryStore")
    with zarr.storage.ZipStore(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")) as store:
        assert_reads(acc, zarr.open_array(store, mode="r"), ITEMS, "ZipStore")
    assert_reads(acc, stored, ITEMS)


def test_a_zarr_array_in_a_group(acc, tmp_path):
    zarr = pytest.importorskip("zarr")
    codec = zarr.codecs.BloscCodec(cname="lz4")
    zarr.open_group(tmp_path).create_array("a/b", data=ITEMS, chunks=CHUNKS, compressors=codec)
    assert_reads(acc, zarr.open_group(tmp_path)["a/b"], ITEMS)


def test_a_blosc_chunk_with_another_codec_than_its_array_declares(acc, tmp_path):
    stored = kit.write_zarr(tmp_path / "lz4", ITEMS, CHUNKS)
    kit.write_zarr(tmp_path / "zstd", ITEMS, CHUNKS, blosc={"cname": "zstd"})
    shutil.copy(tmp_path / "zstd/c/2/0", tmp_path / "lz4/c/2/0")
    assert_reads(acc, stored, ITEMS)


@pytest.mark.parametrize("shards", [None, (4, 800)])
def test_a_zarr_array_that_is_written_after_a_block_was_planned(acc, tmp_path, shards):
    stored = kit.write_zarr(tmp_path, ITEMS, CHUNKS, part=np.s_[:4], shards=shards)
    block = arrays.open(stored)[:]
    memory = np.empty(block.nbytes, np.uint8)
    stored[...] = ITEMS[::-1]
    kit.assert_same(kit.read(acc, block), ITEMS[::-1])
    block.load(memory)  # as if the write had come between a call and its read
    with kit.Bytes("cpu") as host:
        kit.assert_same(block.unpack(memory, host), ITEMS[::-1])


def test_zarr_2_dates_without_a_fill_value(acc, tmp_path):
    options = {"part": np.s_[:2], "fill_value": None}
    stored = kit.write_zarr(tmp_path, np.arange(4).astype("M8[s]"), (2,), 2, **options)
    kit.assert_same(kit.read(acc, arrays.open(stored)[:]), stored[:])


def test_a_thin_slice_through_many_chunks_uploads_only_itself(acc, tmp_path, monkeypatch):
    monkeypatch.setattr("vppacc.arrays._source._ALWAYS_HELD", 0)
    items = kit.values((20, 100), "u4", noise=1)
    column = arrays.open(kit.write_hdf5(tmp_path / "a.h5", items, (1, 100)))[:, 3]
    assert column.nbytes == items[:, 3].nbytes
    kit.assert_same(kit.read(acc, column), items[:, 3])


def test_without_a_compiler_the_library_decodes_and_a_warning_says_so(tmp_path):
    kit.write_hdf5(tmp_path / "a.h5", ITEMS, CHUNKS).file.close()
    program = """
import h5py, vppacc as vpp
from vppacc import arrays
class Total(vpp.VPP_ACC):
    kernel = staticmethod(lambda block: int(block.sum()))
with Total() as acc:
    print(sum(acc.map(arrays.open(h5py.File("a.h5")["data"]).iter_blocks(2))))
"""
    env = {"CXX": str(tmp_path / "absent"), "VPPACC_CACHE_DIR": str(tmp_path / "cache")}
    done = run_python("-c", program, device="cpu", stand_in=False, env=env, cwd=tmp_path)
    assert int(done.stdout) == ITEMS.sum()
    assert done.stderr.count("Install g++") == 1

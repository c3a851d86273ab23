"""A damaged chunk is a `ValueError` that names its file and itself, and harms no other block."""

import os
import re
import struct

import numpy as np
import pytest

from tests.arrays import kit
from tests.filters.sanitizer import run_sanitized
from vppacc import arrays

ITEMS = kit.values((6, 5000), "u4", noise=0)
CHUNKS = 2, 5000


def word(at, value, order):
    return lambda chunk: chunk[:at] + struct.pack(f"{order}I", value) + chunk[at + 4 :]


def without_its_end(chunk):
    return chunk[:-9]


def with_its_end_zeroed(chunk):
    return chunk[: len(chunk) // 2].ljust(len(chunk), b"\0")


HDF5_HARMS = {
    "a vast size": word(0, 2**31, ">"),
    "a vast block": word(12, 2**31 - 1, ">"),
    "blocks of one byte": word(8, 1, ">"),
    "cut": without_its_end,
    "cut in its header": lambda chunk: chunk[:7],
    "zeroed": with_its_end_zeroed,
}
BLOSC_HARMS = {
    "a vast size": word(4, 2**31 - 1, "<"),
    "vast blocks": word(8, 2**31 - 1, "<"),
    "empty blocks": word(8, 0, "<"),
    "a block elsewhere": word(16, 2**32 - 1, "<"),
    "marked as stored": lambda chunk: chunk[:2] + b"\x02" + chunk[3:],
    "cut": without_its_end,
    "zeroed": with_its_end_zeroed,
    "emptied": lambda chunk: b"",
}


def harm_hdf5(path, codec, harm, mode="r"):
    h5py, _ = kit.need_hdf5()
    kit.write_hdf5(path, ITEMS, CHUNKS, codec).file.close()
    with h5py.File(path, "r+") as file:
        _, chunk = file["data"].id.read_direct_chunk((2, 0))
        file["data"].id.write_direct_chunk((2, 0), harm(chunk))
    return h5py.File(path, mode)["data"]


def assert_only_the_middle_fails(acc, source, name):
    array = arrays.open(source)
    for index in np.s_[:, 2:4, 1:4, ::-1]:
        with pytest.raises(ValueError, match="^" + re.escape(name)):
            kit.read(acc, array[index])
    kit.assert_same(kit.read(acc, array[[5, 0]]), ITEMS[[5, 0]])


@pytest.mark.parametrize("harm", HDF5_HARMS)
@pytest.mark.parametrize("codec", ["bitshuffle", "lz4"])
def test_hdf5(acc, tmp_path, codec, harm):
    dataset = harm_hdf5(path := tmp_path / "a.h5", codec, HDF5_HARMS[harm])
    assert_only_the_middle_fails(acc, dataset, f"{path}: chunk (1, 0) of /data is damaged")


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("at", [8, 12])
def test_the_block_size_that_kills_the_plugin(acc, tmp_path, at, mode):
    dataset = harm_hdf5(path := tmp_path / "a.h5", "bitshuffle", word(at, 2**31 - 1, ">"), mode)
    assert_only_the_middle_fails(acc, dataset, f"{path}: chunk (1, 0) of /data is damaged")


@pytest.mark.parametrize("harm", BLOSC_HARMS)
def test_zarr(acc, tmp_path, harm):
    stored, path = kit.write_zarr(tmp_path, ITEMS, CHUNKS), tmp_path / "c/1/0"
    path.write_bytes(BLOSC_HARMS[harm](path.read_bytes()))
    assert_only_the_middle_fails(acc, stored, f"{path}: chunk (1, 0) is damaged")


@pytest.mark.parametrize(
    "harm", [without_its_end, lambda shard: shard[:5], lambda shard: shard[-36:]], ids=range(3)
)
def test_a_shards_index(acc, tmp_path, harm):
    stored, path = kit.write_zarr(tmp_path, ITEMS, (1, 5000), shards=CHUNKS), tmp_path / "c/1/0"
    path.write_bytes(harm(path.read_bytes()))
    assert_only_the_middle_fails(acc, stored, f"{path}: chunk (2, 0) is damaged")


def test_a_chunk_of_a_vast_size_is_not_read(acc, tmp_path):
    stored, path = kit.write_zarr(tmp_path, ITEMS, CHUNKS), tmp_path / "c/1/0"
    os.truncate(path, 1 << 40)
    assert_only_the_middle_fails(acc, stored, f"{path}: chunk (1, 0) is damaged")


def test_a_chunk_that_h5py_cannot_decode(acc, tmp_path):
    dataset = harm_hdf5(path := tmp_path / "a.h5", "bzip2", with_its_end_zeroed)
    assert_only_the_middle_fails(acc, dataset, f"{path}: chunk (1, 0) of /data cannot be decoded")


def test_a_chunk_that_zarr_cannot_decode(acc, tmp_path):
    stored = kit.write_zarr(tmp_path, ITEMS, CHUNKS, blosc={"cname": "blosclz"})
    (path := tmp_path / "c/1/0").write_bytes(b"not Blosc, though long enough")
    assert_only_the_middle_fails(acc, stored, f"{path}: chunk (1, 0) cannot be decoded")


@pytest.mark.parametrize("length", [0, 3, 9, 40, 200])
def test_a_cut_npy_file_is_refused_at_once(tmp_path, length):
    np.save(path := tmp_path / "a.npy", ITEMS)
    os.truncate(path, length)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: (not a|cut short)"):
        arrays.open(path)


def test_the_kernels_stay_in_bounds_under_address_sanitizer():
    kit.need_hdf5()
    pytest.importorskip("lz4")
    assert run_sanitized("tests.arrays.fuzz", "address,undefined").stdout == "in bounds\n"

"""Files that others wrote."""

import shutil

import numpy as np
import pytest

from tests.arrays import kit
from vppacc import arrays


def test_a_detectors_frame(acc, data):
    h5py, _ = kit.need_hdf5()
    dataset = h5py.File(data / "arrays/bitshuffle.h5")["entry/data/data"]
    array, expected = arrays.open(dataset), dataset[...]
    (block,) = array.iter_blocks()
    kit.assert_same(frames := kit.read(acc, block), expected)
    assert frames[frames != 2**32 - 1].sum() == 168_427_642
    if acc.device.kind != "cpu":
        assert acc.stats().bytes_to_device == pytest.approx(
            dataset.id.get_storage_size(), rel=0.001
        )
    for index in np.s_[0, 1000:1030, 7::3], np.s_[0, -1], np.s_[[0, 0], :9]:
        kit.assert_same(kit.read(acc, array[index]), expected[index])
    *_, tile = array.iter_blocks((1, 2100, 1500), halo=2)
    kit.assert_same(kit.read(acc, tile), expected[:, 2098:, 1498:])


def test_an_image_in_zarr_2(acc, data, tmp_path):
    zarr = pytest.importorskip("zarr")
    shutil.unpack_archive(data / "arrays/blosc.zarr.zip", tmp_path)
    stored = zarr.open_array(tmp_path, mode="r")
    array, expected = arrays.open(stored), stored[...]
    assert array.decoded_on_device
    kit.assert_same(kit.read(acc, *array.iter_blocks()), expected)
    kit.assert_same(kit.read(acc, array[90:310:7, -1:150:-1, 1]), expected[90:310:7, -1:150:-1, 1])
    *_, tile = array.iter_blocks((300, 450), halo=5)
    kit.assert_same(kit.read(acc, tile), expected[295:, 445:])

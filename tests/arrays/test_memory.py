"""A block counts against `memory_limit` with about what it really holds."""

import tracemalloc

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from vppacc import arrays

SHAPE = 24, 384, 384
LAYOUTS = {
    "slabs through thick chunks": ((12, 192, 192), 6, 1),
    "frames": ((1, 384, 384), 6, 1),
    "cubes": ((12, 192, 192), (12, 192, 192), 2),
    "whole chunks": ((1, 384, 384), 8, 0),
}
WRITERS = {"HDF5": kit.write_hdf5, "Zarr": kit.write_zarr}


@pytest.fixture
def allocated(device, monkeypatch):
    """The bytes that are in use on the device after each allocation there, and for each block."""
    readings, stats = [], vpp.get_device(device).memory_stats

    def noting(method):
        def call(*arguments, **options):
            result = method(*arguments, **options)
            readings.append(stats().in_use_bytes - before)
            return result

        return call

    before = stats().in_use_bytes
    monkeypatch.setattr(vpp.Device, "allocate", noting(vpp.Device.allocate))
    monkeypatch.setattr(arrays.Block, "unpack", noting(arrays.Block.unpack))
    return readings


@pytest.mark.parametrize("device", ["cpu", "emu"], indirect=True)
@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_is_charged_what_it_holds(device, write, layout, allocated, tmp_path):
    chunks, tile, halo = LAYOUTS[layout]
    items = np.broadcast_to(kit.values(SHAPE[1:], "u8", noise=0), SHAPE)
    source, out = WRITERS[write](tmp_path / "a", items, chunks), np.zeros(SHAPE[:3], bool)
    with kit.Apply(device, depth=1) as acc:
        arrays.map_blocks(acc, source, out, tile, halo=halo, function=lambda block: block > 0)
        charged = acc.stats().peak_bytes
    assert np.array_equal(out, items > 0)
    held = max(allocated)
    assert held / 1.25 <= charged <= 1.5 * held  # sizes are rounded up by at most a quarter


@pytest.mark.parametrize("index", [np.s_[:4, :4], np.s_[[0, 5, 6], 1::999_983], np.s_[3, 3]])
def test_a_vast_chunk_that_was_never_written_is_not_made(acc, tmp_path, index):
    shape, zarr = (500, 2_000_000), pytest.importorskip("zarr")
    array = arrays.open(
        zarr.create_array(tmp_path, shape=shape, chunks=shape, dtype=">u2", fill_value=7)
    )
    tracemalloc.start()
    try:
        found, (_, peak) = kit.read(acc, array[index]), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    kit.assert_same(found, np.broadcast_to(np.uint16(7), shape)[index])
    assert peak < 64 << 20

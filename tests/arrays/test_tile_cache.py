"""Blocks that would read the same chunks share them, and are right however they are submitted."""

import gc
import itertools
import math
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Apply
from tests.arrays.test_blocks import Vast
from tests.runtime.kit import PATIENCE_S
from vppacc import arrays
from vppacc.arrays._changes import Watch
from vppacc.arrays._tiles import cache as tile_cache
from vppacc.arrays._tiles import cells as cells_module

ITEMS = np.arange(24**3, dtype="i4").reshape(24, 24, 24)
CHUNKS = 4, 4, 4


class Counted:
    """An array in chunks, which counts the reads of each."""

    def __init__(self, items=ITEMS, chunks=CHUNKS, on_read=lambda chunks: None):
        self.items, self.shape, self.dtype, self.chunks = items, items.shape, items.dtype, chunks
        self.reads = np.zeros([-(-n // c) for n, c in zip(self.shape, chunks, strict=True)], int)
        self.on_read = on_read

    def __getitem__(self, key):
        sizes = zip(key, self.chunks, strict=True)
        chunks = tuple(slice(s.start // size, -(-s.stop // size)) for s, size in sizes)
        self.reads[chunks] += 1
        self.on_read(chunks)
        return self.items[key]


def as_if_read_only():
    """Without a halo, `iter_blocks` would share no chunks of an array of an unknown class."""
    return mock.patch.object(Watch, "misses_writes", False)


def widened(block):
    axes = zip(block.slices, block.inner, block.shape, strict=True)
    return tuple(slice(s.start - i.start, s.start - i.start + length) for s, i, length in axes)


def assert_right(acc, blocks, items=ITEMS):
    blocks, again = itertools.tee(blocks)
    for result, block in zip(acc.map(blocks), again, strict=True):
        assert np.array_equal(kit.as_array(result), items[widened(block)])


def stencil(items):
    total = items * 2
    for axis in range(items.ndim):
        source, target = items.swapaxes(0, axis), total.swapaxes(0, axis)
        target[1:] += source[:-1]
        target[:-1] -= source[1:] * 3
    return total


def planned_reads(array, blocks, limit=None):
    """How often a chunk would be read, and the cache's size. Nothing is read."""
    touched, sizes = [], [0]

    def plan(selection, unpacker):
        touched.append(selection.count_chunks(array.chunks))
        return original(selection, unpacker)

    original, array._source.plan = array._source.plan, plan
    for block in blocks:
        (block := block.for_one_call()).note_destination([], limit)
        assert block.nbytes == math.prod(block.shape) * block.dtype.itemsize
        sizes.append(getattr(block.shared_cache, "nbytes", 0))
    count = math.prod(-(-n // c) for n, c in zip(array.shape, array.chunks, strict=True))
    return sum(touched) / count, max(sizes)


@pytest.fixture
def cells(monkeypatch):
    """Those that are alive, without the garbage collector's help."""
    alive, make = weakref.WeakSet(), cells_module.Cell.__init__
    monkeypatch.setattr(
        cells_module.Cell, "__init__", lambda cell, *a: alive.add(cell) or make(cell, *a)
    )
    gc.disable()
    yield alive
    gc.enable()


def tilings(most):
    """For each axis its length, and those of a chunk, a tile and the halo."""
    axis = st.tuples(st.integers(1, most), st.integers(1, 6), st.integers(1, 7), st.integers(0, 4))
    return st.lists(axis, min_size=1, max_size=3).map(lambda axes: [*zip(*axes, strict=True)])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@settings(max_examples=40)
@given(tilings(9), st.sampled_from([200, 1000, 1 << 30]), st.integers(0, 3))
def test_blocks_cover_the_array_and_are_right_in_any_order(acc, tiling, room, seed):
    shape, chunks, tile, halo = tiling
    items, chance = np.arange(math.prod(shape), dtype="i2").reshape(shape), random.Random(seed)
    with mock.patch.object(tile_cache, "LARGEST_BYTES", room):
        blocks = [*arrays.open(Counted(items, chunks)).iter_blocks(tile, halo=halo)]
        covered = np.zeros(shape, int)
        for block in blocks:
            covered[block.slices] += 1
        assert (covered == 1).all()
        if seed:  # some are skipped, some come twice, and some come early
            blocks = [block for block in blocks for _ in range(chance.choice([0, 1, 1, 1, 2]))]
            blocks = [b for _, b in sorted(enumerate(blocks), key=lambda p: chance.gauss(p[0], 1))]
        assert_right(acc, blocks, items)


@settings(max_examples=100)
@given(tilings(30))
def test_the_size_that_is_charged_suffices_to_read_each_chunk_once(tiling):
    shape, chunks, tile, halo = tiling
    array = arrays.open(Vast(shape, "u1", chunks))
    with as_if_read_only():
        reads, nbytes = planned_reads(array, array.iter_blocks(tile, halo=halo))
    assert reads == 1 if nbytes else reads <= 1.5


@pytest.mark.parametrize(
    ("shape", "tile", "limit", "most_reads", "most_mib"),
    [
        ((2048, 4096, 4096), None, None, 1.5, 640),
        ((512, 4096, 4096), (1, 1, 64, 256, 256), None, 1.5, 640),
        ((2048, 1024, 1024), None, None, 1, 256),
        ((512, 4096, 4096), None, 512 << 20, 4.5, 256),
    ],
)
def test_a_large_volume_is_read_seldom_with_a_small_cache(shape, tile, limit, most_reads, most_mib):
    array = arrays.open(Vast((1, 1, *shape), "u2", (1, 1, 64, 256, 256)))
    reads, nbytes = planned_reads(array, array.iter_blocks(tile, halo=4), limit)
    assert reads <= most_reads and 0 < nbytes <= most_mib << 20


@pytest.mark.parametrize(
    ("shape", "tile", "halo", "is_in_c_order"),
    [
        ((512, 1024, 1024), None, 4, True),
        ((512, 4096, 4096), (32, 512, 512), 0, True),
        ((512, 4096, 4096), 4, 4, True),
        ((512, 4096, 4096), None, 4, False),
    ],
)
def test_only_tiles_with_a_halo_and_a_large_layer_come_in_bands(shape, tile, halo, is_in_c_order):
    blocks = arrays.open(Vast(shape, "u2", (64, 256, 256))).iter_blocks(tile, halo=halo)
    corners = [[axis.start for axis in block.slices] for block in blocks]
    assert (corners == sorted(corners)) == is_in_c_order


@pytest.mark.parametrize("depth", [1, None])
@pytest.mark.parametrize(("tile", "halo"), [((8, 4, 12), 1), (1, 0), ((5, 7, 11), 2)])
@as_if_read_only()
def test_each_chunk_is_read_once_and_then_let_go(device, depth, tile, halo, cells):
    with kit.Bytes(device, depth=depth) as acc:
        blocks = [*arrays.open(source := Counted()).iter_blocks(tile, halo=halo)]
        for passes in 1, 2:
            assert_right(acc, blocks)
            assert (source.reads == passes).all() and not cells


WRITERS = {
    "Zarr with LZ4": kit.write_zarr,
    "shards": lambda *given: kit.write_zarr(*given, compressors="auto", shards=(8, 8, 8)),
    "Fortran's order": lambda *given: kit.write_zarr(*given, version=2, order="F"),
    "HDF5 with gzip": lambda *given: kit.write_hdf5(*given, "gzip"),
    "HDF5 by its library": lambda *given: kit.write_hdf5(*given, "lzf"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_so_it_is_on_every_route(device, writer, tmp_path):
    items = ITEMS[:12, :13, :14].astype(">i4")
    array = arrays.open(WRITERS[writer](tmp_path / "a", items, CHUNKS))
    with mock.patch.object(array._source, "plan", wraps=array._source.plan) as plan:
        with Apply(device) as acc:
            arrays.map_blocks(acc, array, tmp_path / "b.npy", CHUNKS, halo=1, function=stencil)
        assert sum(call.args[0].count_chunks(CHUNKS) for call in plan.call_args_list) == 3 * 4 * 4
    kit.assert_same(np.load(tmp_path / "b.npy"), stencil(items))


def test_frames_with_a_halo_in_their_plane_still_cross_the_link_compressed(tmp_path):
    items = np.ones((8, 64, 64), "i4")
    array = arrays.open(kit.write_hdf5(tmp_path / "a.h5", items, (1, 64, 64)))
    with kit.Bytes("emu") as acc:
        assert_right(acc, array.iter_blocks(2, halo=(0, 2, 2)), items)
    assert acc.stats().bytes_to_device < items.nbytes / 4


@pytest.mark.parametrize(("limit", "most_reads"), [(60_000, 1), (15_000, 2.5), (2000, 19)])
def test_the_cache_is_inside_the_memory_limit(device, limit, most_reads, tmp_path):
    source, path = Counted(), tmp_path / "a.npy"
    with Apply(device, memory_limit=limit, depth=1) as acc:
        arrays.map_blocks(acc, source, path, CHUNKS, halo=1, function=stencil)
    kit.assert_same(np.load(path), stencil(ITEMS))
    assert source.reads.mean() <= most_reads
    block_and_result = 2 * 4 * 6**3
    assert block_and_result + (limit > 2000) * limit // 4 <= acc.stats().peak_bytes <= limit


def test_the_cells_that_are_alive_stay_within_what_is_charged(cells):
    held = []
    with Apply("cpu", memory_limit=15_000, depth=1) as acc:
        blocks = (
            b for n, b in enumerate(arrays.open(Counted()).iter_blocks(CHUNKS, halo=1)) if n % 7
        )
        list(acc.map(blocks, function=lambda _: held.append(sum(cell.nbytes for cell in cells))))
    assert 0 < max(held) <= acc.stats().peak_bytes - 4 * 6**3 <= 7500


def test_a_job_whose_results_need_all_of_the_limit_still_runs(device):
    out, nbytes = np.zeros((*ITEMS.shape, 8), "i4"), 9 * 4 * 6**3
    with Apply(device, memory_limit=nbytes) as acc:
        function = lambda block: stencil(block)[..., None].repeat(8, 3)  # noqa: E731
        arrays.map_blocks(acc, Counted(), out, CHUNKS, halo=1, function=function)
    assert np.array_equal(out[..., 7], stencil(ITEMS)) and acc.stats().peak_bytes <= nbytes


def test_blocks_read_the_cells_of_earlier_ones_that_were_cancelled():
    may_go_on, source = threading.Event(), Counted()
    blocks = [*arrays.open(source).iter_blocks((8, 8, 8), halo=1)]
    with Apply("cpu", ncu=1, depth=1) as acc:
        acc.submit(None, lambda _: may_go_on.wait(PATIENCE_S))
        futures = [acc.submit(block, np.copy) for block in blocks]
        assert all(future.cancel() for future in futures[::2])
        may_go_on.set()
        for block, future in zip(blocks[1::2], futures[1::2], strict=True):
            assert np.array_equal(future.result(), ITEMS[widened(block)])
    assert source.reads.max() == 1


def test_only_the_blocks_that_need_a_bad_chunk_fail(acc):
    def on_read(chunks):
        if all(axis.start <= 1 < axis.stop for axis in chunks):
            raise OSError("the disk is gone")

    blocks = [*arrays.open(Counted(on_read=on_read)).iter_blocks((8, 8, 8), halo=(1, 1, 0))]
    blocks += arrays.open(Counted(on_read=on_read)).iter_blocks((7, 7, 7), halo=1)
    for block, future in [(block, acc.submit(block)) for block in blocks]:
        if all(axis.start < 8 for axis in widened(block)):
            assert "disk is gone" in str(future.exception())
        else:
            assert np.array_equal(kit.as_array(future.result()), ITEMS[widened(block)])


def test_a_job_that_ends_early_keeps_no_cells(cells):
    array = arrays.open(Counted())
    with Apply("cpu") as acc:
        with pytest.raises(ValueError, match="Keep the length") as kept:
            arrays.map_blocks(acc, array, ITEMS.copy(), CHUNKS, halo=1, function=np.ravel)
        for block in array.iter_blocks(CHUNKS, halo=1):
            assert acc.submit(block, len).result() == 5 and cells
            break
    assert kept.traceback and not cells


def test_several_threads_and_accelerators_may_take_the_same_blocks(acc):
    blocks = [*arrays.open(Counted()).iter_blocks((4, 8, 8), halo=2)]
    with kit.Bytes("emu", memory_limit=30_000) as other, ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_right, [acc, other, other], [blocks, blocks[::2], blocks[1::2]]))


def test_a_pickled_block_takes_no_cells_along(acc, tmp_path):
    array = arrays.open(kit.write_zarr(tmp_path, ITEMS, (12, 12, 12)))
    first, second, *_ = array.iter_blocks(2, halo=1)
    size = len(pickle.dumps(second))
    assert_right(acc, [first])
    data = pickle.dumps(second)
    assert len(data) < size + 100
    assert_right(acc, [pickle.loads(data), second])


def test_a_loop_that_holds_h5pys_lock_reads_its_cells_itself(acc, tmp_path, no_old_garbage):
    file = kit.write_hdf5(tmp_path / "a.h5", ITEMS, CHUNKS, "lzf").file
    for _, dataset in file.items():
        assert_right(acc, arrays.open(dataset).iter_blocks((8, 8, 8), halo=1))


def test_netcdf_is_read_only_by_the_thread_that_submits(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        variable = file.createVariable("a", "i4", [file.createDimension("x", 24).name] * 3)
        readers = set()
        source = Counted(variable, on_read=lambda _: readers.add(threading.current_thread()))
        variable[...] = ITEMS
        with kit.Bytes("cpu", memory_limit=60_000) as acc:
            blocks = arrays.open(source).iter_blocks((8, 8, 8), halo=1)
            assert_right(acc, itertools.islice(blocks, 9))
            assert source.reads.max() == 1
            acc.submit(np.zeros(60_000, "u1")).result()  # to which the cache gives way
            assert_right(acc, blocks)
    assert readers == {threading.current_thread()}


def test_a_limit_that_no_block_fits_is_still_an_error():
    with kit.Bytes("cpu", memory_limit=400) as acc, pytest.raises(vpp.OutOfMemory, match="tiles"):
        assert_right(acc, arrays.open(Counted()).iter_blocks(CHUNKS, halo=1))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("halo", [0, 1, 3])
@pytest.mark.parametrize("crop", [np.s_[1:, 2:, 3:], np.s_[21:0:-1, 3::2, 5], np.s_[2:, None]])
@as_if_read_only()
def test_a_view_that_begins_within_a_chunk_reads_each_once(acc, crop, halo):
    source = Counted()
    view = arrays.open(arrays.open(arrays.open(source)[1:])[crop])
    assert_right(acc, view.iter_blocks(view.chunks, halo=halo), ITEMS[1:][crop])
    assert source.reads.max() == 1


@pytest.mark.parametrize("kind", ["Zarr", "HDF5", "unknown"])
def test_a_loop_gets_the_rows_that_it_has_written_ahead(acc, tmp_path, kind):
    items = ITEMS[:8].copy()
    if kind == "Zarr":
        source = items = pytest.importorskip("zarr").create_array({}, data=items, chunks=CHUNKS)
    elif kind == "HDF5":
        kit.write_hdf5(tmp_path / "a", items, CHUNKS, "gzip").file.close()
        source = items = kit.need_hdf5()[0].File(tmp_path / "a", "r+")["data"]
    else:
        source = Counted(items)
    for row, block in enumerate(arrays.open(source).iter_blocks(1)):
        found = kit.read(acc, block)[0]
        if row < 7:
            items[row + 1] += found
    kit.assert_same(items[...], ITEMS[:8].cumsum(0, ITEMS.dtype))

"""Opening, indexing and cutting an array, whatever its format."""

import math
import os
import resource
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from tests.support import run_python
from vppacc import arrays

ITEMS = np.arange(60, dtype=np.int32).reshape(5, 4, 3)


class Vast:
    """An array of any size, which is never read."""

    def __init__(self, shape, dtype, chunks=None):
        self.shape, self.dtype, self.chunks = shape, dtype, chunks

    def __getitem__(self, key):
        raise AssertionError


def test_what_an_array_says_of_itself(tmp_path):
    np.save(path := tmp_path / "a.npy", ITEMS.astype(">i4"))
    array = arrays.open(os.fsencode(path))
    assert (array.shape, array.dtype, len(array), array.chunks) == ((5, 4, 3), np.int32, 5, None)
    assert not array.decoded_on_device and "not compressed" in array.why_not_on_device
    assert array.why_not_on_device in repr(array)
    assert arrays.open(array) is array


@pytest.mark.parametrize(
    "index",
    [np.uint8(4), np.array(1), np.array([4, 0], "u8"), range(3), [], ITEMS[:, 0, 0] > 20, ()],
    ids=repr,
)
def test_indices_of_other_types(acc, index):
    kit.assert_same(kit.read(acc, arrays.open(ITEMS)[index]), ITEMS[index])


@pytest.mark.parametrize(
    "index",
    [5, -6, 2**70, [0, 5], (0, 0, 0, 0), (..., ...), 1.0, "x", True, [[0]], [True], (0, [1])],
    ids=repr,
)
def test_a_wrong_index_is_refused_at_once(index):
    with pytest.raises(IndexError):
        arrays.open(ITEMS)[index]


@pytest.mark.parametrize(
    ("shape", "chunks", "rows"),
    [
        ((10**6, 1 << 16), None, 124),
        ((10**6, 1 << 16), (50, 64), 100),
        ((10**6, 1 << 16), (256, 64), 256),
        ((10**6, 1 << 16), (400, 64), 124),
        ((10**6, 1 << 16), (1000, 64), 124),
        ((9, 1 << 26), None, 1),
        ((10**15,), None, 31 << 18),
    ],
)
def test_default_blocks_are_about_32_mib_of_rows_in_whole_chunks_that_fit(shape, chunks, rows):
    block = next(arrays.open(Vast(shape, "f4", chunks)).iter_blocks())
    assert block.shape == (rows, *shape[1:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "chunks", "halo", "tile"),
    [
        ((1, 1, 2048, 4096, 4096), (1, 1, 64, 256, 256), 0, (1, 1, 64, 256, 768)),
        ((1, 1, 2048, 4096, 4096), (1, 1, 64, 256, 256), 4, (1, 1, 64, 256, 768)),
        ((999, 1024, 1024), (64, 256, 256), 4, (64, 256, 768)),
        ((999, 1024, 1024), (64, 256, 256), (4, 0, 0), (16, 1024, 1024)),
        ((10**6, 1 << 17), (2000, 64), 0, (2000, 8064)),
        ((999, 4096, 4096), (32, 32, 32), 0, (32, 96, 4096)),
        ((999, 4096, 4096), (1, 512, 512), (8, 0, 0), (43, 512, 512)),
        ((3, 1 << 20, 1 << 10), None, 0, (1, 31 << 9, 1 << 10)),
        ((9, 1 << 40), None, 0, (1, 31 << 19)),
        ((4, 1 << 30), (2, 1 << 29), 0, (2, 1 << 29)),
    ],
)
def test_where_a_row_of_chunks_does_not_fit_they_are_tiles(shape, chunks, halo, tile):
    block = next(arrays.open(Vast(shape, "u2", chunks)).iter_blocks(halo=halo))
    assert tuple(axis.stop for axis in block.slices) == tile


def test_default_tiles_are_whole_shards_if_those_fit(tmp_path):
    zarr = pytest.importorskip("zarr")
    options = {"shape": (4096,) * 3, "dtype": "u2", "chunks": (32,) * 3, "shards": (128,) * 3}
    block = next(arrays.open(zarr.create_array(tmp_path, **options)).iter_blocks())
    assert block.shape == (128, 128, 896)


LENGTHS = st.integers(0, 14).map(lambda bits: 1 << bits) | st.integers(1, 5000)


@settings(max_examples=500)
@given(st.lists(st.tuples(LENGTHS, LENGTHS, st.integers(0, 8)), min_size=1, max_size=4), st.data())
def test_no_default_block_passes_256_mib_unless_a_chunk_does(axes, data):
    shape, chunks, halo = zip(*axes, strict=True)
    chunks = data.draw(st.sampled_from([chunks, None]))
    tile = next(arrays.open(Vast(shape, "f4", chunks)).iter_blocks(halo=halo)).slices
    widest = [min(n, axis.stop + 2 * h) for n, axis, h in zip(shape, tile, halo, strict=True)]
    chunk_bytes = 4 * math.prod(map(min, chunks or (), shape))
    assert 4 * math.prod(widest) <= 256 << 20 or chunk_bytes > 256 << 20


@pytest.mark.parametrize("chunks", [None, (1, 256, 256), (16, 16, 16), (64, 64, 64)])
@pytest.mark.parametrize("halo", [1, 8, 32])
def test_a_default_tile_is_not_mostly_halo(chunks, halo):
    tile = next(arrays.open(Vast((10**5,) * 3, "f4", chunks)).iter_blocks(halo=halo)).slices
    assert math.prod(1 + 2 * halo / axis.stop for axis in tile) <= 2


def test_blocks_are_made_lazily():
    assert next(arrays.open(Vast((10**15, 10**15), "u1")).iter_blocks((1, 1))).shape == (1, 1)


def test_a_tile_may_leave_axes_whole():
    blocks = arrays.open(ITEMS).iter_blocks((None, 3), halo=1)
    assert [block.shape for block in blocks] == [(5, 4, 3), (5, 2, 3)]


@pytest.mark.parametrize(
    ("shape", "halo", "error"),
    [
        (0, 0, ValueError),
        ((1, 1, 1, 1), 0, ValueError),
        (1.5, 0, TypeError),
        (1, -1, ValueError),
        (1, (1, 1), ValueError),
        (1, None, TypeError),
    ],
)
def test_wrong_sizes_are_refused_at_the_call(shape, halo, error):
    with pytest.raises(error, match=r"^(shape|halo) "):
        arrays.open(ITEMS).iter_blocks(shape, halo=halo)


def test_a_row_that_cannot_fit_suggests_tiles(acc, tmp_path):
    with pytest.raises(vpp.OutOfMemory, match="tiles"):
        list(acc.map(arrays.open(Vast((2, 1 << 44), "u1")).iter_blocks(1)))
    dataset = kit.write_hdf5(tmp_path / "a.h5", np.zeros((2, 50_000), "u4"), (1, 1000))
    with kit.Bytes(acc.device, memory_limit=100_000) as limited:
        with pytest.raises(vpp.OutOfMemory, match=r"memory_limit.*tiles"):
            list(limited.map(arrays.open(dataset).iter_blocks()))
        assert len(list(limited.map(arrays.open(dataset).iter_blocks((1, 10_000))))) == 10


@pytest.mark.parametrize("device", ["cpu", "emu"], indirect=True)
def test_so_does_one_that_is_too_large_only_when_it_is_decoded(acc, tmp_path):
    h5py, plugin = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (1, 1 << 42), "u1", chunks=(1, 1 << 31), **plugin.Bitshuffle())
    with pytest.raises(vpp.OutOfMemory, match="tiles"):
        list(acc.map(arrays.open(h5py.File(tmp_path / "a.h5")["data"]).iter_blocks(1)))


def test_blocks_suit_prefetch_and_compute(acc, tmp_path):
    array = arrays.open(kit.write_hdf5(tmp_path / "a.h5", ITEMS, (2, 4, 3)))
    batches = list(vpp.prefetch(({"x": block} for block in array.iter_blocks(2)), acc.device))
    batches[0]["x"] += 0  # a result is the caller's to write
    assert [row for batch in batches for row in batch["x"].tolist()] == ITEMS.tolist()

    jobs = []
    acc.send_each(array.iter_blocks(2), lambda block: jobs.append(acc.compute(block)))
    acc.receive_all()
    acc.join()
    kit.assert_same(np.concatenate([kit.as_array(job.result()) for job in jobs]), ITEMS)


def test_a_block_may_be_submitted_many_times_at_once(acc, tmp_path):
    block = arrays.open(kit.write_zarr(tmp_path, ITEMS, (2, 3, 3)))[1:4]
    for result in acc.map([block] * 12):
        kit.assert_same(kit.as_array(result), ITEMS[1:4])


@pytest.mark.parametrize("device", ["cpu", "emu"], indirect=True)
def test_a_block_is_read_only_by_every_route(device, tmp_path):
    class Writes(vpp.VPP_ACC):
        def kernel(self, block):
            block += 1

    with Writes(device) as acc:
        for source in ITEMS, kit.write_zarr(tmp_path, ITEMS, (2, 3, 3)):
            with pytest.raises(ValueError, match="read-only"):
                acc.submit(arrays.open(source)[::-1]).result()


def test_what_is_no_array_is_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([None]))
    np.savez(tmp_path / "a.npz", ITEMS)
    os.mkfifo(tmp_path / "pipe")
    for source in [1, 2], np.ma.array([1]), np.array([None]), tmp_path / "objects.npy":
        with pytest.raises(TypeError):
            arrays.open(source)
    for name in "a.npz", "pipe", "":
        with pytest.raises(ValueError, match=r"not a \.npy, HDF5 or netCDF-4 file"):
            arrays.open(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        arrays.open(tmp_path / "absent.npy")


def test_a_source_that_breaks_its_promise_is_refused(acc):
    class Shrunk(Vast):
        def __getitem__(self, key):
            return np.ones(1)

    with pytest.raises(ValueError, match="open it again"):
        kit.read(acc, arrays.open(Shrunk((5,), "f8"))[:])


def test_an_unknown_library_is_used_by_one_thread_at_a_time(device):
    users = threading.BoundedSemaphore(1)

    class Fragile(Vast):
        def __getitem__(self, key):
            assert users.acquire(blocking=False)
            time.sleep(0.002)
            users.release()
            return np.ones(1)

        def __setitem__(self, key, value):
            written.append(self[key])

    class Same(vpp.VPP_ACC):
        kernel = staticmethod(lambda block: block)

    written = []
    with Same(device) as acc:
        arrays.map_blocks(acc, Fragile((30,), "f8"), Fragile((30,), "f8"), 1)
    assert len(written) == 30


def test_slices_that_are_scaled_and_masked_as_netcdfs_are(acc):
    class Packed(Vast):
        scale_factor = 0.5

        def __getitem__(self, key):
            return np.ma.masked_equal([1, 2, -1], -1)[key] * self.scale_factor

    array = arrays.open(Packed((3,), "i2"))
    assert kit.read(acc, array[:2]).tolist() == [0.5, 1]
    with pytest.raises(TypeError, match="masked items"):
        kit.read(acc, array[:])


def test_a_tensor_is_an_array_too(acc):
    torch = pytest.importorskip("torch")
    kit.assert_same(
        kit.read(acc, arrays.open(torch.tensor(ITEMS))[[3, 1], ::2]), ITEMS[[3, 1], ::2]
    )


def test_open_arrays_hold_no_descriptors(tmp_path):
    np.save(path := tmp_path / "a.npy", ITEMS)
    program = (
        f"from vppacc import arrays; print(len([arrays.open({str(path)!r}) for _ in [0] * 99]))"
    )

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

    assert run_python("-c", program, stand_in=False, preexec_fn=limit).stdout == "99\n"


def test_h5py_and_zarr_are_not_imported_for_other_arrays():
    program = "import sys, numpy; from vppacc import arrays; arrays.open(numpy.ones(1))\n"
    program += "print({'h5py', 'zarr', 'tqdm'} & set(sys.modules))"
    assert run_python("-c", program, stand_in=False).stdout == "set()\n"


@pytest.mark.parametrize("dtype", ["m8[s]", "M8[D]", "g", "S3", "u1,f4", "V0"])
def test_an_empty_block_may_have_a_dtype_that_cupy_cannot_allocate(acc, dtype):
    items = np.zeros((3, 2), dtype)
    kit.assert_same(kit.read(acc, arrays.open(items)[:0]), items[:0])


@pytest.mark.parametrize(
    ("index", "excess"),
    [(np.s_[:], "machine's memory"), (np.s_[::999, ::999], "limit is 4,194,304")],
)
def test_a_block_that_cannot_work_is_refused_before_its_chunks_are_sought(
    acc, tmp_path, index, excess
):
    h5py, plugin = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (10**7, 10**7), "u1", chunks=(99, 99), **plugin.Bitshuffle())
    with pytest.raises(vpp.OutOfMemory, match=f"{excess}.*tiles"):
        kit.read(acc, arrays.open(h5py.File(tmp_path / "a.h5")["data"])[index])


@pytest.mark.parametrize(
    ("shape", "chunks"), [((4, 4), (2, 0)), ((4,), (-1,)), ((-4,), None), ((2**64,), None)]
)
def test_sizes_that_make_no_sense_are_refused_at_once(shape, chunks):
    with pytest.raises(ValueError, match="metadata is damaged"):
        arrays.open(Vast(shape, "u1", chunks))


def test_but_an_array_with_no_items_may_have_chunks_with_none():
    assert not list(arrays.open(Vast((0, 4), "u1", (0, 4))).iter_blocks())

"""Zarr arrays and HDF5 datasets as `out`: what is written, how often, and who can read it."""

import collections
import ctypes
import json
import os
import resource
import signal

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Call
from tests.arrays.test_jobs import halved, same
from vppacc import arrays
from vppacc._files import atomic_folder
from vppacc.arrays._outputs import choosing, leftovers
from vppacc.arrays._tiles.defaults import Wishes
from vppacc.arrays._tiles.layout import Layout
from vppacc.arrays._tiles.tiling import Tiling
from vppacc.arrays._zarr import writing

zarr, numcodecs = pytest.importorskip("zarr"), pytest.importorskip("numcodecs")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

ITEMS = kit.values((23, 50), "u2")
ZSTD = {"name": "zstd", "configuration": {"level": 0, "checksum": False}}


ZARR_OPTIONS = {
    "blosc": {},
    "version 2, Fortran's order": {"version": 2, "order": "F"},
    "version 2, a filter of its own": {"version": 2, "filters": [numcodecs.Delta("u2")]},
    "blosclz": {"blosc": {"cname": "blosclz"}, "shards": (8, 40)},
    "zstd in shards": {"compressors": ZSTD, "shards": (16, 40), "fill_value": 7},
    "the index first": {"shards": {"shape": (16, 40), "index_location": "start"}},
    "gzip, a checksum": {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},
    "transposed": {"filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
    "big-endian": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "plain, with dots": {"compressors": None, "chunk_key_encoding": {"name": "v2"}},
}


def by_tensorstore(path, driver="zarr3"):
    spec = {"driver": driver, "kvstore": f"file://{path}/"}
    return pytest.importorskip("tensorstore").open(spec).result().read().result()


@pytest.mark.parametrize("shape", [None, (8, 20), (5, 33)])
@pytest.mark.parametrize("name", ZARR_OPTIONS)
def test_others_read_a_zarr_array(run, tmp_path, name, shape):
    out = kit.write_zarr(tmp_path, ~ITEMS, (8, 20), **ZARR_OPTIONS[name])
    run(same, ITEMS, out, shape)
    kit.assert_same(kit.read_zarr(tmp_path), ITEMS)
    assert not [name for name in kit.files_in(tmp_path) if name.endswith(writing.TEMPORARY)]
    if "filter" not in name:
        kit.assert_same(by_tensorstore(tmp_path, "zarr" if "2" in name else "zarr3"), ITEMS)


@pytest.mark.parametrize("shape", [None, (5, 33)])
@pytest.mark.parametrize("codec", kit.HDF5_ON_DEVICE + kit.HDF5_ON_HOST + kit.HDF5_BY_LIBRARY)
def test_h5py_reads_a_dataset(run, tmp_path, codec, shape):
    h5py, _ = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (8, 20), "maxshape": (30, None), "fillvalue": 7}
        out = file.create_dataset("data", data=~ITEMS, **options, **kit.hdf5_filter(codec))
        run(same, ITEMS, out, shape)
        kit.assert_same(out[...], ITEMS)
        out.resize((30, 60))
    with h5py.File(tmp_path / "a.h5") as file:
        kit.assert_same(file["data"][...], np.pad(ITEMS, [(0, 7), (0, 10)], constant_values=7))


@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", "f2", "c16", "S3", "u1,<f8"])
def test_any_dtype_is_written(on_cpu, tmp_path, dtype):
    h5py, items = kit.need_hdf5()[0], kit.values((9, 7), dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", items.shape, dtype, chunks=(2, 3), compression="gzip")
        on_cpu(lambda block: (block, block), items, (dataset, tmp_path / "a.zarr"), 3)
        kit.assert_same(dataset[...].astype(items.dtype.newbyteorder("=")), items)
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), items)


def test_a_dtype_that_zarr_lacks_is_refused(on_cpu, tmp_path):
    for dtype in pytest.importorskip("ml_dtypes").bfloat16, np.longdouble:
        with pytest.raises(TypeError, match="Zarr cannot store"):
            on_cpu(same, ITEMS.astype(dtype), tmp_path / "a.zarr")
    assert not os.listdir(tmp_path)


def test_chunks_at_the_edge_stay_unfiltered_where_hdf5_is_told_so(on_cpu, tmp_path):
    h5py, _ = kit.need_hdf5()
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((8, 20)), properties.set_deflate(1)
    ctypes.PyDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(ITEMS.shape)
        out = h5py.Dataset(h5py.h5d.create(file.id, b"a", h5py.h5t.STD_U16LE, space, properties))
        on_cpu(same, ITEMS, out)
    with h5py.File(tmp_path / "a.h5") as file:
        kit.assert_same(file["a"][...], ITEMS)


def test_a_chunk_does_not_inherit_the_skipped_filters_of_one_as_large(tmp_path):
    h5py, _ = kit.need_hdf5()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        out = file.create_dataset("a", (40,), "u1", chunks=(40,), compression="gzip")
        out.id.write_direct_chunk((0,), bytes(40), filter_mask=1)
        choosing.target_for(out, None)._sink.write(np.array([[0]]), [np.ones(40, "u1")])
        assert out.id.read_direct_chunk((0,)) == (0, b"\1" * 40)


@pytest.mark.parametrize("shape", [1, 4])
def test_a_block_and_its_result_are_nearly_all_that_a_limit_must_hold(device, tmp_path, shape):
    items = kit.values((12, 10_000), "u4", noise=1)
    out, limit = kit.write_zarr(tmp_path, ~items, (4, 10_000)), int(2.1 * items[:shape].nbytes)
    with Call(device, memory_limit=limit) as acc:
        arrays.map_blocks(acc, items, out, shape, function=same)
    kit.assert_same(out[...], items)
    assert acc.stats().peak_bytes <= limit


@pytest.mark.parametrize(("shape", "blocks"), [(64, 10), (64, 14), (64, 18), (64, 24), (None, 5)])
def test_encoding_on_the_device_leaves_room_for_decoding(tmp_path, shape, blocks):
    items = kit.values((256, 256), "u2")
    source = kit.write_zarr(tmp_path / "in", items, (16, 16))
    limit = blocks * items[:64].nbytes
    with Call("emu", memory_limit=limit) as acc:
        outs = tmp_path / "a.zarr", tmp_path / "b.zarr"
        arrays.map_blocks(acc, source, outs, shape, function=lambda block: (block, ~block))
    kit.assert_same(kit.read_zarr(outs[1]), ~items)
    assert acc.stats().peak_bytes <= limit


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_a_result_may_be_a_tensor(run, tmp_path, device):
    torch = pytest.importorskip("torch")
    run(lambda block: torch.tensor(block) + 1, ITEMS.astype("i4"), tmp_path / "a.zarr", 8)
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), ITEMS.astype("i4") + 1)


def test_a_value_that_would_change_is_refused_on_the_device_too(run, tmp_path):
    out = kit.write_zarr(tmp_path, np.zeros(4, "i8"), (2,))
    run(same, np.array([1.0, 2, 3, -(2.0**63)]), out)
    assert out[...].tolist() == [1, 2, 3, -(2**63)]
    for value in 0.5, np.nan, 2.0**63:
        with pytest.raises(ValueError, match="Convert it in the kernel"):
            run(same, np.array([1, 2, 3, value]), out)


@pytest.mark.parametrize("codec", ["bitshuffle", "blosc"])
@pytest.mark.parametrize("device", ["emu", "cuda"])
def test_compressed_bytes_cross_the_link(tmp_path, device, codec):
    pytest.importorskip("cupy")
    h5py, items = kit.need_hdf5()[0], kit.values((6, 100, 100), "u4", noise=0)
    with h5py.File(tmp_path / "a.h5", "w") as file, Call(device, memory_limit=4 << 20) as acc:
        options = {"chunks": (1, 100, 100), **kit.hdf5_filter(codec)}
        out = file.create_dataset("data", items.shape, items.dtype, **options)
        arrays.map_blocks(acc, items, out, 2, halo=1, function=same)
        kit.assert_same(out[...], items)
        stats = acc.stats()
        assert stats.bytes_written == out.id.get_storage_size() < stats.bytes_to_host
        assert stats.bytes_to_host < items.nbytes / 3 and stats.peak_bytes <= 4 << 20


@pytest.mark.parametrize("shape", [None, 1, (5, 33), (3, 7)])
@pytest.mark.parametrize("room", [0, 1 << 20], ids=["in a file", "in memory"])
def test_each_shard_is_written_once(on_cpu, tmp_path, monkeypatch, shape, room):
    monkeypatch.setattr(choosing, "_MOST_LEFT_IN_MEMORY", room)
    monkeypatch.setattr(leftovers, "_SHARE", 300)
    counts, replace = collections.Counter(), os.replace

    class Counting(zarr.storage.MemoryStore):
        async def set(self, key, *args, **kwargs):
            counts[key] += 1
            await super().set(key, *args, **kwargs)

    outs = [kit.write_zarr(s, ~ITEMS, (4, 10), shards=(8, 20)) for s in (Counting(), tmp_path)]
    counts.clear()
    monkeypatch.setattr(os, "replace", lambda *pair: (counts.update(pair[1:]), replace(*pair)))
    on_cpu(lambda block: (block, block), ITEMS, outs, shape)
    assert [*counts.values()] == [1] * 18
    for out in outs:
        kit.assert_same(out[...], ITEMS)


@pytest.mark.parametrize(("zoom", "rows"), [(1, 60), (0.5, 120), (2, 30)])
def test_default_blocks_follow_the_chunks_of_out(tmp_path, zoom, rows):
    items, lengths = np.ones((240, 1000), "u1"), set()
    out = kit.write_zarr(tmp_path, np.zeros((int(240 * zoom), 1000), "u1"), (60, 1000))

    def note(block):
        lengths.add(len(block))
        return block.repeat(2, axis=0)[:: int(2 / zoom)]

    with Call("cpu", memory_limit=16 * 1000 * (rows + 10)) as acc:
        arrays.map_blocks(acc, items, out, zoom=(zoom, 1), function=note)
    assert lengths == {rows} and out[...].all()


@pytest.mark.parametrize(
    ("chunks", "files", "halo", "tile"),
    [
        ((16, 256, 256), (16, 256, 256), 4, (64, 256, 256)),
        ((32, 32, 32), (64, 256, 256), 4, (64, 256, 256)),
        ((16, 256, 256), (16, 256, 256), (4, 0, 0), (16, 1024, 1024)),
        ((1, 1024, 1024), (1, 1024, 1024), 1, (16, 1024, 1024)),
    ],
)
def test_a_stencils_default_blocks_are_not_mostly_halo(chunks, files, halo, tile):
    wishes = Wishes(chunks=chunks, files=files, room=64 << 20, enough=10 << 20)
    assert Tiling(Layout((256, 1024, 1024), 2, chunks), None, halo, wishes).tile == tile


def test_a_failure_leaves_no_half_shard(on_cpu, tmp_path):
    out = kit.write_zarr(tmp_path, ~ITEMS, (4, 50), shards=(24, 50))
    before = kit.files_in(tmp_path)
    with pytest.raises(ZeroDivisionError):
        on_cpu(lambda block: block if len(block) == 4 else 1 / 0, ITEMS, out, 4)
    assert kit.files_in(tmp_path) == before


# A path that ends in .zarr


def metadata_of(path):
    def refuse(name):
        raise ValueError(f"{name} is no JSON")

    return json.loads((path / "zarr.json").read_text(), parse_constant=refuse)


@pytest.mark.parametrize("name", ["blosc", "blosclz", "zstd in shards", "gzip, a checksum"])
def test_a_new_array_takes_after_its_source(run, tmp_path, name):
    options = {"attributes": {"units": "K"}, "dimension_names": ["y", "x"], **ZARR_OPTIONS[name]}
    kit.write_zarr(tmp_path / "in", ITEMS, (8, 20), **options)
    run(same, (tmp_path / "in"), f"{tmp_path}/a.zarr/")
    assert metadata_of(tmp_path / "a.zarr") == metadata_of(tmp_path / "in") | {"fill_value": 0}
    kit.assert_same(by_tensorstore(tmp_path / "a.zarr"), ITEMS)
    assert sorted(os.listdir(tmp_path)) == ["a.zarr", "in"]


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ("shuffle, gzip, checksum", {"level": 4}),
        ("blosc, bits", {"cname": "lz4hc", "shuffle": "bitshuffle", "typesize": 4}),
        ("zstd", {"level": 3}),
        ("bitshuffle", ZSTD["configuration"]),
        ("none", ZSTD["configuration"]),
    ],
)
def test_it_has_the_compression_of_hdf5_or_else_zstd(on_cpu, tmp_path, codec, expected):
    source = kit.write_hdf5(tmp_path / "a.h5", ITEMS, (8, 20), codec)
    on_cpu(lambda block: block.astype("f4"), source, tmp_path / "a.zarr")
    assert (
        metadata_of(tmp_path / "a.zarr")["codecs"][1]["configuration"].items() >= expected.items()
    )
    kit.assert_same(by_tensorstore(tmp_path / "a.zarr"), ITEMS.astype("f4"))


@pytest.mark.parametrize("decode", [True, False])
def test_xarray_reads_it_in_a_group_and_unpacks_nothing_again(on_cpu, tmp_path, decode):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    attrs = {"units": "K", "levels": np.arange(2), "bad": np.float32("nan"), "valid_min": 0}
    field = xarray.DataArray(ITEMS[12:] / 2 + 9, dims=("t", "x"), name="field", attrs=attrs)
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 9.0, "_FillValue": -1}
    field.to_netcdf(tmp_path / "a.nc", encoding={"field": packing})
    zarr.create_group(tmp_path / "group")
    source, out = arrays.open(tmp_path / "a.nc", decode=decode), tmp_path / "group/a.zarr"
    on_cpu(same if decode else lambda block: block / 2 + 9, source, out)
    assert metadata_of(out)["attributes"] == {"units": "K", "levels": [0, 1], "bad": "NaN"}
    assert xarray.open_zarr(tmp_path / "group", consolidated=False)["a.zarr"].equals(field)


@pytest.mark.parametrize(
    ("function", "options", "chunks", "dims"),
    [
        (halved, {"zoom": 0.5}, (8, 20), ("y", "x")),
        (lambda block: block.sum(0), {"drop_axis": 0}, (20,), ("x",)),
        (lambda block: block.sum(1), {}, (8,), ("y",)),
        (lambda block: block[:, :30], {}, (8, 30), ("y", None)),
        (lambda block: block[..., None].repeat(3, 2), {}, (8, 20, 3), ("y", "x", None)),
    ],
)
def test_chunks_and_names_stay_with_their_axes(on_cpu, tmp_path, function, options, chunks, dims):
    source = kit.write_zarr(tmp_path / "in", ITEMS, (8, 20), dimension_names=["y", "x"])
    on_cpu(function, source, tmp_path / "a.zarr", **options)
    assert ((out := arrays.open(tmp_path / "a.zarr")).chunks, out.dims) == (chunks, dims)
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), function(ITEMS))


@pytest.mark.parametrize(("shape", "chunks"), [(None, (3000, 1000)), (9000, (2250, 1000))])
def test_a_source_without_chunks_gives_usual_ones(on_cpu, tmp_path, shape, chunks):
    on_cpu(same, np.ones((9000, 1000), "u1"), tmp_path / "a.zarr", shape)
    assert zarr.open_array(tmp_path / "a.zarr").chunks == chunks


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_an_array_with_no_axes_or_no_items(run, tmp_path, shape):
    run(lambda block: block / 2, np.ones(shape, "i4"), tmp_path / "a.zarr")
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), np.full(shape, 0.5))


@pytest.fixture(params=["with an exchange", "by two renames"])
def old(request, tmp_path, monkeypatch):
    if request.param == "by two renames":
        monkeypatch.setattr(atomic_folder, "_exchange", lambda *_: False)
    kit.write_zarr(path := tmp_path / "a.zarr", ~ITEMS[:9], (3, 50))
    return path


def test_it_replaces_an_older_store_only_when_it_is_complete(on_cpu, old):
    before = kit.files_in(old.parent)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        on_cpu(same, ITEMS, old)
    with pytest.raises(ZeroDivisionError):
        on_cpu(lambda block: block if len(block) == 4 else 1 / 0, ITEMS, old, 4, overwrite=True)
    assert kit.files_in(old.parent) == before
    old.chmod(0o700)
    on_cpu(same, ITEMS, old, overwrite=True)
    kit.assert_same(kit.read_zarr(old), ITEMS)
    assert (os.listdir(old.parent), old.stat().st_mode & 0o777) == (["a.zarr"], 0o700)


def test_a_full_disk_leaves_the_older_store(on_cpu, old):
    before, limits = kit.files_in(old.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so that a write fails instead

    def fill_disk(block):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        return block

    on_cpu(same, ITEMS, old.parent / "warm.zarr")  # which compiles, while there is room
    try:
        with pytest.raises(OSError, match="too large"):
            on_cpu(fill_disk, ITEMS, old, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert kit.files_in(old.parent).keys() - before.keys() == {
        f"warm.zarr/{name}" for name in kit.files_in(old.parent / "warm.zarr")
    }
    assert kit.files_in(old.parent).items() >= before.items()


def test_what_is_no_store_or_holds_the_source_is_never_replaced(on_cpu, tmp_path):
    (folder := tmp_path / "a.zarr").mkdir()
    np.save(folder / "mine.npy", ITEMS)
    with pytest.raises(FileExistsError, match="no Zarr store"):
        on_cpu(same, ITEMS, folder, overwrite=True)
    zarr.create_group(folder)
    for source in folder / "mine.npy", kit.write_zarr(folder / "0", ITEMS, (8, 20)):
        with pytest.raises(ValueError, match="overlaps the source"):
            on_cpu(same, source, folder, overwrite=True)
    with pytest.raises(ValueError, match="file in a Zarr store"):
        on_cpu(same, ITEMS, folder / "1")
    with pytest.raises(ValueError, match="out is a URL"):
        on_cpu(same, ITEMS, "s3://bucket/a.zarr")
    with pytest.raises(FileNotFoundError, match=r"nowhere/a\.zarr'"):
        on_cpu(same, ITEMS, tmp_path / "nowhere/a.zarr")


@pytest.mark.parametrize("resume", [False, True])
def test_a_path_is_never_taken_for_a_url(on_cpu, tmp_path, resume):
    (folder := tmp_path / "run::1").mkdir()
    on_cpu(same, ITEMS, str(folder / "a::b %20.zarr"), resume=resume)
    kit.assert_same(kit.read_zarr(zarr.storage.LocalStore(folder / "a::b %20.zarr")), ITEMS)
    assert (os.listdir(tmp_path), os.listdir(folder)) == (["run::1"], ["a::b %20.zarr"])


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_second_job_for_the_same_path_is_refused(on_cpu, tmp_path, first, second):
    def meddle(_):
        with Call("cpu") as other, pytest.raises(BlockingIOError, match="Another job"):
            arrays.map_blocks(
                other, ITEMS, tmp_path / "a.zarr", resume=second, function=np.negative
            )

    on_cpu(same, ITEMS, tmp_path / "a.zarr", 8, resume=first, progress=meddle)
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), ITEMS)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize("step", ["unlink", "rmdir"])
def test_an_interrupt_in_the_clean_up_stays_an_interrupt(on_cpu, tmp_path, monkeypatch, step):
    def interrupted(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        on_cpu(
            same,
            ITEMS,
            tmp_path / "a.zarr",
            progress=lambda _: monkeypatch.setattr(os, step, interrupted),
        )
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize("leads_to", ["gone", "mine"])
def test_a_link_with_the_hidden_folders_name_is_refused(on_cpu, tmp_path, leads_to):
    (tmp_path / "mine/notes").mkdir(parents=True)
    (tmp_path / ".a.zarr.tmp").symlink_to(leads_to)
    with pytest.raises(OSError, match="is a link"):
        on_cpu(same, ITEMS, tmp_path / "a.zarr")
    assert os.listdir(tmp_path / "mine") == ["notes"]


def test_a_draft_that_loses_files_gets_no_name(on_cpu, tmp_path):
    def meddle(_):
        for path in tmp_path.glob(".*/*/c/0/0"):
            path.unlink()

    with pytest.raises(OSError, match="have gone"):
        on_cpu(same, ITEMS, tmp_path / "a.zarr", 8, progress=meddle)
    assert not os.listdir(tmp_path)


def test_one_unit_leaves_the_encoding_to_the_writers(tmp_path):
    if vpp.get_device("cpu").processors == 1:
        pytest.skip("needs two cores")
    with vpp.trace(trace := tmp_path / "trace.json"), Call("cpu", ncu=1) as acc:
        arrays.map_blocks(acc, ITEMS, tmp_path / "a.zarr", 8, function=same)
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), ITEMS)
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["name"].startswith("write") for event in events) == 6

"""`map_blocks` and `reduce` with a `client`, on worker processes."""

import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Call
from tests.support import child_env
from vppacc import arrays
from vppacc._files.versions import KnownFile, version_of

distributed, zarr = pytest.importorskip("distributed"), pytest.importorskip("zarr")

ITEMS = kit.values((61, 45), "i4", noise=0)


def stencil(block, dark=0):
    total = block - dark
    total[1:] += block[:-1]
    total[:, :-1] += block[:, 1:]
    return total


class Troubled(vpp.VPP_ACC):
    """It notes its blocks, and at one row does what a file in `folder` says."""

    def __init__(self, folder):
        super().__init__("cpu")
        self.folder = folder

    def kernel(self, block, position=None):
        row = position[0].start if position else int(block[0, 0])
        with open(self.folder / "calls", "a") as log:
            log.write(f"{row}\n")
        if row == 32 and (self.folder / "raise").exists():
            raise ZeroDivisionError
        if row == 32 and (self.folder / "die").exists():
            (self.folder / "die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return block * 2 if position else block.sum(0)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """By a path that means nothing in the workers' folder."""
    monkeypatch.chdir(tmp_path)
    kit.write_zarr("in.zarr", ITEMS, (4, 8), shards=(8, 16))
    return "in.zarr"


@pytest.mark.parametrize("shape", [None, (4, 8), (5, 7), 3])
def test_workers_write_what_one_machine_would(lasting, source, shape):
    np.save("dark.npy", ITEMS[0])
    given = kit.write_zarr("given", ~ITEMS, (7, 11), blosc={"cname": "blosclz"})
    options, counts = {"halo": 1, "function": lambda *blocks: (stencil(*blocks),) * 2}, []
    outs, inputs = ("a.zarr", given), (source, "dark.npy")
    arrays.map_blocks(Call, inputs, outs, shape, client=lasting, progress=counts.append, **options)
    for out in "a.zarr", "given":
        kit.assert_same(kit.read_zarr(out), stencil(ITEMS, ITEMS[0]))
    assert sum(counts) == ITEMS.nbytes
    assert sorted(os.listdir()) == ["a.zarr", "dark.npy", "given", "in.zarr"]
    assert not [name for name in kit.files_in(Path("given")) if "partial" in name]


def test_they_zoom_and_drop_axes_of_joined_hdf5_files(lasting, source):
    cube = kit.values((3, 21, 10), "u2")
    for number, plane in enumerate(cube):
        kit.write_hdf5(f"{number}.h5", plane, (4, 5), "gzip").file.close()
    options = {"zoom": 0.5, "drop_axis": 0, "function": lambda block: block.max(0)[::2, ::2]}
    stacked = arrays.stack([f"{number}.h5" for number in range(3)])
    arrays.map_blocks(Call, stacked, "a.zarr", (None, 4, 4), client=lasting, **options)
    kit.assert_same(kit.read_zarr("a.zarr"), cube.max(0)[::2, ::2])


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_an_array_with_no_axes_or_no_items(lasting, source, shape):
    np.save("a.npy", np.ones(shape))
    arrays.map_blocks(Call, "a.npy", "a.zarr", client=lasting, function=np.negative)
    kit.assert_same(kit.read_zarr("a.zarr"), -np.ones(shape))


@pytest.mark.parametrize(("axis", "shape"), [(0, 1), (0, (2, 20)), (1, (9, 9)), (None, (3, 3))])
def test_a_reduction_has_the_bits_of_one_machine(lasting, source, axis, shape):
    np.save("a.npy", np.random.default_rng(0).normal(size=ITEMS.shape).astype("f4"))
    arguments = "a.npy", ("sum", "max"), axis, shape
    options, counts = {"function": lambda block: (block.sum(axis), block.max(axis))}, []
    found = arrays.reduce(Call, *arguments, client=lasting, progress=counts.append, **options)
    with Call("cpu") as acc:
        for part, expected in zip(found, arrays.reduce(acc, *arguments, **options), strict=True):
            kit.assert_same(np.asarray(part), expected)
    assert sum(counts) == ITEMS.nbytes


def test_no_array_passes_through_the_client(lasting, source, monkeypatch):
    array = arrays.open(source)
    monkeypatch.setattr(type(array._source), "plan", lambda *_: pytest.fail("it read a block"))
    sizes, submit = [], lasting.submit

    def noting(call, **options):
        sizes.append(sum(len(part) for part in call.args))
        return submit(call, **options)

    monkeypatch.setattr(lasting, "submit", noting)
    kit.write_zarr("large.zarr", large := kit.values((1000, 1000), "i4"), (100, 1000))
    arrays.map_blocks(Call, "large.zarr", "a.zarr", 100, client=lasting, function=np.negative)
    kit.assert_same(kit.read_zarr("a.zarr"), -large)
    assert 0 < max(sizes) < 20_000


def test_a_failure_is_raised_and_the_job_can_be_resumed(lasting, source, tmp_path):
    options = {"client": lasting, "with_position": True, "resume": True}
    job = partial(arrays.map_blocks, partial(Troubled, tmp_path), source, "a.zarr", 8, **options)
    Path("raise").touch()
    with pytest.raises(ZeroDivisionError):
        job()
    done = {8 * int(path.parent.name) for path in Path("a.zarr.unfinished/array/c").glob("*/2")}
    Path("raise").unlink(), Path("calls").unlink()
    job()
    assert done and not done & {*map(int, Path("calls").read_text().split())}
    kit.assert_same(kit.read_zarr("a.zarr"), 2 * ITEMS)


def test_a_killed_worker_of_a_local_cluster_loses_nothing(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_env(stand_in=False)["PYTHONPATH"])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    np.save("rows.npy", rows := np.arange(61)[:, None] * np.ones(3, int))
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        Path("die").touch()
        troubled = partial(Troubled, tmp_path)
        arrays.map_blocks(troubled, source, "a.zarr", 4, client=client, with_position=True)
        assert not Path("die").exists()
        Path("die").touch()
        total = arrays.reduce(troubled, "rows.npy", "sum", 0, 4, client=client)
        assert not Path("die").exists()
    kit.assert_same(total, rows.sum(0))
    with troubled() as acc:
        arrays.map_blocks(acc, source, "b.zarr", 4, with_position=True)
    assert kit.files_in(Path("a.zarr")) == kit.files_in(Path("b.zarr"))


def test_what_workers_cannot_share_is_refused(lasting, source):
    job = partial(arrays.map_blocks, client=lasting, function=np.negative)
    dataset = kit.write_hdf5("a.h5", ITEMS, (8, 8))
    in_memory = zarr.create_array(zarr.storage.MemoryStore(), data=ITEMS)
    for other in ITEMS, dataset, in_memory, arrays.open(arrays.open(ITEMS)[1:]):
        with pytest.raises(TypeError, match="Workers cannot read source 1"):
            job(Call, other, "a.zarr")
    for out in "a.npy", np.zeros_like(ITEMS), in_memory:
        with pytest.raises(TypeError, match="Workers cannot write"):
            job(Call, source, out)
    with pytest.raises(ValueError, match="may be done twice"):
        job(Call, source, zarr.open_array(source))
    with pytest.raises(ValueError, match=r"out has the shape \(61, 44\)"):
        job(Call, source, kit.write_zarr("narrow", ITEMS[:, 1:], (8, 8)), 8)
    with Call("cpu") as acc, pytest.raises(TypeError, match="Pass the class"):
        job(acc, source, "a.zarr")
    with pytest.raises(TypeError, match="its class and a client"):
        job(Call, source, "a.zarr", client=None)
    assert sorted(os.listdir()) == ["a.h5", "in.zarr", "narrow"]
    kit.assert_same(kit.read_zarr("narrow"), ITEMS[:, 1:])


def test_a_file_is_known_on_a_machine_that_numbers_its_device_otherwise(tmp_path):
    (path := tmp_path / "a").touch()
    version = version_of(path)
    elsewhere = version._replace(inode=(version.inode[0] + 1, version.inode[1]))
    function, arguments = KnownFile(str(path), "a", elsewhere).__reduce__()
    assert function(*arguments).version == version

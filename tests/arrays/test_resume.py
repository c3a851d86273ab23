"""`resume=True`."""

import json
import os
import plistlib
from functools import partial

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.support import run_python
from vppacc import arrays

zarr = pytest.importorskip("zarr")

ITEMS = kit.values((24, 20), "i4", noise=0)


class Failing(vpp.VPP_ACC):
    """It fails from a row on, and notes the rows of the other blocks."""

    def __init__(self, device="cpu", fails_from=99):
        super().__init__(device)
        self.fails_from, self.rows = fails_from, []

    def kernel(self, block, *others, position, step=1, **unused):
        if position[0].start >= self.fails_from:
            raise KeyboardInterrupt
        self.rows.append(position[0].start)
        return sum(others, block)[::step] * 2


def job(source, out, shape=4, device="cpu", fails_from=99, kind=Failing, **options):
    """Returns the first rows of the blocks that were done."""
    with kind(device, fails_from) as acc:
        arrays.map_blocks(acc, source, out, shape, resume=True, with_position=True, **options)
    return sorted(acc.rows)


def begin(source, out, fails_from=12, **options):
    with pytest.raises(KeyboardInterrupt):
        job(source, out, fails_from=fails_from, **options)
    assert not out.exists()


def test_a_job_that_is_killed_at_fifty_random_moments_ends_with_the_same_bytes(tmp_path):
    assert run_python("-m", "tests.arrays.killing", tmp_path, 50, stand_in=False).stdout == "50\n"


@pytest.mark.parametrize("mode", ["exchange", "renames"])
def test_so_does_one_that_is_killed_at_each_change_of_a_folder(tmp_path, mode):
    assert int(run_python("-m", "tests.arrays.killing", tmp_path, mode, stand_in=False).stdout) > 20


@pytest.mark.parametrize(
    ("chunks", "options", "rows"),
    [
        ((4, 10), {}, [12, 16, 20]),
        ((2, 10), {"shards": (8, 20)}, [8, 12, 16, 20]),
        ((5, 20), {}, [8, 12, 16, 20]),
        ((2, 10), {"shards": (8, 20), "blosc": {"cname": "blosclz"}}, [8, 12, 16, 20]),
    ],
)
def test_only_the_blocks_of_unfinished_files_are_done(device, tmp_path, chunks, options, rows):
    items = ITEMS * (np.arange(24) > 7)[:, None]  # chunks of fill values count as done too
    source, out = kit.write_zarr(tmp_path / "in", items, chunks, **options), tmp_path / "a.zarr"
    begin(source, out, device=device)
    counts = []
    assert job(source, out, device=device, progress=counts.append) == rows
    assert sum(counts) == items.nbytes
    job(source, tmp_path / "b.zarr", device=device)
    assert kit.files_in(out) == kit.files_in(tmp_path / "b.zarr")
    kit.assert_same(kit.read_zarr(out), 2 * items)
    assert sorted(os.listdir(tmp_path)) == ["a.zarr", "b.zarr", "in"]


def test_a_rounded_zoom_goes_on_too(tmp_path):
    options, out = {"zoom": (0.5, 1), "step": 2}, tmp_path / "a.zarr"

    def stop(_):
        if len(kit.files_in(tmp_path / "a.zarr.unfinished/array/c")) > 1:
            raise KeyboardInterrupt

    begin(ITEMS[:23], out, 99, progress=stop, **options)
    assert not {0, 20} & set(job(ITEMS[:23], out, **options))
    kit.assert_same(kit.read_zarr(out), 2 * ITEMS[:23:2])


def test_a_file_that_a_power_cut_has_emptied_is_done_again(tmp_path):
    begin(ITEMS, out := tmp_path / "a.zarr")
    (tmp_path / "a.zarr.unfinished/array/c/1/0").write_bytes(b"")
    assert job(ITEMS, out) == [4, 12, 16, 20]


class Other(Failing):
    pass


def scaled_by(factor):
    return lambda block: block * factor


SAME = {
    "table": np.arange(5000),
    "names": {"a", "b", "c"},
    "by": scaled_by(2),
    "f": partial(max, 1),
}


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"shape": 8}, "shape"),
        ({"halo": 1}, "halo"),
        ({"zoom": (0.5, 1)}, "zoom and drop_axis"),
        ({"kind": Other}, "the accelerator's class"),
        ({"step": 1}, "the keyword step"),
        ({"table": np.where(np.arange(5000) == 2500, 0, np.arange(5000))}, "the keyword table"),
        ({"names": {"a", "b"}}, "the keyword names"),
        ({"by": scaled_by(3)}, "the keyword by"),
        ({"f": partial(max, 2)}, "the keyword f"),
    ],
)
def test_other_arguments_are_refused_and_the_work_is_kept(tmp_path, change, part):
    begin(ITEMS, out := tmp_path / "a.zarr", **SAME)
    with pytest.raises(ValueError, match=f"differs in {part}\\. Repeat that call, or remove"):
        job(ITEMS, out, overwrite=True, **(SAME | change))
    again = {**SAME, "table": np.arange(5000), "names": {"c", "b", "a"}, "by": scaled_by(2)}
    assert job(ITEMS.copy(), out, **again) == [12, 16, 20]


def pairs_of_sources(folder):
    """Each pair looks alike, but for what tells the two apart."""
    h5py, _ = kit.need_hdf5()
    np.save(folder / "a.npy", ITEMS), np.save(folder / "b.npy", ~ITEMS)
    yield (lambda: folder / "a.npy"), (lambda: folder / "b.npy")
    with h5py.File(folder / "a.h5", "w") as file:
        file["a"], file["b"] = ITEMS, ~ITEMS
        file["b"].attrs["_FillValue"] = 1
    first, second = (partial(arrays.open, folder / "a.h5", name) for name in "ab")
    yield first, partial(second, decode=False)
    yield second, partial(second, decode=False)
    yield (lambda: arrays.open(first()[:20])), (lambda: arrays.open(first()[4:]))
    yield (
        (lambda: arrays.concatenate([first(), second()])),
        (lambda: arrays.concatenate([second(), first()])),
    )
    yield (lambda: (first(), ITEMS[0])), (lambda: (first(), ITEMS[1]))
    mapped = partial(np.load, folder / "a.npy", mmap_mode="r")
    yield (lambda: mapped()[:20]), (lambda: mapped()[4:])
    with h5py.File(folder / "a.h5", "a") as file:
        yield (lambda: file["a"]), (lambda: file["b"])
    lazy = pytest.importorskip("dask.array").from_array
    yield (lambda: lazy(ITEMS, 4)), (lambda: lazy(ITEMS, 4) + 1)


def test_another_source_is_refused(tmp_path):
    for number, (source, other) in enumerate(pairs_of_sources(tmp_path)):
        begin(source(), out := tmp_path / f"{number}.zarr")
        with pytest.raises(ValueError, match=r"differs in source \d"):
            job(other(), out)
        assert job(source(), out)[0] == 12


def test_so_is_a_keyword_that_is_stored_or_only_has_the_same_name(tmp_path):
    table = kit.write_zarr(tmp_path / "table", ITEMS, (4, 10))
    begin(ITEMS, out := tmp_path / "a.zarr", table=table, f=json.dumps)
    with pytest.raises(ValueError, match=r"differs in the keyword f\."):
        job(ITEMS, out, table=table, f=plistlib.dumps)
    table[0] = ~ITEMS[0]
    with pytest.raises(ValueError, match=r"differs in the keyword table\."):
        job(ITEMS, out, table=table, f=json.dumps)


def test_so_is_a_source_that_has_been_written_since(tmp_path):
    source = kit.write_zarr(tmp_path / "in", ITEMS, (4, 10))
    begin(source, tmp_path / "a.zarr")
    source[0] = ~ITEMS[0]
    with pytest.raises(ValueError, match="differs in source 1"):
        job(source, tmp_path / "a.zarr")


def test_the_record_holds_only_digests_and_another_process_takes_it_up(tmp_path):
    program = f"""
from pathlib import Path
from tests.arrays.test_resume import *
out, options = Path({str(tmp_path / "a.zarr")!r}), {{**SAME, "password": "swordfish"}}
print(job(ITEMS, out, **options)) if any(out.parent.iterdir()) else begin(ITEMS, out, **options)
"""
    run_python("-c", program, stand_in=False, env={"PYTHONHASHSEED": "1"})
    assert not any(b"swordfish" in data for data in kit.files_in(tmp_path).values())
    done = run_python("-c", program, stand_in=False, env={"PYTHONHASHSEED": "2"})
    assert done.stdout == "[12, 16, 20]\n"


def test_a_call_that_wrote_nothing_binds_no_later_one(tmp_path):
    begin(ITEMS, tmp_path / "a.zarr", fails_from=0)
    assert not os.listdir(tmp_path)


def test_a_call_without_resume_leaves_unfinished_work_alone(tmp_path, on_cpu):
    begin(ITEMS, out := tmp_path / "a.zarr")
    on_cpu(np.negative, ITEMS, out)
    with pytest.raises(FileExistsError):
        job(ITEMS, out)
    assert job(ITEMS, out, overwrite=True) == [12, 16, 20]
    kit.assert_same(kit.read_zarr(out), 2 * ITEMS)


def test_a_folder_of_the_users_with_the_drafts_name_is_left_alone(tmp_path):
    kit.write_zarr(tmp_path / "a.zarr.unfinished", ITEMS, (4, 10))
    (tmp_path / "b.zarr.unfinished/notes").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    for name in "a.zarr", "b.zarr":
        with pytest.raises(FileExistsError, match="Move it"):
            job(ITEMS, tmp_path / name, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_what_cannot_be_resumed_is_refused(tmp_path):
    class Stateful(Failing):
        SEQUENTIAL = True

    for out in tmp_path / "a.npy", np.zeros_like(ITEMS), (tmp_path / "a.zarr", tmp_path / "a.npy"):
        with pytest.raises(ValueError, match=r"paths that end in \.zarr"):
            job(ITEMS, out)
    with pytest.raises(ValueError, match="state would be lost"):
        job(ITEMS, tmp_path / "a.zarr", kind=Stateful)
    with pytest.raises(TypeError, match="whether the keyword rows stays the same"):
        job(ITEMS, tmp_path / "a.zarr", rows=(row for row in ITEMS))
    assert not os.listdir(tmp_path)

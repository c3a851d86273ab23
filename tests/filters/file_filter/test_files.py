"""Files of every size and kind go in, and one file comes out."""

import gzip
import io
import os
import resource
import zipfile
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.filters.file_filter.conftest import BATCH_SIZE
from tests.filters.file_filter.samples import kept_by_numpy, mixture, write_files
from vppacc._cli import main
from vppacc.filters.file_filter import Counts, FileFilter, filter_files

BATCH = BATCH_SIZE // 4
ITEMS = mixture("i4", BATCH + 100)
KEPT = kept_by_numpy(ITEMS).tobytes()
both_modes = pytest.mark.parametrize("mode", list(vpp.FileMode), ids=lambda mode: mode.name)


@pytest.fixture(autouse=True)
def _in_folder_with_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ITEMS.tofile("a")


def test_the_mri_scan_keeps_what_numpy_keeps(device, data, capsys):
    with zipfile.ZipFile(data / "silesia/mr.zip") as archive:
        archive.extract("mr")
    assert main(["filter", "mr", "-o", "out", "--dtype", "uint16", "--device", device]) == 0
    kept = np.fromfile("out", np.uint16)
    assert len(kept) == 3_585_142
    assert np.array_equal(kept, kept_by_numpy(np.fromfile("mr", np.uint16)))
    assert capsys.readouterr().err.startswith("kept 3,585,142 of 4,985,282 items, ")


# Around the sizes at which a file is gathered, tied, or cut.
EDGES = [0, 1, 1024, 8192, 8193, BATCH - 1, BATCH, BATCH + 1, 2 * BATCH]


@both_modes
@settings(max_examples=5)
@given(sizes=st.lists(st.sampled_from(EDGES) | st.integers(0, 3 * BATCH), max_size=6))
@example(sizes=[0, 5, 9000, 0, 5, 9000, 9000, 2 * BATCH + 3, 0, 5, BATCH, 0])
def test_files_of_any_size_join_in_order(acc, mode, tmp_path, sizes):
    arrays = [mixture("i4", size, seed=seed) for seed, size in enumerate(sizes)]
    counts = acc.filter(write_files(tmp_path, arrays), "out", mode=mode, overwrite=True)
    expected = b"".join(kept_by_numpy(items).tobytes() for items in arrays)
    assert Path("out").read_bytes() == expected
    assert counts == Counts(read=sum(sizes), kept=len(expected) // 4)


@pytest.mark.parametrize(
    ("sizes", "jobs"), [([BATCH // 16] * 32, 2), ([BATCH // 2] * 6, 3), ([4 * BATCH + 1], 5)]
)
def test_small_files_share_a_job_and_a_large_one_takes_several(sizes, jobs, tmp_path):
    with FileFilter(batch_size=BATCH_SIZE) as acc:
        acc.filter(write_files(tmp_path, [np.ones(size, "i4") for size in sizes]), "out")
        assert acc.stats().jobs == jobs


@both_modes
@pytest.mark.parametrize("sizes", [[], [0, 0], [7, BATCH + 1]])
def test_nothing_kept_is_an_empty_file(acc, mode, sizes, tmp_path):
    paths = write_files(tmp_path, [np.zeros(size, "i4") for size in sizes])
    assert acc.filter(paths, "out", mode=mode) == Counts(read=sum(sizes), kept=0)
    assert Path("out").read_bytes() == b""


def test_only_what_is_kept_comes_back_from_the_device():
    with FileFilter("emu") as acc:
        acc.filter("a", "out")
        assert acc.stats().bytes_to_host == len(KEPT) + 8  # and the count


@both_modes
@pytest.mark.parametrize("size", [3, 8193], ids=["gathered", "tied"])
def test_more_files_than_descriptors(mode, size, tmp_path):
    arrays = [np.full(size, number, "i4") for number in range(300)]
    paths = write_files(tmp_path, arrays)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 40, limits[1]))
    try:
        filter_files(paths, "out", mode=mode)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert Path("out").read_bytes() == np.concatenate(arrays[1:]).tobytes()


@both_modes
def test_an_open_source_is_read_from_its_position_and_an_open_target_grows(acc, mode):
    Path("a").write_bytes(b"odd" + ITEMS.tobytes())
    with open("a", "rb") as source, open("out", "wb") as target:
        target.write(source.read(3))
        acc.filter(source, target, mode=mode)
        target.write(b"end")
    assert Path("out").read_bytes() == b"odd" + KEPT + b"end"


@both_modes
def test_a_wrapper_is_read_and_written_through(acc, mode):
    Path("a.gz").write_bytes(gzip.compress(ITEMS.tobytes(), 1))
    with gzip.open("a.gz") as source, gzip.open("out.gz", "wb", 1) as target:
        acc.filter(source, target, mode=mode)
    assert gzip.decompress(Path("out.gz").read_bytes()) == KEPT


def test_a_file_that_misstates_its_size_is_read_whole():
    filter_files("/proc/version", "out", dtype="u1", drop=ord(" "))
    assert Path("out").read_bytes() == Path("/proc/version").read_bytes().replace(b" ", b"")


def test_a_sparse_file_is_read_whole():
    for size in (4096, 1 << 20):
        with open(f"sparse{size}", "wb") as file:
            file.truncate(size)
        assert filter_files(file.name, io.BytesIO(), drop=1) == Counts(size // 4, size // 4)


@pytest.mark.parametrize("nbytes", [3, 40_001, 2 * BATCH_SIZE + 2])
@pytest.mark.parametrize("opener", [str, gzip.open], ids=["path", "stream"])
def test_a_part_of_an_item_is_an_error_that_names_the_file(nbytes, opener):
    Path("odd").write_bytes(bytes(nbytes) if opener is str else gzip.compress(bytes(nbytes)))
    with FileFilter(batch_size=BATCH_SIZE) as acc:
        with pytest.raises(OSError, match=f"{nbytes:,} bytes are not a whole number.*'odd'"):
            acc.filter(["a", opener("odd"), "a"], "out")
        assert sorted(os.listdir()) == ["a", "odd"]
        assert acc.filter("a", "out").read == len(ITEMS)


def test_a_cancelled_filter_leaves_no_output(acc):
    class Cancelling(io.BytesIO):
        def readinto(self, room):
            acc.cancel()
            return 0

    with pytest.raises(CancelledError):
        acc.filter(["a", Cancelling()], "out")
    assert os.listdir() == ["a"]


@pytest.mark.parametrize(
    ("source", "target"),
    [(7, "out"), ([None], "out"), (io.StringIO(), "out"), ("a", None), ("a", io.StringIO())],
)
def test_what_is_no_binary_file_is_refused(source, target):
    with pytest.raises(TypeError, match=r"Pass a path, or a file opened with '[rw]b'"):
        filter_files(source, target)


def test_a_batch_that_cannot_be_had_is_refused(device):
    with pytest.raises(ValueError, match="positive"):
        FileFilter(device, batch_size=0)
    with FileFilter(device, batch_size=1 << 45) as acc, pytest.raises(vpp.OutOfMemory):
        acc.filter(io.BytesIO(b"1234"), "out")
    assert os.listdir() == ["a"]

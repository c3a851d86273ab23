"""With `vpp.p2p`, an array's bytes bypass the page cache, as those of a pool's files do."""

import errno
import fcntl
import os

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from vppacc import arrays

ITEMS = kit.values((8, 30_001), "u4", noise=1)
CHUNKS = 2, 30_001


def in_npy(folder):
    np.save(folder / "a.npy", ITEMS)
    return folder / "a.npy"


SOURCES = {
    ".npy": in_npy,
    "HDF5": lambda folder: kit.write_hdf5(folder / "a.h5", ITEMS, None, "none"),
    "HDF5 in chunks": lambda folder: kit.write_hdf5(folder / "a.h5", ITEMS, CHUNKS),
    "Zarr": lambda folder: kit.write_zarr(folder / "a", ITEMS, CHUNKS),
    "Zarr in shards": lambda folder: kit.write_zarr(
        folder / "a", ITEMS, CHUNKS, shards=ITEMS.shape
    ),
}


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder refuses O_DIRECT")
    return SOURCES[request.param](tmp_path)


def is_direct(fd):
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT


@pytest.mark.parametrize("mode", vpp.FileMode)
def test_only_p2p_reads_directly(acc, source, mode, monkeypatch):
    counts, preadv = [], os.preadv

    def counting(fd, *arguments):
        count = preadv(fd, *arguments)
        counts.append(count if is_direct(fd) else 0)
        return count

    monkeypatch.setattr(os, "preadv", counting)
    block = arrays.open(source, mode=mode)[2:]
    kit.assert_same(kit.read(acc, block), ITEMS[2:])
    assert sum(counts) > 0.9 * block.nbytes if mode is vpp.p2p else not any(counts)


def test_storage_that_refuses_it_is_read_all_the_same(acc, source, monkeypatch):
    refusals, preadv = [], os.preadv

    def refusing(fd, *arguments):
        if is_direct(fd):
            refusals.append(fd)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return preadv(fd, *arguments)

    monkeypatch.setattr(os, "preadv", refusing)
    kit.assert_same(kit.read(acc, arrays.open(source, mode=vpp.p2p)[...]), ITEMS)
    assert refusals


def test_a_mode_that_is_none_is_refused():
    with pytest.raises(TypeError, match="no file mode"):
        arrays.open(ITEMS, mode="r")

import os
import sys

import pytest

import vppacc as vpp
from tests.files.kit import Copier, open_files_under
from tests.support import HAS_CUPY
from vppacc._files import gds


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, and must leave none of its files open."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    assert not open_files_under(tmp_path)


@pytest.fixture
def needs_direct_io(folder):
    try:
        os.close(os.open("probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder refuses O_DIRECT")
    os.remove("probe")


@pytest.fixture
def cufile(monkeypatch, needs_direct_io):
    """A machine with GPUDirect Storage."""
    pytest.importorskip("cupy")
    pytest.importorskip("cuda.bindings.cufile")
    from tests.files.cufile_double import CuFile

    double = CuFile()
    monkeypatch.setitem(sys.modules, "cuda.bindings.cufile", double)
    monkeypatch.setattr(gds, "kernel_driver_is_loaded", lambda: True)
    monkeypatch.setenv("CUFILE_LOGFILE_PATH", "")  # so that the library's setting is undone
    monkeypatch.delenv("CUFILE_LOGFILE_PATH")
    gds._library.cache_clear()
    yield double
    gds._library.cache_clear()
    assert not double.mistakes
    assert not double.handles


@pytest.fixture(
    params=["cpu-h2c", "cpu-p2p", "emu-h2c", "emu-p2p", "cuda-h2c", "cuda-p2p", "cuda-gds"]
)
def acc(request, monkeypatch):
    """A `Copier` on each device in each mode; `gds` is `p2p` with the cuFile double."""
    device, way = request.param.split("-")
    if device == "cuda" and not HAS_CUPY:
        pytest.skip("needs CuPy")
    if way == "gds":
        request.getfixturevalue("cufile")
    else:
        monkeypatch.setattr(gds, "kernel_driver_is_loaded", lambda: False)
    with Copier(device, vpp.h2c if way == "h2c" else vpp.p2p) as copier:
        copier.route = {"h2c": "plain", "p2p": "direct", "gds": "gds"}[way]
        yield copier

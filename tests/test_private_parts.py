"""The parts of other libraries that the ready-made parts rely on, though they are not public.

Each test fails if a new version of its library moves the part.
"""

import argparse
import asyncio
import ctypes
import inspect
import os
import threading

import numpy as np
import pytest

from vppacc._cli.options import Parser
from vppacc._simt import nvrtc
from vppacc.arrays import _h5py_lock, _places
from vppacc.codecs.deflate import GZIP, ZLIB
from vppacc.codecs.lz4 import LZ4, host
from vppacc.codecs.stages import CHECKSUM_LIBRARY
from vppacc.codecs.zstd import ZSTD


def test_h5py_has_one_lock_that_a_loop_over_a_group_holds(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = [1]
        assert [_h5py_lock.is_held_here() for _ in file.values()] == [True]
    assert not _h5py_lock.is_held_here()

    found = []

    def hold():
        with _h5py_lock.held():
            found.append(_h5py_lock.is_held_here())

    (thread := threading.Thread(target=hold)).start()
    thread.join()
    assert found == [True]


def test_python_lz4s_extension_exports_liblz4():
    pytest.importorskip("lz4")
    data, packed, found = np.zeros(100, np.uint8), np.empty(200, np.uint8), np.ones(100, np.uint8)
    for level in 1, 9:
        size = host.encode(data, packed, 100, level) - 8  # less its size and its checksum
        host.decode(packed, np.array([[4, size, 0, 100]]), found, status := np.zeros(1, np.int64))
        assert size < 100 and status == 100 and not found.any()


@pytest.mark.parametrize(
    ("codec", "compress"), [(ZSTD, "zstandard"), (ZLIB, "zlib"), (GZIP, "gzip")]
)
def test_the_codecs_packages_export_their_libraries(codec, compress):
    stream, found = pytest.importorskip(compress).compress(b"abc"), ctypes.create_string_buffer(3)
    pointer, word = ctypes.c_char_p, ctypes.c_int64
    decode = ctypes.CFUNCTYPE(word, pointer, word, pointer, word)(codec.host_decoder())
    assert decode(stream, len(stream), found, 3) == 3 and found.raw == b"abc"


@pytest.mark.parametrize(
    ("codec", "name", "module"),
    [
        (ZSTD, "zstd", "zstandard"),
        (ZLIB, "zlib", "zlib"),
        (GZIP, "gzip", "gzip"),
        (LZ4, "lz4", "lz4.block"),
        (LZ4, "lz4hc", "lz4.block"),
    ],
)
def test_they_export_their_compressors_too(codec, name, module):
    library, data, stream = (
        pytest.importorskip(module),
        b"abc" * 99,
        ctypes.create_string_buffer(500),
    )
    pointer, word = ctypes.c_char_p, ctypes.c_int64
    address, level, *_ = codec.compressor_in_blosc(name, 5)

    class Settings(ctypes.Structure):
        _fields_ = ("level", word), ("has_checksum", word)

    compress = ctypes.CFUNCTYPE(word, pointer, word, pointer, Settings)(address)
    size = compress(data, len(data), stream, Settings(level))
    options = {"uncompressed_size": len(data)} if codec is LZ4 else {}
    assert size < len(data) and library.decompress(stream.raw[:size], **options) == data


def test_google_crc32c_exports_its_library():
    assert (
        ctypes.CDLL(pytest.importorskip(CHECKSUM_LIBRARY).__file__).crc32c_value(b"a", 1) & 0xFFFF
        == 0x4330
    )


def test_zarr_has_one_event_loop_and_a_handler_that_closes_it():
    sync = pytest.importorskip("zarr.core.sync")

    async def running():
        return asyncio.get_running_loop()

    assert sync.sync(running()) is sync.sync(running())
    assert callable(sync.cleanup_resources)


def test_fsspec_has_coroutines_and_knows_its_process():
    pytest.importorskip("aiohttp")
    system = pytest.importorskip("fsspec").filesystem("http")
    assert system._pid == os.getpid()
    assert all(map(inspect.iscoroutinefunction, (system._cat_file, system._info)))


def test_xarray_shows_what_it_wraps_and_which_file_it_reads(tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    wrapper = xarray.DataArray(items := np.arange(3))
    assert _places.wrapped_by_xarray(wrapper) is items
    wrapper.to_netcdf(path := tmp_path / "a.nc", engine="netcdf4")
    with xarray.open_dataarray(path, engine="netcdf4") as lazy:
        found = _places.whereabouts_of(lazy)
    assert found.libraries == {_places.NETCDF}
    assert str(path.resolve()) in [place.path for place in found.behind]


def test_zarr_shows_the_store_inside_a_wrapper(tmp_path):
    zarr = pytest.importorskip("zarr")
    store = zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path))
    array = zarr.create_array(store, shape=(1,), dtype="u1")
    assert _places.whereabouts_of(array).own.path == str(tmp_path.resolve())


def test_cupy_keeps_its_headers_where_nvrtc_is_told_to_look():
    pytest.importorskip("cupy")
    folders = nvrtc._cupy_includes()
    assert folders and all(folder.is_dir() for folder in folders)


def test_argparse_can_be_told_what_a_negative_number_is():
    parser = Parser()
    parser.add_argument("--drop")
    assert parser.parse_args(["--drop", "-inf"]) == argparse.Namespace(drop="-inf")

"""A codec that is added to the list serves the formats, with no change to any of them."""

import ctypes

import numpy as np
import pytest

import vppacc as vpp
from tests.arrays import kit
from vppacc import arrays
from vppacc.codecs import choosing
from vppacc.codecs.codec import BAD_BLOCK, UNCOMPRESSED, Codec

ITEMS = kit.values((12, 50), "u2")
CHUNKS = 4, 20
FILTER = 300  # HDF5 keeps the numbers from 256 to 511 for tests

DECODE = """
__global__ void decode(const unsigned char* source, const long long* rows, unsigned char* target,
                       long long* statuses) {
  const long long* row = rows + 4 * blockIdx.x;
  const bool is_stored = row[1] & UNCOMPRESSED;
  const long long size = row[1] & ~UNCOMPRESSED;
  statuses[blockIdx.x] = 0 <= size && size <= row[3] ? size : BAD_BLOCK;
  for (long long i = 0; i < statuses[blockIdx.x]; i++)
    target[row[2] + i] = is_stored ? source[row[0] + i] : ~source[row[0] + i];
}
"""


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
def decode_on_host(stream, size, output, room):
    if size > room:
        return BAD_BLOCK
    ctypes.memmove(output, (~np.frombuffer(ctypes.string_at(stream, size), "u1")).tobytes(), size)
    return size


class Inverted(Codec):
    """A stream is the same bytes with each bit inverted."""

    name, bare_names = "inverted", ("inverted", FILTER)
    most_expansion, largest_stream = 1, 1 << 20
    _decode = vpp.Kernel(
        DECODE, "decode", options=[f"-DUNCOMPRESSED={UNCOMPRESSED}", f"-DBAD_BLOCK={BAD_BLOCK}"]
    )

    def host_decoder(self):
        return ctypes.cast(decode_on_host, ctypes.c_void_p).value

    def decode(self, acc, source, table, target):
        statuses = acc.xp.empty(len(table), np.int64)
        self._decode(len(table), 1, (source, table, target, statuses))
        return statuses


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setattr(choosing, "CODECS", [*choosing.CODECS, Inverted()])


def in_zarr(folder, monkeypatch):
    numcodecs = pytest.importorskip("numcodecs")

    class ForZarr(numcodecs.abc.Codec):
        codec_id = "inverted"

        def encode(self, buf):
            return ~np.frombuffer(buf, np.uint8)

        def decode(self, buf, out=None):
            pytest.fail("the library was asked to decode")

    monkeypatch.setitem(numcodecs.registry.codec_registry, "inverted", ForZarr)
    return kit.write_zarr(folder / "a", ITEMS, CHUNKS, version=2, compressors=ForZarr())


def in_hdf5(folder, _):
    """HDF5 has no such filter, so nothing but the device can decode this."""
    h5py, _ = kit.need_hdf5()
    padded = np.pad(ITEMS, [(0, 0), (0, 10)])
    with h5py.File(folder / "a.h5", "w") as file:
        options = {"chunks": CHUNKS, "compression": FILTER, "allow_unknown_filter": True}
        dataset = file.create_dataset("data", padded.shape, padded.dtype, **options)
        for place in dataset.iter_chunks():
            corner = tuple(axis.start for axis in place)
            dataset.id.write_direct_chunk(corner, (~padded[place]).tobytes())
    return h5py.File(folder / "a.h5")["data"]


@pytest.mark.parametrize("write", [in_zarr, in_hdf5])
def test_the_device_decodes_it(acc, write, tmp_path, monkeypatch):
    array = arrays.open(write(tmp_path, monkeypatch))
    assert array.decoded_on_device
    for index in np.s_[:4, :20], np.s_[:, :50], np.s_[[9, 2], 15:45:2]:
        kit.assert_same(kit.read(acc, array[index]), ITEMS[index])


def test_its_damage_names_the_chunk(acc, tmp_path, monkeypatch):
    array = arrays.open(in_zarr(tmp_path, monkeypatch))
    (tmp_path / "a" / "1.2").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"chunk \(1, 2\) is damaged"):
        kit.read(acc, array[...])


@pytest.mark.parametrize("step", [("inverted", {}), (FILTER, ()), ("blosc", {"cname": "inverted"})])
def test_writing_it_is_left_to_the_library(step):
    with pytest.raises(choosing.Unsupported, match=r"no encoder .*inverted"):
        choosing.encoder_for([step], 160, 2)

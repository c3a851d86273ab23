"""The codecs and checksums that the readers' threads decode: others' files, and damage."""

import gzip
import hashlib
import json
import re
import shutil
import threading
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import kit
from vppacc import arrays
from vppacc._threads import sharing
from vppacc.arrays._chunked import host_route

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr version 3")

ITEMS = kit.values((6, 5000), "u4", noise=0.5)
CHUNKS = 2, 5000


def digest(items):
    return hashlib.sha256(items.astype(items.dtype.newbyteorder("<")).tobytes()).hexdigest()


def as_a_chunk(folder, stream, nbytes, compressor):
    """A Zarr array of bytes, whose one chunk is the stream."""
    folder.mkdir()
    metadata = {"zarr_format": 2, "shape": [nbytes], "chunks": [max(nbytes, 1)], "dtype": "|u1"}
    metadata |= {"compressor": compressor, "fill_value": 0, "order": "C", "filters": None}
    (folder / ".zarray").write_text(json.dumps(metadata))
    (folder / "0").write_bytes(stream)
    return arrays.open(pytest.importorskip("zarr").open_array(folder, mode="r"))


@pytest.fixture
def manifest(data):
    return json.loads((data / "codecs/manifest.json").read_text())


@pytest.mark.usefixtures("zstd_on_device")
def test_streams_that_others_wrote(acc, data, manifest, tmp_path, monkeypatch):
    monkeypatch.delattr("vppacc.arrays._library.LibrarySource.read_with_library")
    for number, entry in enumerate(manifest["streams"]):
        with zipfile.ZipFile(data / "codecs" / entry["file"]) as archive:
            stream, compressor = archive.read(entry["name"]), {"id": entry["codec"]}
            if entry["codec"].startswith("blosc"):
                compressor = json.loads(
                    archive.read(re.sub("[^/]*$", "config.json", entry["name"], count=1))
                )
        array = as_a_chunk(tmp_path / str(number), stream, entry["decoded_size"], compressor)
        assert digest(kit.read(acc, array[...])) == entry["sha256"], entry


@pytest.mark.usefixtures("zstd_on_device")
def test_arrays_that_others_wrote(acc, data, manifest, tmp_path):
    (h5py, _), zarr = kit.need_hdf5(), pytest.importorskip("zarr")
    for entry in manifest["arrays"]:
        path = data / "codecs" / entry["file"]
        if path.suffix != ".zip":
            array = arrays.open(h5py.File(path)[entry["name"]])
        else:
            if not (folder := tmp_path / path.stem).exists():
                shutil.unpack_archive(path, folder)
            array = arrays.open(zarr.open_array(folder / entry["name"], mode="r"))
        assert array.route in ("host", "device") or "bitfield" in entry["name"], (entry, array)
        assert digest(kit.read(acc, array[...])) == entry["sha256"], entry


def zarr_with(path, *steps):
    codecs = [{"name": name, "configuration": options} for name, options in steps]
    return kit.write_zarr(path, ITEMS, CHUNKS, compressors=codecs)


CHECKED = {
    "zstd": [("zstd", {"level": 1, "checksum": True})],
    "gzip": [("gzip", {"level": 0})],
    "zlib": [("numcodecs.zlib", {"level": 0})],
    "crc32c": [("crc32c", {})],
    "crc32c, then zstd": [("crc32c", {}), ("zstd", {"level": 1, "checksum": False})],
    "Blosc, then crc32c": [("blosc", {"cname": "lz4", "shuffle": "shuffle"}), ("crc32c", {})],
}


@pytest.mark.parametrize("codecs", CHECKED)
def test_one_wrong_bit_fails_the_checksum_even_outside_the_block(acc, tmp_path, codecs):
    array, path = arrays.open(zarr_with(tmp_path, *CHECKED[codecs])), tmp_path / "c/0/0"
    chunk = bytearray(path.read_bytes())
    chunk[-100] ^= 1  # these items do not compress, so the stream still decodes
    path.write_bytes(chunk)
    for index in np.s_[:, :1, (0, 0)]:
        with pytest.raises(ValueError, match=re.escape(f"{path}: chunk (0, 0) is ") + ".*checksum"):
            kit.read(acc, array[index])
    kit.assert_same(kit.read(acc, array[2:]), ITEMS[2:])


@settings(max_examples=30)
@given(st.integers(1, 70_000), st.sampled_from([0, 1, 254, 255, None]), st.data())
def test_fletcher32_is_hdf5s(tmp_path_factory, length, byte, data):
    """Sums of 0 and of 65,535 are where implementations differ."""
    h5py, _ = kit.need_hdf5()
    items = kit.values(length, "u1", noise=1) if byte is None else np.full(length, byte, "u1")
    path = tmp_path_factory.mktemp("fletcher") / "a.h5"
    kit.write_hdf5(path, items, (length,), "a checksum alone").file.close()
    with h5py.File(path, "r+") as file, kit.Bytes("cpu") as acc:
        array, (_, chunk) = arrays.open(file["data"]), file["data"].id.read_direct_chunk((0,))
        kit.assert_same(kit.read(acc, array[:]), items)
        as_before_1_6_3 = np.frombuffer(chunk[-4:], "u2").byteswap().tobytes()
        file["data"].id.write_direct_chunk((0,), chunk[:-4] + as_before_1_6_3)
        kit.assert_same(kit.read(acc, array[:]), file["data"][:])
        (harmed := bytearray(chunk))[data.draw(st.integers(0, length + 3))] ^= 2
        file["data"].id.write_direct_chunk((0,), bytes(harmed))
        with pytest.raises(ValueError, match="checksum does not match"):
            kit.read(acc, array[:])


def zstd(data):
    return pytest.importorskip("zstandard").compress(data)


ENCODERS = {"zstd": zstd, "gzip": gzip.compress, "zlib": zlib.compress}


@pytest.mark.parametrize("nbytes", [0, 9_999, 10_001, 1 << 25])
@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.usefixtures("zstd_on_device")
def test_a_chunk_must_decode_to_its_size(acc, tmp_path, codec, nbytes):
    array = as_a_chunk(tmp_path / "a", ENCODERS[codec](bytes(nbytes)), 10_000, {"id": codec})
    with pytest.raises(ValueError, match=r"a/0: chunk \(0,\) is damaged: .* its size"):
        kit.read(acc, array[:])


@pytest.mark.parametrize(
    ("codec", "between"), [("gzip", bytes(3)), ("zstd", b"\x50\x2a\x4d\x18\1\0\0\0?")]
)
@pytest.mark.usefixtures("zstd_on_device")
def test_a_chunk_may_have_several_frames(acc, tmp_path, codec, between):
    stream = between.join(map(ENCODERS[codec], [b"one, ", b"two"])) + between
    array = as_a_chunk(tmp_path / "a", stream, 8, {"id": codec})
    assert kit.read(acc, array[:]).tobytes() == b"one, two"


@pytest.mark.parametrize("skipped", range(1, 8))
def test_an_hdf5_chunk_may_have_skipped_any_filters(acc, tmp_path, skipped):
    h5py, _ = kit.need_hdf5()
    filters = [("shuffle", True), ("compression", "gzip"), ("fletcher32", True)]
    kept = dict(pair for bit, pair in enumerate(filters) if not skipped >> bit & 1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", data=ITEMS, chunks=CHUNKS, **dict(filters))
        other = file.create_dataset("other", data=ITEMS, chunks=CHUNKS, **kept)
        dataset.id.write_direct_chunk((2, 0), other.id.read_direct_chunk((2, 0))[1], skipped)
    array = arrays.open(h5py.File(tmp_path / "a.h5")["data"])
    for index in np.s_[:, 3:]:
        kit.assert_same(kit.read(acc, array[index]), ITEMS[index])


@pytest.mark.parametrize("codec", ["shuffle, gzip, checksum", "blosc, zstd", "bitshuffle, zstd"])
def test_whole_chunks_cross_the_link_still_shuffled(acc, tmp_path, codec):
    items = kit.values((6, 20_000), "u4", noise=0)
    block = arrays.open(kit.write_hdf5(tmp_path / "a.h5", items, (2, 10_000), codec))[:]
    block.load(memory := np.empty(block.nbytes, np.uint8))
    assert len(memory) == items.nbytes
    first_chunk = memory[:80_000], items[:2, :10_000].copy().view(np.uint8).ravel()
    assert not np.array_equal(*first_chunk)
    assert len({int(np.unpackbits(bytes_).sum()) for bytes_ in first_chunk}) == 1
    kit.assert_same(kit.read(acc, block), items)


def test_the_route_is_named_with_its_reason(tmp_path):
    def route_of(codec):
        array = arrays.open(kit.write_hdf5(tmp_path / codec, ITEMS, CHUNKS, codec))
        assert (array.why_not_on_device or "device") in repr(array)
        return array.route, array.why_not_on_device

    assert route_of("lz4") == ("device", None)
    assert re.fullmatch(r"host .*\(zlib\)\. .* readers' threads\.", " ".join(route_of("gzip")))
    assert re.fullmatch(r"library .*\(32000\)\. .* own library\.", " ".join(route_of("lzf")))


def test_a_chunk_that_is_compressed_twice_is_for_its_library(acc, tmp_path):
    array = arrays.open(zarr_with(tmp_path, *CHECKED["zstd"], *CHECKED["gzip"]))
    assert array.route == "library" and "more than once" in array.why_not_on_device
    kit.assert_same(kit.read(acc, array[:]), ITEMS)


def test_a_chunks_file_that_cannot_be_read_is_named(acc, tmp_path):
    array = arrays.open(zarr_with(tmp_path, *CHECKED["zstd"]))
    (path := tmp_path / "c/1/0").unlink()
    path.symlink_to(path)
    with pytest.raises(OSError, match="symbolic links") as caught:
        kit.read(acc, array[:])
    assert caught.value.filename == str(path)


def test_idle_cores_share_a_block_that_is_alone(acc, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_CORES", 3)
    monkeypatch.setattr(host_route, "_WAVE", 1)
    all_three, call = threading.Barrier(3, timeout=60), host_route.ASSEMBLE.call

    def together(*arguments):
        all_three.wait()
        return call(*arguments)

    monkeypatch.setattr(host_route.ASSEMBLE, "call", together)
    array = arrays.open(zarr_with(tmp_path, *CHECKED["zstd"]))
    kit.assert_same(kit.read(acc, array[:]), ITEMS)
    for row in range(3):  # so that the error is a helper's at least once
        sound = (path := tmp_path / f"c/{row}/0").read_bytes()
        path.write_bytes(sound[:-1])
        with pytest.raises(ValueError, match=rf"chunk \({row}, 0\)"):
            kit.read(acc, array[:])
        path.write_bytes(sound)
    assert not [thread for thread in threading.enumerate() if "helper" in thread.name]

"""The kernels that decode zstd, against libzstd."""

import hashlib
import json
import zipfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.filters.sanitizer import run_sanitized
from vppacc.codecs.codec import BAD_BLOCK, BAD_ROW, FOR_HOST, UNCOMPRESSED
from vppacc.codecs.zstd import ZSTD, launching

zstandard = pytest.importorskip("zstandard")
from tests.codecs import kit  # noqa: E402

ROOM = 140_000


class Decoder(vpp.VPP_ACC):
    def kernel(self, source, table, nbytes):
        target = self.xp.zeros(nbytes, np.uint8)
        return ZSTD.decode(self, source, table, target), target


@pytest.fixture(params=[32, 256, 1024])
def decode(request, device):
    """With each size of thread block."""
    if device == "cpu":
        pytest.skip("libzstd decodes there")

    def decode(streams, rooms):
        source, table, target = kit.laid_out(streams, rooms)
        return kit.outcomes(table, *acc.submit(source, table, len(target)).result())

    threads = mock.patch.object(launching, "_threads_for", return_value=request.param)
    with Decoder(device) as acc, threads:
        yield decode


def test_rare_streams(decode):
    streams = [*kit.RARE_STREAMS.values()]
    expected = [kit.by_libzstd(stream, ROOM) for stream in streams]
    assert decode(streams, [len(data) for data in expected]) == expected


def test_bad_streams_harm_no_others(decode):
    bad = [*kit.BAD_STREAMS.values()]
    assert [kit.by_libzstd(stream, ROOM) for stream in bad] == [None] * len(bad)
    sound, data = kit.stream_of(np.random.default_rng(1), 3000)
    found = decode([sound, *bad, sound], [len(data), *[2000] * len(bad), len(data)])
    assert found == [data, *[BAD_BLOCK] * len(bad), data]


def test_frames_of_several_full_blocks(decode):
    data = kit.content(np.random.default_rng(2), 300_000)
    streams = [zstandard.ZstdCompressor(n, write_checksum=True).compress(data) for n in (1, 19)]
    assert decode(streams, [len(data)] * 2) == [data] * 2


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([10, 1000, 30_000]), st.integers(1, 40))
def test_what_libzstd_writes(seed, size, count):
    rng = np.random.default_rng(seed)
    streams, contents = zip(*(kit.stream_of(rng, size // count) for _ in range(count)), strict=True)
    assert kit.by_kernels(streams, [*map(len, contents)]) == [*contents]


def test_checksums_of_every_ragged_size():
    contents = [np.random.default_rng(size).bytes(size) for size in range(100)]
    streams = [*map(zstandard.ZstdCompressor(write_checksum=True).compress, contents)]
    assert kit.by_kernels(streams, range(100)) == contents
    wrong = [stream[:-1] + bytes([stream[-1] ^ 1]) for stream in streams]
    assert kit.by_kernels(wrong, range(100)) == [BAD_BLOCK] * 100


@pytest.mark.parametrize("states_size", [False, True])
def test_a_stream_keeps_to_its_room(states_size):
    data = kit.content(np.random.default_rng(3), 2000)
    stream = zstandard.ZstdCompressor(write_content_size=states_size).compress(data)
    assert kit.by_kernels([stream] * 4, [0, 1999, 2000, 2001]) == [BAD_BLOCK] * 2 + [data] * 2


def test_what_is_left_to_the_host():
    needs_dictionary = kit.made_frame((kit.RAW, b"abc"), header=b"\x01\x38\x07")
    assert kit.by_kernels([needs_dictionary], [3]) == [FOR_HOST]
    crumbs = kit.made_frame(*[(kit.RAW, b"a")] * 2000)
    assert kit.by_kernels([crumbs], [2000]) == [FOR_HOST]


def test_stored_rows_and_bad_ones():
    source, target = np.arange(100, dtype=np.uint8), np.zeros(30, np.uint8)
    rows = [(5, 9 + UNCOMPRESSED, 0, 10), (0, 11 + UNCOMPRESSED, 10, 10), (0, UNCOMPRESSED, 0, 0)]
    table = np.array([*rows, (0, -1, 20, 5), (99, 2, 20, 5), (0, 9, 26, 5)])
    found = kit.outcomes(table, ZSTD.decode(kit.ON_HOST, source, table, target), target)
    assert found == [bytes(range(5, 14)), BAD_BLOCK, b"", BAD_ROW, BAD_ROW, BAD_ROW]


def test_streams_that_others_wrote(data):
    listed = json.loads((data / "codecs/manifest.json").read_text())["streams"]
    entries = [entry for entry in listed if entry["codec"] == "zstd"]
    assert len(entries) > 100
    for entry in entries:
        with zipfile.ZipFile(data / "codecs" / entry["file"]) as archive:
            (found,) = kit.by_kernels([archive.read(entry["name"])], [entry["decoded_size"]])
        assert isinstance(found, bytes), entry
        assert hashlib.sha256(found).hexdigest() == entry["sha256"], entry


@pytest.mark.parametrize("name", ["dickens", "mr", "nci", "xml"])
def test_every_level_on_silesia(data, name):
    with zipfile.ZipFile(data / f"silesia/{name}.zip") as archive:
        whole = archive.read(name)
    parts = {level: whole[(level + 5) * 150_000 :][:150_000] for level in range(-5, 23)}
    streams = [zstandard.compress(part, level) for level, part in parts.items()]
    assert kit.by_kernels(streams, [150_000] * len(parts)) == [*parts.values()]


def test_damage_under_address_sanitizer():
    assert run_sanitized("tests.codecs.fuzz", "address,undefined").stdout == "as libzstd\n"

"""Other programs read what every device writes, and every device reads what they write."""

import io

import numpy as np
import pytest
from hypothesis import given, settings

from tests.filters.lz4 import samples, tables
from tests.filters.lz4.samples import KIB, STORED, converted, header, mixed, tool, word
from vppacc.filters import lz4

DATA = mixed(210 * KIB)

READERS = {
    "tool": lambda frame: tool("-d", data=frame),
    "python-lz4": lambda frame: pytest.importorskip("lz4.frame").decompress(frame),
    "pyarrow": samples.pyarrow_decompress,
}


def flushed_often(data, **options):
    """A frame whose blocks are all partly filled."""
    frame = pytest.importorskip("lz4.frame")
    writer = frame.LZ4FrameCompressor(auto_flush=True, block_size=7, **options)
    start = writer.begin()
    blocks = [writer.compress(data[i : i + 9001]) for i in range(0, len(data), 9001)]
    return b"".join([start, *blocks, writer.flush()])


def linked_by_pyarrow(data):
    pytest.importorskip("lz4")
    return samples.pyarrow_compress(data)


def linked_by_tool(data):
    pytest.importorskip("lz4")
    return tool("-B4", "-BD", "-BX", data=data)


WRITERS = {
    "tool": lambda data: tool(data=data),
    "tool, every check": lambda data: tool("-B4", "-BX", data=data),
    "tool, no check": lambda data: tool("-B5", "--no-frame-crc", data=data),
    "tool, high compression": lambda data: tool("-9", "-B6", data=data),
    "tool, odd block size": lambda data: tool("-B10001", data=data),
    "tool, linked": linked_by_tool,
    "tool, legacy": lambda data: tool("-l", data=data),
    "python-lz4": samples.python_lz4,
    "python-lz4, independent": lambda data: samples.python_lz4(data, block_linked=False),
    "partly filled": lambda data: flushed_often(data, block_linked=False),
    "partly filled, linked": lambda data: flushed_often(data, content_checksum=True),
    "pyarrow": linked_by_pyarrow,
}


@pytest.mark.parametrize("reader", READERS)
def test_others_read_ours(compressor, reader):
    edges = [*range(33), *range(64 * KIB - 13, 64 * KIB + 14)]
    inputs = [DATA, *(b"a" * size for size in edges)]
    frames = [converted(compressor, data) for data in inputs]
    assert [READERS[reader](frame) for frame in frames] == inputs


def test_the_tool_reads_blocks_that_are_crowded_with_matches(compressor):
    """Words of four bytes, in any order, give as many matches as a window can hold."""
    chance = np.random.default_rng(0)
    words = chance.choice(chance.integers(2**32, size=200, dtype=np.uint32), 20_000).tobytes()
    rows = [tables.table(form, 70 * KIB) for form in tables.FORMS]
    for data in words, *(words[:size] for size in range(2000, 2040)), *rows:
        assert tool("-d", data=converted(compressor, data)) == data


@pytest.mark.parametrize("writer", WRITERS)
def test_we_read_theirs(decompressor, writer, tmp_path):
    frame = WRITERS[writer](DATA)
    assert converted(decompressor, frame) == DATA
    (tmp_path / "in").write_bytes(frame)
    decompressor.convert(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == DATA


@pytest.mark.parametrize("padding", [0, 100 * KIB], ids=["stream", "file"])
def test_frames_of_every_kind_follow_each_other(decompressor, padding, tmp_path):
    one, two, three = samples.text(900), samples.text(70 * KIB, seed=1), b"three"
    stored = header() + word(STORED) + word(STORED | 5) + three + word(0)
    frames = [
        samples.skippable(bytes(padding)),
        tool("-l", data=one),
        tool("-l", data=two),
        tool(data=b""),
        stored,
        samples.skippable(b"", 15),
        tool("-l", data=three),
        samples.skippable(b"the end"),
    ]
    (tmp_path / "in").write_bytes(b"".join(frames))
    decompressor.convert(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == one + two + three + three


def test_a_file_of_skippable_frames_is_empty(decompressor):
    assert converted(decompressor, samples.skippable(b"note")) == b""


def test_frames_of_the_reference_implementation(decompressor, data):
    paths = sorted((data / "lz4").glob("*.lz4"))
    assert paths
    for path in paths:
        output = io.BytesIO()
        decompressor.convert(path, output)
        assert output.getvalue() == samples.pyarrow_decompress(path.read_bytes())


@settings(max_examples=25)
@given(data=samples.repetitive())
def test_round_trip(compressor, decompressor, data):
    frame = converted(compressor, data)
    assert samples.pyarrow_decompress(frame) == data
    assert converted(decompressor, frame) == data
    assert converted(decompressor, samples.pyarrow_compress(data)) == data


def test_the_kernel_writes_the_same_bytes_on_a_gpu_as_on_the_host(device):
    if device != "cuda":
        pytest.skip("compares cuda with emu")
    with lz4.Compressor("cuda") as gpu, lz4.Compressor("emu") as emulated:
        assert converted(gpu, DATA) == converted(emulated, DATA)

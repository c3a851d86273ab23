"""A cut or damaged file is an error that gives the place, and never an access out of bounds."""

import io
import os
import tracemalloc

import pytest

from tests.filters.lz4 import samples
from tests.filters.lz4.samples import KIB, STORED, converted, frame_of, header, word
from tests.filters.sanitizer import run_sanitized
from vppacc.filters import lz4

GOOD = b"\x10a"
BAD_BLOCKS = {
    "literals past the input": b"\x50abcd",
    "length that never ends": b"\xf0" + b"\xff" * 40,
    "half an offset": b"\x10a\x01",
    "offset before the start": b"\x10a\x02\x00\xc0" + b"twelve bytes",
    "ends in a match": b"\x10a\x01\x00",
    "more than the block size": b"\x1fa\x01\x00" + b"\xff" * 257 + b"\x00\xc0" + b"twelve bytes",
}
BAD_FILES = {
    "empty, so not": b"",
    "not an LZ4 file": b"plain text",
    "byte 4: the frame's header is not valid": header(flags=0xA0),
    "byte 4: the checksum of the frame's header": header()[:-1] + b"\0",
    "needs a dictionary": header(flags=0x61, extra=word(7)) + word(0),
    "byte 7: a block is larger": header() + word(64 * KIB + 1),
    "byte 17: no frame starts here": frame_of(GOOD) + b"junk",
    "byte 19, inside a frame": frame_of(GOOD) + b"\x04\x22",
    "byte 11, inside a frame": word(0x184D2A50) + word(2**32 - 1) + b"abc",
    "holds 1 bytes, but declares 2": frame_of(GOOD, flags=0x68, extra=word(2) + word(0)),
    "byte 21: the checksum of the frame that": frame_of(GOOD, flags=0x64) + word(1),
    "byte 7: a block's checksum": header(flags=0x70) + word(STORED | 1) + b"a" + word(1) + word(0),
    "byte 4: a block does not decode": word(0x184C2102) + word(0),
}


@pytest.mark.parametrize("fault", BAD_BLOCKS)
def test_a_bad_block_is_located(decompressor, fault):
    with pytest.raises(lz4.FrameError, match="damaged at byte 13: a block does not decode"):
        converted(decompressor, frame_of(GOOD, BAD_BLOCKS[fault], GOOD))


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_frame_is_explained(decompressor, message):
    with pytest.raises(lz4.FrameError, match=message):
        converted(decompressor, BAD_FILES[message])


def test_linked_blocks_are_checked_too(decompressor):
    frame = bytearray(samples.python_lz4(samples.text(200 * KIB), block_checksum=True))
    frame[100] ^= 1
    with pytest.raises(lz4.FrameError, match="byte 15: a block's checksum"):
        converted(decompressor, frame)
    with pytest.raises(lz4.FrameError, match="byte 13: a block does not decode"):
        converted(decompressor, frame_of(GOOD, BAD_BLOCKS["half an offset"], flags=0x40))


def test_every_cut_is_noticed():
    frame = frame_of(GOOD, GOOD, flags=0x6C, extra=word(2) + word(0)) + word(0)
    for end in range(1, len(frame)):
        with pytest.raises(lz4.FrameError, match=f"cut short at byte {end},"):
            list(lz4.FrameReader(io.BytesIO(frame[:end])))


@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_file_is_named_and_leaves_no_output(compressor, decompressor, harm, tmp_path):
    frame = bytearray(converted(compressor, samples.noise(300 * KIB)))
    if harm == "cut":
        del frame[-1000:]
    else:
        frame[-1000] ^= 1
    (tmp_path / "harmed.lz4").write_bytes(frame)
    with pytest.raises(lz4.FrameError, match=r"harmed\.lz4.* at byte \d{6}"):
        decompressor.convert(tmp_path / "harmed.lz4", tmp_path / "out")
    assert os.listdir(tmp_path) == ["harmed.lz4"]


def test_declared_sizes_do_not_decide_what_is_allocated():
    frame = frame_of(*[GOOD] * 100, flags=0x68, size_code=0x70, extra=b"\xff" * 8)
    tracemalloc.start()
    try:
        (blocks,) = lz4.FrameReader(io.BytesIO(frame))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(peak, blocks.capacity) < 255 * len(frame)


def test_the_kernels_stay_in_bounds_under_address_sanitizer():
    pytest.importorskip("lz4")
    done = run_sanitized("tests.filters.lz4.fuzz", "address,undefined")
    assert done.stdout == "both properties hold\n"

"""A cut or damaged file is an error that gives the place, and never an access out of bounds."""

import gzip
import io
import lzma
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


BLOCKS = [samples.text(64 * KIB, seed) for seed in range(6)]


def block_of(data):
    return pytest.importorskip("lz4.block").compress(data, store_size=False)


def spoil(frame, share):
    at = int((len(frame) - 1) * share)
    return frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]


def checked_frame(**options):
    return samples.python_lz4(b"".join(BLOCKS), **{"block_linked": False} | options)


# What each harm leaves of the file, and how many blocks come before it.
HARMS = {
    "cut": lambda: (checked_frame()[:-100], 5),
    "cut end mark": lambda: (checked_frame()[:-1], 6),
    "cut linked": lambda: (checked_frame(block_linked=True)[:-100], 5),
    "block checksum": lambda: (spoil(checked_frame(block_checksum=True), 0.25), 1),
    "content checksum": lambda: (spoil(checked_frame(content_checksum=True), 1), 6),
    "bad block": lambda: (
        frame_of(*map(block_of, BLOCKS[:3]), b"\x50abcd", block_of(BLOCKS[3])),
        3,
    ),
    "junk after it": lambda: (checked_frame() + b"junk", 6),
}


@pytest.mark.parametrize("kind", ["stream", "file"])
@pytest.mark.parametrize("harm", HARMS)
def test_an_open_target_gets_every_sound_block_before_the_damage(
    decompressor, harm, kind, tmp_path
):
    packed, sound = HARMS[harm]()
    if not harm.startswith("cut"):
        packed += checked_frame()
    (tmp_path / "in").write_bytes(packed)
    source = tmp_path / "in" if kind == "file" else io.BytesIO(packed)
    with open(tmp_path / "out", "w+b") if kind == "file" else io.BytesIO() as target:
        with pytest.raises(lz4.FrameError):
            decompressor.convert(source, target)
        target.seek(0)
        assert target.read() == b"".join(BLOCKS[:sound])


def test_a_frame_made_with_a_dictionary_is_not_called_damaged(decompressor, tmp_path):
    (tmp_path / "dictionary").write_bytes(BLOCKS[0])
    for options in [], ["-B4", "-BD"]:
        packed = samples.tool("-D", tmp_path / "dictionary", *options, data=b"".join(BLOCKS))
        with pytest.raises(lz4.FrameError, match=r"probably needs a dictionary.*lz4 -d -D"):
            converted(decompressor, packed)


@pytest.mark.parametrize("prefix", [b"", word(1000), word(1000)[::-1] * 2])
@pytest.mark.parametrize("data", [b"a short text", BLOCKS[0], samples.noise(5000)], ids=len)
def test_a_bare_block_is_called_one(decompressor, prefix, data):
    with pytest.raises(lz4.FrameError, match=r"not an LZ4 file.*probably a bare LZ4 block"):
        converted(decompressor, prefix + block_of(data))


@pytest.mark.parametrize(
    ("encode", "advice"),
    [
        (gzip.compress, "it looks like gzip data"),
        (lzma.compress, "it looks like xz data"),
        (bytes, "check its format"),
        (lambda data: bytes(len(data)), "check its format"),
        (lambda data: b"\xff" * len(data), "check its format"),
    ],
)
def test_other_data_is_not_called_a_bare_block(decompressor, encode, advice):
    with pytest.raises(lz4.FrameError, match=f"not an LZ4 file.*; {advice}"):
        converted(decompressor, encode(BLOCKS[0]))

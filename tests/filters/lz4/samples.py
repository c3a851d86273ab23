"""Data to compress, frames made by hand, and the other programs that read and write LZ4."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import strategies as st
from xxhash import xxh32_intdigest

KIB = 1 << 10
STORED = 1 << 31


_rng = np.random.default_rng(0)
_WORDS = [_rng.integers(97, 123, size, np.uint8).tobytes() for size in _rng.integers(1, 12, 2000)]


def text(size, seed=0):
    """Words of very different frequencies, so that matches come near and far, short and long."""
    ranks = np.random.default_rng(seed).zipf(1.2, size // 2 + 1) % len(_WORDS)
    return b" ".join(_WORDS[rank] for rank in ranks.tolist())[:size]


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def mixed(size):
    """Text, blocks that do not compress, and runs."""
    third = size // 3
    return (text(third) + noise(third) + b"ab" * 500).ljust(size)[:size]


DATA = mixed(200 * KIB)
"""What the file `a` holds in the commands' tests."""


@st.composite
def repetitive(draw):
    """Literals and copies, with lengths around every one at which the format or a warp changes."""
    lengths = st.integers(0, 40) | st.sampled_from([127, 128, 148, 269, 270, 273, 274, 525, 3000])
    data = bytearray()
    for literals, offset, length in draw(
        st.lists(st.tuples(lengths, lengths, lengths), max_size=80)
    ):
        data += noise(literals, seed=len(data))
        if 0 < offset <= len(data):
            data += (data[-offset:] * (length // offset + 1))[:length]
    return bytes(data)


def word(value):
    return value.to_bytes(4, "little")


def header(flags=0x60, size_code=0x40, extra=b""):
    descriptor = bytes([flags, size_code]) + extra
    return word(0x184D2204) + descriptor + bytes([xxh32_intdigest(descriptor) >> 8 & 255])


def frame_of(*blocks, **options):
    """A frame without checksums around blocks that are given already encoded."""
    return header(**options) + b"".join(word(len(block)) + block for block in blocks) + word(0)


def _length_bytes(length):
    return b"\xff" * ((length - 15) // 255) + bytes([(length - 15) % 255]) if length >= 15 else b""


def sequence(literals, offset=None, match_length=4):
    """A part of a block. The last one has no offset."""
    token = bytes([min(len(literals), 15) << 4 | min(match_length - 4, 15)])
    start = token + _length_bytes(len(literals)) + literals
    if offset is None:
        return start
    return start + offset.to_bytes(2, "little") + _length_bytes(match_length - 4)


def skippable(payload, number=0):
    return word(0x184D2A50 + number) + word(len(payload)) + payload


def tool(*arguments, data):
    if not shutil.which("lz4"):
        pytest.skip("needs the lz4 tool")
    done = subprocess.run(["lz4", "-c", *arguments], input=data, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python_lz4(data, **options):
    return pytest.importorskip("lz4.frame").compress(data, **options)


def liblz4_decode(block, room):
    """A bare block's content, or `None` if it is refused."""
    codec = pytest.importorskip("lz4.block")
    try:
        return codec.decompress(block, uncompressed_size=room)
    except codec.LZ4BlockError:
        return None


def pyarrow_compress(data):
    return pytest.importorskip("pyarrow").compress(data, "lz4", asbytes=True)


def pyarrow_decompress(frame):
    pyarrow = pytest.importorskip("pyarrow")
    return pyarrow.CompressedInputStream(pyarrow.BufferReader(frame), "lz4").read()


def converted(acc, data):
    """What a `Compressor` or a `Decompressor` makes of a stream."""
    output = io.BytesIO()
    acc.convert(io.BytesIO(data), output)
    return output.getvalue()

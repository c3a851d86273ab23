"""Properties of the kernels, which test_damage.py runs under AddressSanitizer.

The codec is called outside a run, one block at a time, so that every array is an
allocation of its exact size. `python -m tests.filters.lz4.fuzz 5000 200` tries 5,000
examples, and damages the block of each in 200 ways.
"""

import io
import sys

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.filters.lz4 import samples
from vppacc.filters import lz4

EXAMPLES, MUTATIONS = map(int, sys.argv[1:] or (60, 12))
EMU = lz4.Compressor("emu")
thorough = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def skewed(data, skew):
    """An array that starts `skew` bytes off alignment and ends where its allocation does."""
    return np.frombuffer(bytes(skew) + data, np.uint8).copy()[skew:]


def compress(data, skew):
    target = skewed(bytes(lz4.compress_bound(len(data))), skew)
    frame = io.BytesIO()
    with lz4.FrameWriter(frame):
        frame.write(target[: lz4.compress_blocks(EMU, skewed(data, skew), target)])
    return frame.getvalue()


def decompress(frame, skew=0):
    """The frame's content, or `None` if it is refused."""
    content = b""
    try:
        for blocks in lz4.FrameReader(io.BytesIO(frame), batch_size=1):
            source = skewed(b"".join(blocks._layout.pieces), skew)
            target = skewed(bytes(blocks.capacity), skew)
            size = lz4.decompress_blocks(EMU, source, blocks, target)
            blocks.verify(size, target)
            content += target[:size].tobytes()
    except lz4.FrameError:
        return None
    return content


def harmed(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        data[rng.integers(len(data))] = rng.choice([0, 15, 240, 255, rng.integers(256)])
    return bytes(data[: rng.choice([len(data), len(data), rng.integers(len(data)) + 1])])


@thorough
@given(samples.repetitive(), st.integers(0, 3))
@example(samples.noise(65536 + 1), 1)
@example(samples.text(65536 + 12), 2)
@example(bytes(65536), 3)
def round_trip(data, skew):
    frame = compress(data, skew)
    assert frame == compress(data, 0)
    assert decompress(frame, skew) == data


@thorough
@given(samples.repetitive(), st.integers(0, 2**32))
def damage(data, seed):
    rng = np.random.default_rng(seed)
    data += samples.text(300, seed) * 2
    frame = compress(data, 0)
    for skew in range(4):
        assert decompress(harmed(frame, rng), skew) in (None, data)
    for _ in range(MUTATIONS):  # with no checksum in the way, the damage reaches the decoder
        block = harmed(frame[11:-8], rng)
        assert decompress(samples.frame_of(block)) == samples.liblz4_decode(block, 65536)


round_trip()
damage()
print("both properties hold")

"""A block that breaks the format's rules gets liblz4's verdict, on every device."""

import numpy as np
import pytest

from tests.filters.lz4.samples import converted, frame_of, liblz4_decode, noise, sequence
from tests.filters.lz4.test_bare_blocks import decode
from vppacc.filters import lz4


def borderline_block(rng):
    """A block and a room, with lengths around every one at which a rule begins to apply."""
    block, size = b"", 0
    for _ in range(rng.integers(0, 4)):
        literals = noise(rng.choice([rng.integers(18), 14, 40]), seed=size)
        size += len(literals)
        match_length = int(rng.choice([rng.integers(4, 21), 18, 273, 274]))
        offset = int(rng.choice([0, 1, 7, 8, size, size, size, size + 1]))
        block += sequence(literals, offset, match_length)
        size += match_length
    literals = noise(rng.choice([rng.integers(7), rng.integers(17)]))
    block += sequence(literals, match_length=rng.choice([4, 9]))
    spare = rng.choice([0, 0, rng.integers(-1, 14), rng.integers(80)])
    return block, max(0, size + len(literals) + int(spare))


def test_an_offset_of_zero_gives_zeros_as_in_the_tool(decompressor):
    block = sequence(b"abcd", offset=0) + sequence(b"x" * 12)
    assert converted(decompressor, frame_of(block)) == b"abcd" + bytes(4) + b"x" * 12


def test_too_few_last_literals_are_refused_as_in_the_tool(decompressor):
    block = sequence(b"abcd", offset=1, match_length=51) + sequence(b"x")
    with pytest.raises(lz4.FrameError, match="does not decode"):
        converted(decompressor, frame_of(block))


def test_borderline_blocks_get_the_verdict_of_liblz4(device):
    rng = np.random.default_rng(0)
    blocks, rooms = zip(*(borderline_block(rng) for _ in range(4000)), strict=True)
    sizes = [len(block) for block in blocks]
    starts, places = np.cumsum(sizes) - sizes, np.cumsum(rooms) - rooms
    table = np.stack([starts, sizes, places, rooms], axis=1)
    statuses, target = decode(device, b"".join(blocks), table, sum(rooms))
    found = [
        None if status == lz4.BAD_BLOCK else target[place : place + status]
        for status, place in zip(statuses, places, strict=True)
    ]
    assert found == [*map(liblz4_decode, blocks, rooms)]
    assert 1000 < found.count(None) < 3000

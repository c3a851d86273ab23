"""Seeded damage to zstd streams, which test_zstd.py decodes under AddressSanitizer.

Whatever the kernels accept, libzstd must decode to the same bytes. Many streams share a launch,
with poisoned gaps between them, and sound ones among them show any harm to the scratch memory.
`python -m tests.codecs.fuzz 1000000` tries more cases, and a second number is another seed.
"""

import collections
import ctypes
import itertools
import random
import sys
from unittest import mock

import numpy as np

from tests.codecs import kit
from vppacc.codecs.codec import FOR_HOST
from vppacc.codecs.zstd import ZSTD, launching

CASES, SEED = map(int, [*sys.argv[1:], 0][:2] if sys.argv[1:] else (3000, 0))
MUTATIONS, STREAMS_IN_A_LAUNCH, GAP = 25, 8, 64
THREADS = [1024, 256, 256, *[32] * 29]
SIZES = [30, 300, 300, 1500, 1500, 5000]
SMALL_MADE = [s for s in (kit.RARE_STREAMS | kit.BAD_STREAMS).values() if len(s) > 8]


def harmed(stream, other, chance):
    """Headers and tables are at a frame's start, and a stream of bits begins at its end."""
    stream = bytearray(stream)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at = chance.randrange(min(len(stream), chance.choice([12, 40, 1 << 20, 1 << 20])) or 1)
        at = max(0, len(stream) - 1 - at) if chance.random() < 0.3 else at
        old, count = (stream[at : at + 1] or b"\0")[0], chance.randrange(1, 9)
        how = chance.choices(range(6), [10, 3, 3, 1, 1, 1])[0]
        if how < 3:
            flipped, near = old ^ 1 << chance.randrange(8), (old + chance.choice([-1, 1])) % 256
            anything = chance.choice([0, 127, 128, 255, chance.randrange(256)])
            stream[at : at + 1] = [(flipped, near, anything)[how]]
        elif how == 3:
            stream[at : at + count] = chance.randbytes(chance.choice([0, count, count + 1]))
        elif how == 4:
            piece = other[chance.randrange(len(other)) :][: count * 4]
            stream[at : at + len(piece)] = piece
        else:
            del stream[at:]
    return bytes(stream)


def decode_between_gaps(streams, rooms):
    asan = ctypes.CDLL(None)
    source, table, target = kit.laid_out(streams, rooms, GAP)
    for array, ranges in (source, table[:, :2]), (target, table[:, 2:]):
        address = array.ctypes.data
        asan.__asan_poison_memory_region(ctypes.c_void_p(address), ctypes.c_size_t(len(array)))
        for start, size in ranges.tolist():
            asan.__asan_unpoison_memory_region(
                ctypes.c_void_p(address + start), ctypes.c_size_t(size)
            )
    statuses = ZSTD.decode(kit.ON_HOST, source, table, target)
    for array in source, target:  # NumPy keeps small allocations for its next arrays.
        address = ctypes.c_void_p(array.ctypes.data)
        asan.__asan_unpoison_memory_region(address, ctypes.c_size_t(len(array)))
    return kit.outcomes(table, statuses, target)


def verdicts_of_a_launch(rng, chance):
    sound = [kit.stream_of(rng, chance.choice(SIZES)) for _ in range(STREAMS_IN_A_LAUNCH)]
    seeds = [(stream, len(data)) for stream, data in sound] + [(chance.choice(SMALL_MADE), 2000)]
    cases = []
    for stream, size in seeds:
        cases.append((stream, size))
        for _ in range(MUTATIONS):
            room = chance.choice([size, size, size + 300, chance.randrange(size + 1)])
            cases.append((harmed(stream, chance.choice(seeds)[0], chance), room))
    found = decode_between_gaps(*zip(*cases, strict=True))
    assert found[:: MUTATIONS + 1][:-1] == [data for _, data in sound]
    del cases[:: MUTATIONS + 1], found[:: MUTATIONS + 1]
    for (stream, room), ours in zip(cases, found, strict=True):
        theirs = kit.by_libzstd(stream, room)
        if isinstance(ours, bytes):
            assert ours == theirs, f"{stream.hex()} in a room of {room}"
            yield "equal"
        elif ours == FOR_HOST:
            yield "left to the host"
        else:
            yield "refused by both" if theirs is None else "refused by the kernels alone"


verdicts, generators = collections.Counter(), (np.random.default_rng(SEED), random.Random(SEED))
for threads in itertools.takewhile(lambda _: verdicts.total() < CASES, itertools.cycle(THREADS)):
    with mock.patch.object(launching, "_threads_for", return_value=threads):
        verdicts.update(verdicts_of_a_launch(*generators))
assert min(verdicts["equal"], verdicts["refused by both"]) > CASES / 10, verdicts
print(dict(verdicts), file=sys.stderr)
print("as libzstd")

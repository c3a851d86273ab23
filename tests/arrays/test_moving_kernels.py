"""The kernels that list, unshuffle and place, against NumPy, on each of the paths they choose."""

import itertools
import struct

import numpy as np
import pytest

import vppacc as vpp
from vppacc._kernel import kernel_beside
from vppacc.arrays._chunked.coding import Coding
from vppacc.arrays._chunked.cover import Cover
from vppacc.arrays._selection import select
from vppacc.codecs.framings import framing
from vppacc.codecs.shuffles import THREADS, Shuffle, unshuffle
from vppacc.codecs.stages import Kind

UNTOUCHED = 0xA5
MISSING, UNCOMPRESSED = -1, 1 << 62
STRIDE = (32 << 10) - 16  # from one window of list_streams.cu to the next
HEADER, BLOCK, REST = 12, 1 << 20, 3


class Launch(vpp.VPP_ACC):
    def kernel(self, *arrays, function):
        return function(self.xp, *arrays)


@pytest.fixture(params=["emu", "cuda"])
def launch(request):
    """Calls a function with the device's `xp`, and with the arrays on that device."""
    if request.param == "cuda":
        pytest.importorskip("cupy")
    with Launch(request.param) as acc:
        yield lambda function, *arrays: acc.submit(*arrays, function=function).result()


def noise(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


def chunk_of(sizes):
    streams = (struct.pack(">I", size) + b"\xff" * size for size in sizes)
    return bytes(HEADER) + b"".join(streams) + bytes(REST)


def walked(data, start, end, count):
    """The start and the flagged size of each stream, and of the few bytes after them."""
    rows, at = [[0, MISSING]] * (count + 1), start + HEADER
    for number in range(count):
        size = int.from_bytes(data[at : at + 4], "big")
        if at + 4 + size > end:
            return rows
        rows[number], at = [at + 4, size], at + 4 + size
    if at + REST <= end:
        rows[count] = [at, REST + UNCOMPRESSED]
    return rows


def check_listing(launch, cases):
    """A case is a chunk, its number of blocks, and the first and the end of the wanted ones."""
    data = b"".join(case[0] for case in cases)
    chunks, expected, start = [], [], 0
    for chunk, count, first, end in cases:
        header = Kind.BITSHUFFLE, HEADER, BLOCK, count * BLOCK, 1, Shuffle.BY_BITS, 1
        part = start, start + len(chunk), count * BLOCK + REST, first, end, 0, len(expected)
        chunks.append(header + part)
        expected += walked(data, start, start + len(chunk), count)[first:end]
        start += len(chunk)

    def listed(xp, source, table):
        streams, blocks = xp.empty((2, len(expected), 4), np.int64)
        kernel = kernel_beside(framing.__file__, "list_streams.cu", "list_streams")
        kernel(len(table), THREADS, (source, table, streams, blocks))
        return streams

    source = np.frombuffer(data + bytes(-len(data) % framing.VECTOR), np.uint8)
    assert launch(listed, source, np.array(chunks, np.int64))[:, :2].tolist() == expected


@pytest.mark.parametrize("edge", [STRIDE, 2 * STRIDE, 3 * STRIDE])
def test_a_size_word_is_found_on_either_side_of_a_window_edge(launch, edge):
    chunks = [chunk_of([edge + shift, STRIDE - 4, STRIDE - 3, 0, 9]) for shift in range(-24, 4)]
    check_listing(launch, [(chunk + bytes(-len(chunk) % 16), 5, 0, 6) for chunk in chunks])


@pytest.mark.parametrize("count", [1, THREADS - 1, THREADS, THREADS + 1, 700])
def test_the_wanted_streams_are_listed(launch, count):
    chunk = chunk_of(np.random.default_rng(count).choice([0, 1, 150, 2001], count).tolist())
    ranges = (0, count + 1), (0, count), (count // 3, count // 2 + 1), (count, count + 1)
    check_listing(launch, [(chunk, count, *wanted) for wanted in ranges])


def test_streams_are_missing_from_the_first_that_leaves_its_chunk(launch):
    chunk, at = chunk_of([5] * 300), HEADER + 9 * (THREADS - 1)
    cut = [chunk[:end] for end in (HEADER, *range(at, at + 14), *range(-8, 0))]
    sizes = 2**31 - 1, 2**31, 2**32 - 13, 2**32 - 4, 2**32 - 1
    wrong = [chunk[:at] + struct.pack(">I", size) + chunk[at + 4 :] for size in sizes]
    check_listing(launch, [(damaged, 300, 0, 301) for damaged in wrong + cut])


def shuffled(block, item_size, how):
    whole = len(block) - len(block) % item_size
    planes = block[:whole].reshape(-1, item_size)
    if how == Shuffle.BY_BITS:
        planes = np.packbits(np.unpackbits(planes, 1, bitorder="little"), 0, bitorder="little")
    return block if how == Shuffle.NONE else np.append(planes.T, block[whole:])


@pytest.mark.parametrize("how", Shuffle)
@pytest.mark.parametrize("item_size", [1, 2, 3, 4, 8, 16])
def test_blocks_are_unshuffled_at_any_address(launch, how, item_size):
    counts = [0, 8, 2048, 4104] + ([] if how == Shuffle.BY_BITS else [5, 2052, 2063])
    rows, end = [], 0
    for count, skew in itertools.product(counts, [0, 1, 2, 4, 8]):
        place, size = end + -end % 16 + skew, count * item_size + (count + skew + 1) % item_size
        rows.append((place, size, item_size, how))
        end = place + size + 1
    source, expected = np.zeros(end, np.uint8), np.full(end, UNTOUCHED, np.uint8)
    for place, size, *_ in rows:
        expected[place : place + size] = block = noise(size)
        source[place : place + size] = shuffled(block, item_size, how)

    def unshuffled(xp, source, table):
        target = xp.full(end, UNTOUCHED, np.uint8)
        unshuffle(source, table, max(row[1] for row in rows), target)
        return target

    np.testing.assert_array_equal(launch(unshuffled, source, np.array(rows, np.int64)), expected)


BOXES = [
    ((), (), ...),
    ((40_001,), (30_000,), np.s_[3:]),
    ((9, 32, 32), (9, 16, 16), ...),
    ((9, 32, 32), (5, 16, 32), np.s_[1:, 3:]),
    ((3, 21, 48), (1, 21, 48), np.s_[:, 2:, 4:40]),
    ((4, 6, 70), (3, 5, 67), np.s_[:, ::2, 1::3]),
    ((20, 3, 1, 8), (17, 2, 1, 8), np.s_[:, :, :, 5:6]),
    ((12, 24), (8, 24), [0, 1, 2, 5, 7, 8, 11]),
]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16", "S3", ">u2", ">u8", ">c8"])
def test_boxes_are_placed(launch, dtype, order):
    dtype = np.dtype(dtype)
    for shape, sizes, index in BOXES:
        padded = [-(-length // size) * size for length, size in zip(shape, sizes, strict=True)]
        items = noise(int(np.prod(padded)) * dtype.itemsize).view(dtype).reshape(padded)
        chunk = np.empty(sizes, dtype, order)
        cover = Cover(select(shape, index), sizes, chunk.strides, dtype.itemsize)
        decoded = b"".join(
            items[(*map(slice, corner, corner + sizes), ...)].tobytes(order)
            for corner in cover.chunks * np.array(sizes, int)
        )
        boxes, coding = cover.boxes.copy(), Coding([], chunk.nbytes, dtype, None)
        boxes[:, 0] += cover.owners * chunk.nbytes

        def placed(xp, decoded, coding=coding, cover=cover, boxes=boxes):
            output = xp.full(cover.nbytes, UNTOUCHED, np.uint8)
            coding.place(xp, decoded, cover, boxes, output)
            return output

        wanted = items[(*map(slice, shape), ...)][index]
        expected = wanted if dtype.isnative else wanted.byteswap()
        assert launch(placed, np.frombuffer(decoded, np.uint8)).tobytes() == expected.tobytes()

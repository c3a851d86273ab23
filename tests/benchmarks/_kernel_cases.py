"""Work that launches every CUDA kernel of the package in the way that the package does.

Each case's result is checked against another library's: NumPy, liblz4 or h5py.
"""

import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.benchmarks.array_files import open_h5py, pixels
from tests.benchmarks.file_filter import digits
from tests.benchmarks.harness import require
from tests.benchmarks.lz4_speed import OnDevice
from tests.benchmarks.silesia import silesia
from tests.benchmarks.zstd_speed import zstd_on
from vppacc import arrays
from vppacc.codecs.choosing import encoder_for
from vppacc.filters import lz4
from vppacc.filters.file_filter import filter_array
from vppacc.filters.lz4._diagnosis import bad_checksum
from vppacc.filters.lz4._holes import _SEGMENT, find_holes

FULL_SIZE = 256 << 20  # It fills a large GPU with LZ4's warps, and is five times an H100's cache.


class Case(NamedTuple):
    what: str
    nbytes: int
    """Of the data when it is not compressed."""
    job: tuple
    """A function of the accelerator and device arrays, and what is uploaded for it."""
    is_right: Callable


def run_cases(bench, nbytes, rounds=1):
    """Run each case so many times, and yield it after each run whose result was right."""
    with OnDevice("cuda", ncu=1) as acc:
        for cases in filter_cases, lz4_cases, hole_cases, frame_cases, encoding_cases:
            for case in cases(bench, nbytes):
                for _ in range(rounds):
                    result = acc.submit(*case.job).result()
                    assert case.is_right(result), f"{case.what} gave a wrong result"
                    yield case


def filtered(acc, source, drop):
    target = acc.xp.zeros_like(source)
    return target[: filter_array(acc, source, target, drop).item()]


def filter_cases(bench, nbytes):
    """There is an instance of the kernel for each size of item, and others for dropping NaN."""
    for dtype, drop in ("uint8", 0), ("uint16", 0), ("int32", 0), ("float64", np.nan):
        items = digits(nbytes // np.dtype(dtype).itemsize, dtype)
        is_kept = items != 0
        items[~is_kept] = drop
        job, is_right = partial(filtered, drop=drop), partial(np.array_equal, items[is_kept])
        yield Case(f"filtering {dtype}", items.nbytes, (job, items), is_right)


def compressed(acc, data):
    packed = acc.xp.zeros(lz4.compress_bound(len(data)), np.uint8)
    return packed[: lz4.compress_blocks(acc, data, packed)]


def decompressed_and_refusal(acc, packed, blocks):
    data = acc.xp.zeros(blocks.capacity, np.uint8)
    try:
        lz4.decompress_blocks(acc, packed, blocks, data)
    except lz4.FrameError as error:
        return data, str(error)
    return data, None


def lz4_cases(bench, nbytes):
    liblz4, data = require("lz4.frame"), silesia(bench, nbytes)

    def decodes_to_data(packed):
        with lz4.FrameWriter(frame := io.BytesIO()):
            frame.write(packed)
        return liblz4.decompress(frame.getvalue()) == data.tobytes()

    yield Case("compressing Silesia", nbytes, (compressed, data), decodes_to_data)

    # The last block gets a wrong checksum, or a kernel that verified nothing would pass.
    options = {"block_linked": False, "block_checksum": True, "store_size": False}
    frame = bytearray(liblz4.compress(data, **options))
    frame[-5] ^= 1
    (blocks,) = lz4.FrameReader(io.BytesIO(frame), batch_size=2 * nbytes)
    positions = blocks._layout.positions
    refusal = str(bad_checksum(blocks._layout.name, positions[-1]))
    job = partial(decompressed_and_refusal, blocks=blocks)
    yield Case(
        "decompressing Silesia",
        nbytes,
        (job, np.frombuffer(frame, np.uint8)[positions[0] :]),
        lambda result: np.array_equal(result[0][:nbytes], data) and result[1] == refusal,
    )


def hole_cases(bench, nbytes):
    """Every other segment has data, but only in its last byte, so the kernel reads them all."""
    data = np.zeros(nbytes // _SEGMENT * _SEGMENT, np.uint8)
    data[_SEGMENT - 1 :: 2 * _SEGMENT] = 1
    holes = [range(at, at + _SEGMENT) for at in range(_SEGMENT, len(data), 2 * _SEGMENT)]
    yield Case("looking for holes", data.nbytes, (find_holes, data), lambda found: found == holes)


def some_frames(bench, nbytes):
    frame = pixels(bench)
    frame = frame[: max(3, nbytes // 2 // frame[0].nbytes)]
    return np.stack([frame] * bench.size(max(2, nbytes // frame.nbytes), toy=2))


def frame_cases(bench, nbytes):
    h5py, plugin, frames = require("h5py"), require("hdf5plugin"), some_frames(bench, nbytes)
    whole, strips = frames[0].shape, (min(256, frames.shape[1]), frames.shape[2])
    for codec, options, chunk, parts in (
        ("bitshuffle", plugin.Bitshuffle(), whole, {"one frame": np.s_[:1], "frames": np.s_[:]}),
        ("Blosc", plugin.Blosc("lz4"), whole, {"cropped frames": np.s_[:, 1:-1, 1:-1]}),
        ("bitshuffle-zstd", plugin.Bitshuffle(cname="zstd"), whole, {"frames": np.s_[:]}),
        ("Blosc-zstd", plugin.Blosc("zstd"), whole, {"frames": np.s_[:]}),
        ("zstd", plugin.Zstd(), strips, {"frames": np.s_[:]}),
    ):
        with h5py.File(path := bench.folder / f"{codec}.h5", "w") as file:
            file.create_dataset("data", data=frames, chunks=(1, *chunk), **options)
        with (stored := open_h5py(path)).file:
            with zstd_on("device"):
                array = arrays.open(stored)
            for name, part in parts.items():
                job = (lambda acc, block: block), array[part]
                is_right = partial(np.array_equal, frames[part])
                yield Case(f"decoding {name} in {codec}", frames[part].nbytes, job, is_right)


def h5py_reads(frames, options, encoder, started):
    with require("h5py").File(io.BytesIO(), "w") as file:
        layout = {"shape": frames.shape, "dtype": frames.dtype, "chunks": frames[:1].shape}
        dataset = file.create_dataset("data", **layout, **options)
        for row, chunk in enumerate(encoder.finish(started, range(len(frames)))):
            dataset.id.write_direct_chunk((row, 0, 0), chunk)
        return np.array_equal(dataset[...], frames)


def encoding_cases(bench, nbytes):
    plugin, frames = require("hdf5plugin"), some_frames(bench, nbytes)
    chunks = frames.reshape(len(frames), -1).view(np.uint8)
    for codec, options, step in (
        ("bitshuffle", plugin.Bitshuffle(), (plugin.BSHUF_ID, (0, 4, frames.itemsize, 0, 2))),
        ("Blosc", plugin.Blosc("lz4"), ("blosc", {"cname": "lz4"})),
    ):
        encoder = encoder_for([step], chunks.shape[1], frames.itemsize)
        is_right = partial(h5py_reads, frames, options, encoder)
        yield Case(f"encoding frames in {codec}", frames.nbytes, (encoder.start, chunks), is_right)

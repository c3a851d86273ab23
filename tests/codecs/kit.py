"""zstd streams of every kind, and decoding them with the kernels and with libzstd."""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import zstandard

from vppacc.codecs.zstd import ZSTD

MAGIC = struct.pack("<I", 0xFD2FB528)
RAW, RUN, COMPRESSED = range(3)

ON_HOST = SimpleNamespace(
    xp=np, device=SimpleNamespace(allocate=lambda n: SimpleNamespace(array=np.empty(n, np.uint8)))
)
"""Stands for an accelerator outside a run, where kernels are emulated as on `emu`."""


def laid_out(streams, rooms, gap=0):
    """A source, a table and a target. Each range is `gap` from the next, or a little more."""
    sizes = np.array([[len(stream) for stream in streams], rooms], np.int64)
    steps = sizes + (gap and gap + -sizes % gap)
    starts, places = steps.cumsum(axis=1) - steps + gap
    source, target = (np.zeros(gap + total, np.uint8) for total in steps.sum(axis=1))
    for start, stream in zip(starts, streams, strict=True):
        source[start : start + len(stream)] = np.frombuffer(stream, np.uint8)
    return source, np.column_stack([starts, sizes[0], places, sizes[1]]), target


def outcomes(table, statuses, target):
    """For each stream, its bytes or its status."""
    rows = zip(table[:, 2].tolist(), statuses.tolist(), strict=True)
    return [size if size < 0 else target[place : place + size].tobytes() for place, size in rows]


def by_kernels(streams, rooms):
    source, table, target = laid_out(streams, rooms)
    return outcomes(table, ZSTD.decode(ON_HOST, source, table, target), target)


def by_libzstd(stream, room):
    """Its bytes, or `None`."""
    word, address = ctypes.c_int64, ctypes.c_void_p
    decode = ctypes.CFUNCTYPE(word, address, word, address, word)(ZSTD.host_decoder())
    size = decode(stream, len(stream), output := ctypes.create_string_buffer(room + 1), room)
    return output.raw[:size] if size >= 0 else None


def content(rng, size):
    """Stretches that a compressor treats in different ways, and copies of earlier ones."""
    data = bytearray()
    while len(data) < size:
        count = int(rng.integers(1, max(2, size // rng.choice([1, 4, 30]))))
        kind, symbols = rng.integers(7), int(rng.choice([2, 5, 16, 60, 256]))
        if kind == 0:
            data += rng.bytes(1 + int(rng.integers(9)) ** 2 // 8) * (count // 4 + 1)
        elif kind == 1:
            data += rng.integers(symbols, size=count, dtype=np.uint8).tobytes()
        elif kind == 2:
            data += rng.geometric(1.5 / symbols, count).astype(np.uint8).tobytes()
        elif kind == 3:
            data += rng.poisson(symbols, count // 4 + 1).astype("<u4").tobytes()
        elif kind == 4:
            words = [rng.bytes(rng.integers(3, 12)) for _ in range(symbols)]
            data += b"".join(words[i] for i in rng.integers(symbols, size=count // 7 + 1))
        elif kind == 5:
            data += np.arange(count // 4 + 1, dtype=">u4").tobytes()
        else:
            data += data[rng.integers(len(data) + 1) :][:count]
    return bytes(data[:size])


def frame_of(data, rng):
    """By libzstd, with any settings, and with blocks that end anywhere."""
    settings = zstandard.ZstdCompressionParameters.from_level(
        int(rng.choice([-5, 1, 3, 7, 13, 19])),
        source_size=len(data) + 1,
        window_log=int(rng.choice([10, 13, 18])),
        write_checksum=rng.random() < 0.2,
    )
    size = len(data) if rng.random() < 0.5 else -1
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj(size)
    frame, start = b"", 0
    for end in sorted(rng.integers(len(data) + 1, size=rng.choice([0, 0, 1, 5]))):
        frame += packer.compress(data[start:end]) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        start = end
    return frame + packer.compress(data[start:]) + packer.flush()


def skippable(payload, number=0):
    return struct.pack("<II", 0x184D2A50 + number, len(payload)) + payload


def stream_of(rng, size):
    """One frame or several, and what they hold."""
    parts = [content(rng, rng.integers(size + 1)) for _ in range(rng.choice([1, 1, 1, 3]))]
    frames = [frame_of(part, rng) for part in parts]
    if rng.random() < 0.1:
        frames.insert(rng.integers(len(frames) + 1), skippable(rng.bytes(5), rng.integers(16)))
    return b"".join(frames), b"".join(parts)


def made_frame(*blocks, header=b"\x00\x38"):
    """Each block is a kind and its content, or for a run its byte and its size.

    The default header states nothing but a window of 128 KiB.
    """
    frame = MAGIC + header
    for number, (kind, payload, *size) in enumerate(blocks, 1):
        word = (number == len(blocks)) | kind << 1 | (size[0] if size else len(payload)) << 3
        frame += word.to_bytes(3, "little") + payload
    return frame


def same_sequences(count, codes=None, bits="", literals=b""):
    """A block whose sequences all have the same codes, or else those of the block before.

    Args:
        count: Below 128, or at least 0x7F00.
        codes: Of the literals' length, the offset, and the match's length.
        bits: The extra bits of all the sequences, in the order in which they are read.
    """
    counted = bytes([count]) if count < 128 else b"\xff" + struct.pack("<H", count - 0x7F00)
    tables = bytes([0b01010100, *codes]) if codes else bytes([0b11111100])
    stream = int(f"1{bits}", 2).to_bytes(len(bits) // 8 + 1, "little")
    header = (len(literals) << 4 | 0b1100).to_bytes(3, "little")
    return COMPRESSED, header + literals + counted + tables + stream


_START = RAW, bytes(range(40, 240))
_OFFSET_90 = same_sequences(1, (0, 6, 5), f"{93 - 64:06b}")
RARE_STREAMS = {
    "nothing": b"",
    "only a skippable frame": skippable(b"abc"),
    "empty blocks": made_frame((RAW, b""), (RUN, b"a", 0), (RAW, b"b"), (RAW, b"")),
    "a size in eight bytes": made_frame((RAW, b"abc"), header=b"\xe0" + struct.pack("<Q", 3)),
    "a dictionary of 0": made_frame((RAW, b"abc"), header=b"\x03\x38\0\0\0\0"),
    "literals that are a run": made_frame((COMPRESSED, bytes([29 << 3 | RUN, 7, 0]))),
    "no sequences, counted in two bytes": made_frame((COMPRESSED, b"\x10ab\x80\x00")),
    "the most sequences": made_frame(_START, same_sequences((128 << 10) // 3, (0, 0, 0))),
    "the longest match": made_frame(_START, same_sequences(1, (0, 0, 52), f"{65533:016b}")),
    "offsets that count down through blocks": made_frame(
        _START,
        _OFFSET_90,
        same_sequences(40, (0, 1, 1), "1" * 40),
        same_sequences(45, bits="1" * 45),
    ),
    "offsets that take turns through blocks": made_frame(
        _START,
        _OFFSET_90,
        same_sequences(70, (1, 1, 2), "01101" * 14, bytes(range(75))),
        (RUN, b"x", 9),
        (COMPRESSED, b"\x10ab\x00"),
        same_sequences(1, bits="1", literals=b"y"),
        same_sequences(33, bits="0" * 33, literals=bytes(range(33))),
    ),
}
"""Sound ones, which libzstd seldom or never writes."""

BAD_STREAMS = {
    "an offset of 0": made_frame(_START, same_sequences(1, (0, 1, 0), "1")),
    "an offset that counts down to 0": made_frame(
        _START, _OFFSET_90, same_sequences(99, (0, 1, 1), "1" * 99)
    ),
    "a match in the frame before": made_frame(_START) + made_frame(_OFFSET_90),
    "the largest offset": made_frame(_START, same_sequences(1, (0, 31, 0), "1" * 31)),
    "an offset that looks like a repeat": made_frame(
        _START, same_sequences(1, (0, 27, 0), f"{0xFFFF + 3:027b}")
    ),
    "tables from the frame before": made_frame(_START, _OFFSET_90)
    + made_frame(_START, same_sequences(1, bits="000000")),
    "no tree": made_frame((COMPRESSED, b"\x13\x40\x00\x03\x00")),
    "too few literals": made_frame(_START, same_sequences(2, (1, 0, 0), literals=b"a")),
    "bits left over": made_frame(_START, same_sequences(1, (0, 0, 0), "0")),
    "a wrong size": made_frame((RAW, b"abc"), header=b"\x20\x04"),
    "a wrong checksum": made_frame((RAW, b"abc"), header=b"\x04\x38") + b"1234",
    "a reserved bit": made_frame((RAW, b"abc"), header=b"\x08\x38"),
    "a reserved kind of block": made_frame((3, b"abc")),
    "bytes after the frame": made_frame((RAW, b"abc")) + b"\0",
    "a skippable frame that is cut": skippable(b"abc")[:-1],
}

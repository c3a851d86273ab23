"""Finding the metadata of an IPC stream or file, and fetching it into the shadow.

A stream is a row of messages. Each has a size, a header of that size, and a body with the data.
A file ends in a footer that says where its messages are. It should hold a whole stream too, but
those that Polars writes do not, so a file is read by its footer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from vppacc.arrow._flatbuffer import Table
from vppacc.arrow._shadow import Shadow

_WORD = 4
_CONTINUATION = b"\xff\xff\xff\xff"  # comes before each message's size, since Arrow 0.15
_FILE_MAGIC = b"ARROW1"
_PADDED_MAGIC_BYTES = (8, 16, 32, 64)
_EARLY_COMPRESSION = b"ARROW:experimental_compression"  # a key in the headers of Arrow 0.17

# The fields that are read, by their position in each table.
_FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_BATCHES = 1, 2, 3
_MESSAGE_KIND, _MESSAGE_CONTENT, _MESSAGE_BODY_SIZE = 1, 2, 3
_SCHEMA_IS_BIG_ENDIAN = 0
_DICTIONARY_BATCH, _DICTIONARY_IS_DELTA = 1, 2
_BATCH_NODES, _BATCH_COMPRESSION, _BATCH_VIEW_BUFFER_COUNTS = 1, 3, 4

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3  # the kinds of message
_BLOCK = "<qi4xq"  # where a message starts, and the sizes of its header and its body
_NODE = "<qq"  # an array's numbers of rows and of nulls


class Framing(NamedTuple):
    """How to read a buffer."""

    stream_start: int | None
    """Where its stream starts, or `None` if it is read by its footer."""
    needs_decoding: bool
    """Whether pyarrow must work on the data itself, which the shadow does not have."""

    def read(self, source: pa.Buffer) -> tuple[pa.Schema, list[pa.RecordBatch]]:
        """Have pyarrow read the buffer's shadow, or a whole copy of the buffer."""
        if self.stream_start is not None:
            stream = pa.ipc.open_stream(source[self.stream_start :])
            return stream.schema, list(stream)
        file = pa.ipc.open_file(source)
        return file.schema, [file.get_batch(index) for index in range(file.num_record_batches)]


def fetch_metadata(shadow: Shadow) -> Framing:
    """Copy all the metadata from the device, or raise `ValueError` or `OSError` for damage."""
    if shadow.head.startswith(_CONTINUATION) or not _ends_as_a_file(shadow):
        return _fetch_as_stream(shadow)
    # In memory that is used again, the footer may be left over from an earlier and longer file.
    # Its sizes then differ from those in the headers, which some versions of pyarrow overlook.
    with contextlib.suppress(ValueError, OSError):
        return _fetch_by_footer(shadow, checks_sizes=True)
    with contextlib.suppress(ValueError, OSError):
        return _fetch_as_stream(shadow)
    return _fetch_by_footer(shadow, checks_sizes=False)


def _fetch_as_stream(shadow: Shadow) -> Framing:
    head = shadow.head
    if not head.startswith(_FILE_MAGIC):
        return Framing(0, _any_needs_decoding(_stream_headers(shadow, 0)))
    # A file that does not fill its buffer can still be read as a stream. Only that stream's end
    # mark tells it from a file that was cut short.
    start = next((n for n in _PADDED_MAGIC_BYTES if any(head[n : n + _WORD])), len(head))
    try:
        headers = _stream_headers(shadow, start, needs_end_mark=True)
        return Framing(start, _any_needs_decoding(headers))
    except (ValueError, OSError) as error:
        raise ValueError(
            "it starts as an IPC file, but does not end in a footer. If the file is shorter than "
            "the buffer, slice the buffer to its size"
        ) from error


def _ends_as_a_file(shadow: Shadow) -> bool:
    start = shadow.nbytes - len(_FILE_MAGIC)
    return start > 0 and shadow.fetch(start, len(_FILE_MAGIC)) == _FILE_MAGIC


def _fetch_by_footer(shadow: Shadow, checks_sizes: bool) -> Framing:
    """Fetch a file's footer and the headers that it lists."""

    def header_of(block: tuple[int, ...]) -> bytes:
        start, header_size, body_size = block
        header = shadow.fetch(start, header_size).removeprefix(_CONTINUATION)[_WORD:]
        if checks_sizes and Table(header).number(_MESSAGE_BODY_SIZE, "<q") != body_size:
            raise ValueError("its footer does not match its messages")
        return header

    end = shadow.nbytes - len(_FILE_MAGIC) - _WORD
    size = _signed(shadow.fetch(end, _WORD))
    footer = Table(shadow.fetch(end - size, size))
    blocks = footer.records(_FOOTER_DICTIONARIES, _BLOCK) + footer.records(_FOOTER_BATCHES, _BLOCK)
    needs_decoding = _any_needs_decoding(map(header_of, blocks))
    return Framing(None, needs_decoding or _is_big_endian(footer.table(_FOOTER_SCHEMA)))


def _stream_headers(shadow: Shadow, position: int, needs_end_mark: bool = False) -> Iterator[bytes]:
    reader = pa.BufferReader(shadow.stream)
    while needs_end_mark or position < shadow.nbytes:
        start, size = _header_place(shadow, position)
        if not size:
            return
        header = shadow.fetch(start, size)
        reader.seek(position)
        pa.ipc.read_message(reader)  # which checks the header, and steps over the body
        position = reader.tell()
        yield header


def _header_place(shadow: Shadow, position: int) -> tuple[int, int]:
    """Return the start and the size of a message's header. The stream's end mark has size 0."""
    # Both words come in one copy, since each copy waits for the device.
    words = shadow.fetch(position, min(2 * _WORD, shadow.nbytes - position))
    length = 2 * _WORD if words.startswith(_CONTINUATION) else _WORD
    if len(words) < length:
        raise ValueError("it ends in the middle of a message")
    return position + length, _signed(words[length - _WORD : length])


def _signed(word: bytes) -> int:
    return int.from_bytes(word, "little", signed=True)


def _any_needs_decoding(headers: Iterator[bytes]) -> bool:
    """Take all the headers, since taking one is what fetches and checks it."""
    return sum(map(_needs_decoding, headers)) > 0


def _needs_decoding(header: bytes) -> bool:
    """Return whether pyarrow must work on a message's data, or raise `ValueError` for damage."""
    message = Table(header)
    kind, content = message.number(_MESSAGE_KIND, "B"), message.table(_MESSAGE_CONTENT)
    if kind == _SCHEMA:
        return _is_big_endian(content)
    if kind not in (_DICTIONARY, _BATCH):
        raise ValueError("it holds a message that is no part of a table, such as a tensor")
    batch = content.table(_DICTIONARY_BATCH) if kind == _DICTIONARY else content
    nodes = batch.records(_BATCH_NODES, _NODE)
    # pyarrow would abort the process for either of these counts.
    if any(rows < 0 for rows, _ in nodes):
        raise ValueError("a column has a negative number of rows")
    if any(count > len(header) for (count,) in batch.records(_BATCH_VIEW_BUFFER_COUNTS, "<q")):
        raise ValueError("a column has more buffers than its metadata has room to list")
    return (
        batch.has(_BATCH_COMPRESSION)
        or _EARLY_COMPRESSION in header
        or (kind == _DICTIONARY and content.number(_DICTIONARY_IS_DELTA, "B") != 0)
        or any(nulls < 0 for _, nulls in nodes)  # pyarrow then counts them, in the bitmap
    )


def _is_big_endian(schema: Table) -> bool:
    return bool(schema.number(_SCHEMA_IS_BIG_ENDIAN, "<h"))

"""Writing record batches to a device, and finding them there again."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

import vppacc as vpp
from vppacc.arrow._shadow import Shadow
from vppacc.arrow._views import DeviceBatch

_GATHERED_BYTES = 1 << 20


def _write(batch: pa.RecordBatch, sink: Any) -> None:
    # Stated in full, since pyarrow's environment settings would choose older formats.
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)


def write_batch(batch: pa.RecordBatch, device: str | vpp.Device | None = None) -> vpp.DeviceBuffer:
    """A new buffer that holds the batch, its schema and its dictionaries as an IPC stream."""
    if not isinstance(batch, pa.RecordBatch):
        raise TypeError(
            f"write_batch takes a pyarrow RecordBatch, not a {type(batch).__name__}. "
            "For a Table, write each of its to_batches()."
        )
    counter = pa.MockOutputStream()
    _write(batch, counter)
    buffer = vpp.get_device(device).allocate(counter.size())
    with vpp.BufferWriter(buffer, _GATHERED_BYTES) as writer:
        _write(batch, writer)
    return buffer


def read_batches(buffer: vpp.DeviceBuffer) -> list[DeviceBatch]:
    """Views of the batches of an IPC stream or file. Only their metadata crosses to the host."""
    if not isinstance(buffer, vpp.DeviceBuffer):
        raise TypeError(f"A {type(buffer).__name__} is no DeviceBuffer. Use Device.upload first.")
    shadow = Shadow(buffer)
    try:
        reader = pa.ipc.open_stream(shadow.fetch_metadata())
        layouts = list(reader)
        if reader.stats.num_dictionary_deltas:
            raise ValueError("its dictionaries come in pieces")
        return [DeviceBatch(shadow, layout) for layout in layouts]
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(
            f"The buffer cannot be read in place as Arrow IPC: {error}. If it is compressed, "
            "big-endian or has dictionary deltas, read it with pyarrow and use write_batch."
        ) from error


def read_batch(buffer: vpp.DeviceBuffer) -> DeviceBatch:
    """A view of the one batch in a buffer, such as `write_batch` gives."""
    batches = read_batches(buffer)
    if len(batches) != 1:
        raise ValueError(f"The buffer holds {len(batches)} batches, not one. Use read_batches.")
    return batches[0]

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
    """Copy a record batch into a new buffer, as an IPC stream with its schema and dictionaries.

    Args:
        batch: The batch, with columns of any Arrow type.
        device: Where to put it, as for `vppacc.get_device`.

    Raises:
        OutOfMemory: The buffer cannot be allocated.
        TypeError: `batch` is no `RecordBatch`. For a `Table`, write each of its `to_batches()`.
    """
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
    """Return views of all the batches in a buffer. Only their metadata is copied to the host.

    Args:
        buffer: An Arrow IPC stream or file. For another library's array, pass
            `device.borrow(array)`.

    Raises:
        TypeError: `buffer` is no `DeviceBuffer`.
        ValueError: The data is damaged, compressed or big-endian, or has dictionary deltas.
    """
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
    """Return a view of the one batch in a buffer, such as `write_batch` gives.

    Raises:
        TypeError: `buffer` is no `DeviceBuffer`.
        ValueError: It does not hold exactly one batch, or `read_batches` cannot read it.

    Example:
        >>> original = pa.record_batch({"cents": [250, 100]})
        >>> batch = read_batch(write_batch(original))
        >>> batch["cents"].values.to_numpy().tolist()
        [250, 100]
    """
    batches = read_batches(buffer)
    if len(batches) != 1:
        raise ValueError(f"The buffer holds {len(batches)} batches, not one. Use read_batches.")
    return batches[0]

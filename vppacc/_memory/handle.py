"""The small value by which another process opens a buffer."""

from __future__ import annotations

import ast
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from vppacc._backends.interface import Shape
from vppacc._memory.ledger import IpcError, Ticket

_CHECKSUM_BYTES = 4


class Contents(NamedTuple):
    """What a handle says: the exported block, and where the buffer lies in it."""

    ticket: Ticket
    device: str
    offset: int
    shape: Shape
    dtype: np.dtype[Any]

    def pack(self) -> bytes:
        describe: Any = dtype_to_descr
        fields = tuple(self.ticket), self.device, self.offset, self.shape, describe(self.dtype)
        text = repr(fields).encode()
        return _checksum(text) + text


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES)


def _unpack(data: bytes) -> Contents:
    checksum, text = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if not text or checksum != _checksum(text):
        raise IpcError("The IPC handle is damaged. Send all of bytes(handle), or pickle it.")
    try:
        ticket, device, offset, shape, description = ast.literal_eval(text.decode())
        return Contents(Ticket(*ticket), device, offset, shape, descr_to_dtype(description))
    except (SyntaxError, TypeError, ValueError) as error:
        raise IpcError(
            "The IPC handle has an unknown layout. Use one version of vppacc in both processes."
        ) from error


class IpcHandle:
    """A small value that names a buffer to other processes.

    `DeviceBuffer.export_ipc` makes one, and `Device.open_ipc` opens it. Send it pickled, or as
    `bytes(handle)`. It does not keep the buffer alive.

    Args:
        data: The result of `bytes(handle)`.

    Raises:
        IpcError: `data` is damaged, or comes from a version of vppacc with another layout.

    Example:
        >>> buffer = vpp.get_device().upload(b"shared")
        >>> message = bytes(buffer.export_ipc())
        >>> handle = vpp.IpcHandle(message)  # usually in another process
        >>> with vpp.get_device(handle.device).open_ipc(handle) as shared:
        ...     shared.to_numpy().tobytes()
        b'shared'
    """

    __slots__ = ("_contents", "_data")

    def __init__(self, data: bytes) -> None:
        self._data = bytes(memoryview(data))
        self._contents = _unpack(self._data)

    @property
    def device(self) -> str:
        """The name of the buffer's device, in the process that exported it."""
        return self._contents.device

    def __repr__(self) -> str:
        ticket, device, _, shape, dtype = self._contents
        return f"<IpcHandle {shape} of {dtype} on {device} in process {ticket.pid}>"

    def __bytes__(self) -> bytes:
        return self._data

    def __reduce__(self) -> tuple[Any, ...]:
        return IpcHandle, (self._data,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IpcHandle) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

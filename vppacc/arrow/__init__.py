"""Arrow record batches in device memory, in the standard IPC stream format."""

try:
    import pyarrow  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("vppacc.arrow needs pyarrow. Install vppacc with its extra, arrow.")
    raise

from vppacc.arrow._ipc import read_batch, read_batches, write_batch
from vppacc.arrow._views import DeviceBatch, DeviceColumn

__all__ = ["DeviceBatch", "DeviceColumn", "read_batch", "read_batches", "write_batch"]

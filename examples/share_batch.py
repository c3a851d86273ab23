"""One process puts an Arrow batch on a device; another computes on it there, with no copy.

Only a handle of about a hundred bytes passes between them.

    python examples/share_batch.py
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

import vppacc as vpp
from vppacc import arrow


class Revenue(vpp.VPP_ACC):
    def kernel(self, cents: Any, quantity: Any) -> Any:
        return (cents * quantity).sum()


def revenue_of(handle: vpp.IpcHandle) -> int:
    """Runs in the other process."""
    device = vpp.get_device(handle.device)
    with device.open_ipc(handle) as buffer, Revenue(device) as acc:
        batch = arrow.read_batch(buffer)
        return int(acc.submit(batch["cents"].values, batch["quantity"].values).result())


def main() -> None:
    random = np.random.default_rng(0)
    cents, quantity = random.integers(1, 10_000, 1_000_000), random.integers(1, 10, 1_000_000)
    batch = pa.record_batch({"cents": cents, "quantity": quantity})

    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with arrow.write_batch(batch) as buffer, ProcessPoolExecutor(1, spawn) as other:
        handle = buffer.export_ipc()
        revenue = other.submit(revenue_of, handle).result()

    print(f"{buffer.nbytes:,} bytes on {handle.device}, shared by {len(bytes(handle))} bytes")
    print(f"revenue: {revenue:,} cents; NumPy says {cents @ quantity:,}")


if __name__ == "__main__":
    main()

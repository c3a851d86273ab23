"""Test an accelerator against plain NumPy, on every device at hand and under many schedules.

Run it with pytest, or as it is. It needs the extra `testing`.

    python examples/checked.py
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc import testing

BLOCK = 64

DELTAS = vpp.Kernel(
    """
    extern "C" __global__ void deltas(const unsigned* x, unsigned* out, long long n) {
        long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) out[i] = x[i] - (i ? x[i - 1] : 0);
    }
    """,
    "deltas",
)


class Deltas(vpp.VPP_ACC):
    def kernel(self, x: Any) -> Any:
        out = self.xp.empty_like(x)
        blocks = -(-x.size // BLOCK)  # round down instead, and see what the test says
        DELTAS((blocks,), (BLOCK,), (x, out, x.size))
        return out


def reference(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return np.diff(x, prepend=np.uint32(0))


def test_deltas() -> None:
    testing.check(Deltas, reference, testing.batches(np.uint32, max_size=300), max_examples=20)


if __name__ == "__main__":
    test_deltas()
    print("Deltas agrees with NumPy on", ", ".join(device.name for device in vpp.devices()))

"""The short form: subclass VPP_ACC, write `kernel`, and map it over your batches.

While one batch is computed, the next is uploaded and the last is downloaded.
"""

from typing import Any

import numpy as np

import vppacc as vpp


class Nonzero(vpp.VPP_ACC):
    def kernel(self, batch: Any) -> Any:  # a CuPy array on a GPU, a NumPy array elsewhere
        return batch[batch != 0]


def main() -> None:
    batches = (np.arange(100_000, dtype=np.int32) % modulus for modulus in (2, 4, 10))
    with Nonzero() as acc:  # the first GPU, or else the CPU
        for kept in acc.map(batches):  # NumPy arrays, in order
            print(f"{acc.device} kept {len(kept):,} items: {kept[:5]} ...")


if __name__ == "__main__":
    main()

"""Blur an array of any size with a Gaussian, from one .npy file to another.

The kernel is written as if it had the whole array. The halo gives each block the neighbours that
its edges need, and `map_blocks` takes it off again.

    python examples/stencil.py INPUT.npy OUTPUT.npy --sigma 1.5
"""

import argparse
import math
import sys
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc import arrays


class Blur(vpp.VPP_ACC):
    def kernel(self, block: Any, weights: list[float]) -> Any:
        """Along each axis in turn. Beyond the array's edges, its outermost items repeat."""
        xp, radius = self.xp, len(weights) // 2
        items = block.astype(np.result_type(block.dtype, np.float32))
        for axis, length in enumerate(block.shape if block.size else ()):
            padded = items.take(xp.arange(-radius, length + radius).clip(0, length - 1), axis)
            items = xp.zeros_like(items)
            for shift, weight in enumerate(weights):
                items += weight * padded[(slice(None),) * axis + (slice(shift, shift + length),)]
        return items


def gaussian(sigma: float) -> list[float]:
    radius = math.ceil(3 * sigma)
    weights = [math.exp(-((shift / sigma) ** 2) / 2) for shift in range(-radius, radius + 1)]
    return [weight / sum(weights) for weight in weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("input", help="a .npy file")
    parser.add_argument("output", help="the .npy file to write")
    parser.add_argument("--sigma", type=float, default=1, help="the Gaussian's width, in items")
    parser.add_argument("--rows", type=int, help="in a block (default: about 32 MiB of them)")
    args = parser.parse_args()
    if not 0 < args.sigma < math.inf:
        parser.error("--sigma must be a positive number")

    weights = gaussian(args.sigma)
    with Blur() as acc:
        arrays.map_blocks(
            acc,
            args.input,
            args.output,
            args.rows,
            halo=len(weights) // 2,
            overwrite=True,
            progress=sys.stderr.isatty(),
            weights=weights,
        )


if __name__ == "__main__":
    main()

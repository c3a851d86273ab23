"""The kernels at every edge of a vector and a tile, which test_kernels.py runs under a sanitizer.

They are launched outside a run, so that each array ends where its allocation does.
"""

import itertools

import numpy as np

from tests.filters.file_filter.samples import kept_by_numpy, mixture
from vppacc.filters.file_filter import FileFilter, filter_array
from vppacc.filters.file_filter._compaction import _TILE_BYTES


def skewed(items, skew):
    return np.concatenate([np.zeros(skew, items.dtype), items])[skew:]


def check(acc, dtype, drop):
    tile = _TILE_BYTES // np.dtype(dtype).itemsize
    sizes = [0, 1, 17, 63, 64, tile - 1, tile, 2 * tile + 1]
    for size, (skew, share) in itertools.product(sizes, [(0, 0), (1, 0.3), (3, 0), (15, 1)]):
        items = mixture(dtype, size, drop, share) if share else np.ones(size, dtype)
        target = skewed(np.zeros_like(items), skew // 2)
        count = filter_array(acc, skewed(items, skew), target, drop).item()
        assert target[:count].tobytes() == kept_by_numpy(items, drop).tobytes(), (size, skew)


if __name__ == "__main__":
    for device in ("emu", "cpu"):
        with FileFilter(device) as acc:
            check(acc, "u1", 0)
            check(acc, "f8", np.nan)
    print("in bounds")

"""Finding the runs of zeros that a sparse file need not store."""

from __future__ import annotations

import itertools
from typing import Any

import vppacc as vpp
from vppacc._kernel import kernel_beside
from vppacc.codecs.codec import WARP

_SEGMENT = 64 << 10  # a smaller hole saves less time than the extra write after it costs


def find_holes(acc: vpp.VPP_ACC, data: Any) -> list[range]:
    """Inside `acc.kernel`: the ranges of whole segments that hold only zeros, in order."""
    if not (starts := range(0, len(data) - _SEGMENT + 1, _SEGMENT)):
        return []
    if acc.device.kind == "cpu":
        zeros, memory = bytes(_SEGMENT), data.data
        # Unlike a comparison in NumPy, `startswith` stops at the first byte that differs.
        are_zero = [zeros.startswith(memory[at : at + _SEGMENT]) for at in starts]
    else:
        found = acc.xp.empty(len(starts), bool)
        kernel = kernel_beside(__file__, "find_zeros.cu", "lz4_find_zeros")
        kernel(len(starts), WARP, (data, _SEGMENT, found))
        are_zero = found.tolist()
    holes, start = [], 0
    for is_zero, segments in itertools.groupby(are_zero):
        stop = start + _SEGMENT * len(list(segments))
        if is_zero:
            holes.append(range(start, stop))
        start = stop
    return holes

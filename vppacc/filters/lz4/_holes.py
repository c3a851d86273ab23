"""Finding the runs of zeros that a sparse file need not store."""

from __future__ import annotations

import itertools
from typing import Any

import vppacc as vpp
from vppacc.filters.lz4 import _host, _warps

_SEGMENT = 64 << 10  # a smaller hole saves less time than the extra write after it costs


def find_holes(acc: vpp.VPP_ACC, data: Any) -> list[range]:
    """Inside `acc.kernel`: the ranges of whole segments that hold only zeros, in order."""
    data = data[: len(data) - len(data) % _SEGMENT]
    if not len(data):
        return []
    if acc.device.kind == "cpu":
        are_zero = _host.find_zeros(data, _SEGMENT)
    else:
        are_zero = _warps.find_zeros(acc.xp, data, _SEGMENT)
    holes, start = [], 0
    for is_zero, segments in itertools.groupby(are_zero):
        stop = start + _SEGMENT * len(list(segments))
        if is_zero:
            holes.append(range(start, stop))
        start = stop
    return holes

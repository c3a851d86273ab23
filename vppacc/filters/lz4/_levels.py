"""The compression levels, which are numbered as the lz4 tool's."""

from __future__ import annotations

from collections.abc import Iterable

import vppacc as vpp

LEVELS = range(1, 13)
LAST_FAST_LEVEL = 2
"""Those above it use liblz4's high-compression encoder, which only the `cpu` device has."""


def check_level(level: int, devices: Iterable[vpp.Device]) -> None:
    if level not in LEVELS:
        raise ValueError(f"LZ4 has no level {level!r}; use one from {LEVELS[0]} to {LEVELS[-1]}")
    for device in devices:
        if level > LAST_FAST_LEVEL and device.kind != "cpu":
            raise ValueError(f"{device} cannot compress at level {level}; use cpu, or level 1")

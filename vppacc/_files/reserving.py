"""Reserving an append's blocks at once, which ext4 would otherwise do page by page."""

from __future__ import annotations

import ctypes

_WORTH_RESERVING = 1 << 20
_EXT4 = 0xEF53  # only there: reserving slows tmpfs down, and turns off btrfs's compression
_KEEP_SIZE = 1
_StatFs = ctypes.c_long * 32  # more than the struct, whose first field is the type

_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def reserve(fd: int, offset: int, nbytes: int) -> None:
    """Reserve blocks, for speed only. Errors are ignored, since the write will report them."""
    if nbytes >= _WORTH_RESERVING:
        file_system = _StatFs()
        if _libc.fstatfs(fd, file_system) == 0 and file_system[0] == _EXT4:
            _libc.fallocate(fd, _KEEP_SIZE, offset, nbytes)

"""Telling a `.npy` file from a raw one. What reads and writes them is imported only on demand."""

from __future__ import annotations

import warnings

from numpy.lib.format import MAGIC_PREFIX

from vppacc.filters._output import File, name_of

MAGIC: bytes = MAGIC_PREFIX


def has_npy_name(file: File) -> bool:
    return name_of(file).endswith(".npy")


def warn_of_raw_npy(file: File) -> None:
    warnings.warn(
        f"{name_of(file)}: This .npy file is filtered as raw bytes, header and all. "
        "To filter its array, give the output a path that ends in .npy",
        RuntimeWarning,
        stacklevel=1,
    )

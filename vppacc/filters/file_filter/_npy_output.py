"""Writing a `.npy` file whose length is known only at the end."""

from __future__ import annotations

import errno
import io
import os
import stat
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from vppacc.filters._output import File, follow_links, name_of, names_descriptor, status_of


def header_for(dtype: np.dtype[Any], count: int) -> bytes:
    """NumPy pads a header to one size for every count, so the last can replace the first."""
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    npy_format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def folder_of(target: File) -> str:
    """Where the output will lie. One that `atomic_output` would write in place is refused."""
    path, old = follow_links(name_of(target)), status_of(target)
    if old and (not stat.S_ISREG(old.st_mode) or names_descriptor(path)):
        cause = "A .npy output gets its header last, so it must be a regular file. Choose another"
        raise OSError(errno.ESPIPE, cause, name_of(target))
    return os.path.realpath(os.path.dirname(path))

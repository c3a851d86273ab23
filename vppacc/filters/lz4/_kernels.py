"""The kernels whose sources lie in this folder."""

import functools

import vppacc as vpp


@functools.cache
def kernel_in(file: str) -> vpp.Kernel:
    from importlib import resources  # slow, and the `cpu` device seldom comes here

    folder = resources.files(__package__)
    source = "".join(folder.joinpath(name).read_text() for name in ("common.cuh", file))
    return vpp.Kernel(source, f"lz4_{file.partition('.')[0]}")

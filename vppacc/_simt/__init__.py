"""CUDA C++ on the host: a prelude for the host's compiler, and a runner of SIMT threads."""

from vppacc._simt.launch import compile_kernel

__all__ = ["compile_kernel"]

"""CUDA C++ on the host: a prelude for the host's compiler, and a runner of SIMT threads."""

from vppacc._simt.launch import compile_kernel
from vppacc._simt.probe import probed_codes, with_probe
from vppacc._simt.signature import Signature

__all__ = ["Signature", "compile_kernel", "probed_codes", "with_probe"]

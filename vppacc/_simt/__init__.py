"""CUDA C++ on the host: a prelude for the host's compiler, and a runner of SIMT threads."""

from vppacc._simt.launch import compile_kernel
from vppacc._simt.nvrtc_input import for_nvrtc, probed_codes
from vppacc._simt.signature import Signature

__all__ = ["Signature", "compile_kernel", "for_nvrtc", "probed_codes"]

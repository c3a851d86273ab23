"""Stream more data through a GPU than fits in it, with no stream or event code."""

from vppacc._kernel import Kernel

__all__ = [
    "Kernel",
]

"""Stream more data through a GPU than fits in it, with no stream or event code.

The names are those of `_api`. All are loaded at the first use of one, so that the command can
set NumPy up before importing it.
"""

import importlib
from typing import TYPE_CHECKING

from vppacc._trace.recording import trace as trace  # claims VPPACC_TRACE before any child can

if TYPE_CHECKING:
    from vppacc._api import *  # noqa: F403
    from vppacc._api import input as input
else:

    def __getattr__(name):
        api = importlib.import_module("vppacc._api")
        globals().update({each: getattr(api, each) for each in [*api.__all__, "__all__", "input"]})
        if name not in globals():
            raise AttributeError(f"module 'vppacc' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "input"]

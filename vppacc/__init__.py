"""Stream more data through a GPU than fits in it, with no stream or event code.

The names are those of `_api`. All are loaded at the first use of one, so that the command can
set NumPy up before importing it.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from vppacc import _exiting as _exiting
from vppacc._trace.recording import trace as trace  # claims VPPACC_TRACE before any child can

if TYPE_CHECKING:
    from vppacc._api import *  # noqa: F403
    from vppacc._api import input as input
else:

    def _load():
        api = importlib.import_module("vppacc._api")
        for name in (*api.__all__, "input", "__all__"):
            globals().setdefault(name, getattr(api, name))
        return globals()

    def __getattr__(name):
        if name not in _load():
            raise AttributeError(f"module 'vppacc' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return list(_load())

    # A child would wait for ever on a load that another thread had begun.
    os.register_at_fork(before=lambda: "vppacc._api" in sys.modules and _load())

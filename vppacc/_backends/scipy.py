"""SciPy, or its counterpart on a GPU."""

from __future__ import annotations

import functools
import importlib.util
from types import ModuleType
from typing import Any

import numpy as np


class _WithSubmodules(ModuleType):
    """SciPy imports a submodule at its first use, and `cupyx.scipy` does not."""

    def __getattr__(self, name: str) -> Any:
        package, submodule = importlib.import_module(self.__name__), f"{self.__name__}.{name}"
        if name.startswith("_") or not importlib.util.find_spec(submodule):
            return getattr(package, name)
        setattr(self, name, module := importlib.import_module(submodule))
        return module


@functools.cache
def scipy_for(xp: ModuleType) -> ModuleType:
    return importlib.import_module("scipy") if xp is np else _WithSubmodules("cupyx.scipy")

"""On `emu`, noticing that a kernel has written to an argument that is read-only.

NumPy refuses such a write, but PyTorch ignores the flag on memory that it takes by DLPack.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from vppacc._backends.host import HostArray
from vppacc._errors import EmulationWarning
from vppacc._runtime.arrays import map_leaves

# A large resident table would cost a small job far more than its own work does. So arrays above
# this size are looked at only in a unit's jobs number 1, 2, 4, 8 and so on.
_ALWAYS_WATCHED_BYTES = 4 << 20


class InputWatch:
    """Calls one unit's kernels."""

    def __init__(self) -> None:
        self._jobs = 0

    def call(self, accelerator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._jobs += 1
        watched: list[tuple[object, HostArray, int]] = []
        for label, argument in [*enumerate(args, 1), *kwargs.items()]:
            watched += [(label, array, _digest(array)) for array in self._inputs_in(argument)]
        result = accelerator.kernel(*args, **kwargs)
        for label, array, digest in watched:
            if _digest(array) != digest:
                warnings.warn(
                    f"{type(accelerator).__name__}.kernel changed its argument {label!r}, which "
                    "is read-only, since other jobs may share it. Leave out PyTorch's in-place "
                    "operations, such as mul_, or clone the tensor first.",
                    EmulationWarning,
                    stacklevel=1,
                )
        return result

    def _inputs_in(self, argument: Any) -> list[HostArray]:
        found: list[HostArray] = []
        takes_large = self._jobs.bit_count() == 1

        def note(leaf: Any) -> Any:
            is_input = isinstance(leaf, np.ndarray) and not leaf.flags.writeable
            if is_input and (takes_large or leaf.nbytes <= _ALWAYS_WATCHED_BYTES):
                found.append(leaf.view())  # the kernel may reshape its own
            return leaf

        map_leaves(note, argument)
        return found


def _digest(array: HostArray) -> int:
    import xxhash  # late, since only `emu` needs it

    return xxhash.xxh3_64_intdigest(array.ravel().view(np.uint8).data)

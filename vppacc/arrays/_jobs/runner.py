"""What runs a job: an accelerator here, or one on each worker of a cluster."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import vppacc as vpp
from vppacc.arrays._changes import Watch
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._places import Whereabouts

_BLOCKS_UNDER_A_LIMIT = 16  # one that is decoded, with a result that is encoded, takes about 12
_LARGEST_ON_CPU = 64 << 20  # many cores each hold a few, and large ones leave their caches

# A block grows for a GPU's decoder only while it stays this small a part of the card's memory, of
# a limit, and of each card's work, whose stages must still overlap.
_BLOCKS_IN_A_CARD, _GROWN_BLOCKS_UNDER_A_LIMIT, _BLOCKS_IN_A_JOB = 64, 32, 8


class Runner:
    def __init__(self, acc: Any, client: Any) -> None:
        self.acc, self.client = acc, client
        self.memory_limit: int | None = None
        self.has_own_memory = True
        """Whether results are downloaded. For a cluster that is not known, and is assumed."""
        self.has_every_core = False
        """Whether there is a unit on each of the host's cores."""
        if client is None:
            if not isinstance(acc, vpp.VPP_ACC):
                raise TypeError(f"acc is {acc!r}. Pass an accelerator, or its class and a client.")
            self.memory_limit = (stats := acc.stats()).memory_limit
            self.has_own_memory = all(device.kind != "cpu" for device in acc.devices)
            self.has_every_core = not self.has_own_memory and stats.units >= acc.device.processors
        elif isinstance(acc, vpp.VPP_ACC) or not callable(acc):
            raise TypeError(
                "With a client, each worker makes its own accelerator. Pass the class, or a "
                "functools.partial of it."
            )
        while isinstance(acc, functools.partial):
            acc = acc.func
        self.is_sequential = bool(getattr(acc, "SEQUENTIAL", False))
        if client is not None and self.is_sequential:
            raise ValueError("A SEQUENTIAL accelerator has one state. Leave out the client.")
        self.name = str(getattr(acc, "__qualname__", type(acc).__qualname__))
        """That of its class. The module is left out, since a script may be run or imported."""

    @property
    def room_for_a_block(self) -> int:
        room = sys.maxsize if self.has_own_memory else _LARGEST_ON_CPU
        return min(room, max(1, (self.memory_limit or sys.maxsize) // _BLOCKS_UNDER_A_LIMIT))

    def filling_bytes(self, inputs: Inputs) -> int:
        """What default blocks grow to. Workers may have no GPU, so theirs do not grow."""
        if self.client is not None or not self.has_own_memory:
            return 0
        devices = self.acc.devices
        return min(
            max(source.appetite.filling_bytes for source in inputs.whole),
            min(int(device.total_memory) for device in devices) // _BLOCKS_IN_A_CARD,
            (self.memory_limit or sys.maxsize) // _GROWN_BLOCKS_UNDER_A_LIMIT,
            inputs.nbytes // (_BLOCKS_IN_A_JOB * len(devices)),
        )


@contextlib.contextmanager
def watching(
    inputs: Inputs, written: Sequence[Whereabouts] = (), has_halo: bool = False
) -> Iterator[list[Watch]]:
    """A watch on each source, for a whole job."""
    # An object of an unknown class may be a source in disguise, which only a halo makes harmful.
    has_stranger = not has_halo and not all(each.own.kind for each in written)
    with contextlib.ExitStack() as stack:
        watches = []
        for source in inputs.sources:
            watches.append(Watch(source, [place for each in written for place in each.places]))
            may_be_in_place = has_stranger or any(map(source.whereabouts.meets, written))
            stack.enter_context(watches[-1].whole_job(may_be_in_place))
        yield watches

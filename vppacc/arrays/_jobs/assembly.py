"""Putting the results of `map_blocks` together from those of the blocks."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._jobs.shaping import Shaping
from vppacc.arrays._outputs.boxes import Box, shape_of, slices_of
from vppacc.arrays._outputs.targets import Kind, Packed, Target, kind_mismatch
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.tiling import Tiling
from vppacc.arrays._turns import Gate

_PACKED = object()  # marks a plain tuple, since the runtime looks into no class of ours for arrays


class Assembly:
    """The parts are written in the order in which they were asked for, and none after a failure.

    Args:
        is_on_device: Whether the kernel's results lie in memory of the device's own.
    """

    def __init__(
        self, shaping: Shaping, tiling: Tiling, targets: Sequence[Target], is_on_device: bool
    ) -> None:
        self._shaping, self._tiling, self._targets = shaping, tiling, targets
        self._is_on_device = is_on_device
        self.needs_callers_thread = any(target.needs_callers_thread for target in targets)
        self.kinds: list[Kind | None] = [None] * len(targets)
        """For each target, once a result has shown it."""
        self.gate = Gate()
        self._lock = threading.Lock()
        self._begun = self._written = 0

    def part_for(self, position: Shape) -> Part:
        self._begun += 1
        return Part(self, position, self._begun - 1)

    def lacks(self, position: Shape) -> bool:
        """False if an earlier call has written all that this tile would."""
        covered = self._tiling.covered(position)
        return any(
            target.shape is None or target.lacks(self._shaping.place_of(covered, target.shape))
            for target in self._targets
        )

    def nbytes_at(self, position: Shape) -> int | None:
        """What the tile's results need, if that is known by now."""
        total = 0
        for target, kind in zip(self._targets, self.kinds, strict=True):
            if kind is None:
                return None
            place, widened = self._places(position, kind)
            nbytes = math.prod(shape_of(widened)) * kind.dtype.itemsize
            total += target.room_for(kind, place, nbytes, self._is_on_device)
        return total

    def _places(self, position: Shape, kind: Kind) -> tuple[Box, Box]:
        """Where a tile's result lies: without its halo, and with it."""
        place_of, tiling = self._shaping.place_of, self._tiling
        covered, widened = tiling.covered(position), tiling.widened(position)
        return place_of(covered, kind.shape), place_of(widened, kind.shape)

    def pack(self, position: Shape, returned: Any, acc: Any) -> Any:
        """On the tile's unit."""
        if not self._is_on_device:
            return returned
        results = self._listed(returned)
        for number, (target, result) in enumerate(zip(self._targets, results, strict=True)):
            if target.chunks and type(result) is acc.xp.ndarray:
                kind = self._kind_of(number, position, result)
                place, widened = self._places(position, kind)
                with self.gate.passing():
                    items = result[slices_of(place, widened) or ...]
                    packed = target.pack(kind, place, items, acc) if items.size else None
                results[number] = (_PACKED, packed.parts) if packed else result
        return tuple(results)

    def checked(self, position: Shape, returned: Any) -> list[Any]:
        """On the host: a NumPy array or a `Packed` for each target."""
        results = self._listed(returned)
        for number, result in enumerate(results):
            if type(result) is tuple and result[:1] and result[0] is _PACKED:
                results[number] = Packed(result[1])
                continue
            if not isinstance(result, np.ndarray | np.generic) or result.dtype.hasobject:
                raise TypeError(
                    f"The kernel returned a {type(result).__name__}. For map_blocks, return one "
                    "array of numbers for each out, without vpp.on_device."
                )
            self._kind_of(number, position, result)
            results[number] = np.asanyarray(result)
        return results

    def _listed(self, returned: Any) -> list[Any]:
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(self._targets):
            raise ValueError(
                f"The kernel returned {len(results)} of them, and out has {len(self._targets)} "
                "arrays. Return one array for each out, and pass several as a tuple."
            )
        return results

    def _kind_of(self, number: int, position: Shape, result: Any) -> Kind:
        with self._lock:
            earlier = self.kinds[number]
            known = earlier.shape if earlier else self._targets[number].shape
            shape = self._shaping.whole_of(result.shape, self._tiling, position, known)
            found = Kind(shape, result.dtype)
            kind = self.kinds[number] = earlier or found
        if kind != found:
            raise kind_mismatch(found, kind)
        return kind

    def write(self, turn: int, position: Shape, results: list[Any]) -> None:
        if turn != self._written:  # an earlier block has failed, and the job is about to
            return
        with self.gate.passing():
            # Whatever one target refuses, it does so before any is written.
            writes = []
            for target, kind, result in zip(self._targets, self.kinds, results, strict=True):
                assert kind
                target.begin(kind)
                place, widened = self._places(position, kind)
                if not isinstance(result, Packed):
                    result = target.prepare(result[slices_of(place, widened) or ...])
                writes.append((target, place, result))
            for target, place, items in writes:
                if all(place):
                    target.write(place, items)
        self._written += 1


class Part(vpp.Storable):
    """One tile's results on their way. The caller gets this object back, and calls `finish`."""

    def __init__(self, assembly: Assembly, position: Shape, turn: int) -> None:
        self.position = position
        self._assembly, self._turn = assembly, turn
        self._unwritten: list[list[Any]] = []

    @property
    def nbytes(self) -> int | None:
        return self._assembly.nbytes_at(self.position)

    def pack(self, result: Any, acc: Any) -> Any:
        return self._assembly.pack(self.position, result, acc)

    def store(self, data: Any) -> Part:
        self._unwritten.append(self._assembly.checked(self.position, data))
        if not self._assembly.needs_callers_thread:
            self.finish()
        return self

    def finish(self) -> None:
        """Write them, unless that has been done."""
        if self._unwritten:
            with keeping_interrupts():
                self._assembly.write(self._turn, self.position, self._unwritten.pop())

"""Putting the results of `map_blocks` together from those of the blocks."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._boxes import Box, shape_of, slices_of
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.runner import Runner
from vppacc.arrays._jobs.shaping import Shaping
from vppacc.arrays._outputs.targets import Encoded, Kind, Packed, Target, kind_mismatch
from vppacc.arrays._selection import Shape
from vppacc.arrays._turns import Gate

Placed: TypeAlias = tuple[Kind, Box, Any]
"""A result without its halo, after the kind of the whole and its place in that."""


class Assembly:
    """The parts are written in the order in which they were asked for, and none after a failure."""

    def __init__(
        self, shaping: Shaping, feed: Feed, targets: Sequence[Target], runner: Runner
    ) -> None:
        self._shaping, self._feed, self._tiling = shaping, feed, feed.tiling
        self._targets, self._runner = targets, runner
        self.needs_callers_thread = any(target.needs_callers_thread for target in targets)
        self._part: type[Part] = Part
        if any(target.chunks for target in targets):
            on_host = _EncodedInJob if runner.has_every_core else _EncodedByWriters
            self._part = _BegunOnDevice if runner.has_own_memory else on_host
        self.kinds: list[Kind | None] = [None] * len(targets)
        """For each target, once a result has shown it."""
        self.gate = Gate()
        self._lock = threading.Lock()
        self._begun = self._written = 0

    def part_for(self, position: Shape) -> Part:
        self._begun += 1
        return self._part(self, position, self._begun - 1)

    def lacks(self, position: Shape) -> bool:
        """False if an earlier call has written all that this tile would."""
        covered = self._tiling.covered(position)
        return any(
            target.shape is None or target.lacks(self._shaping.place_of(covered, target.shape))
            for target in self._targets
        )

    def nbytes_at(self, position: Shape) -> int | None:
        """What the tile's results need, if that is known by now."""
        if None in self.kinds:
            return None
        return self._room_for(position, self._runner.has_own_memory and self._may_pack(position))

    def _may_pack(self, position: Shape) -> bool:
        """Whether the device has room for that, beside the tile's blocks."""
        if (limit := self._runner.memory_limit) is None:
            return True
        is_known = None not in self.kinds
        return (
            is_known and self._feed.most_held_at(position) + self._room_for(position, True) <= limit
        )

    def _room_for(self, position: Shape, is_on_device: bool) -> int:
        total = 0
        for target, kind in zip(self._targets, self.kinds, strict=True):
            assert kind
            place, widened = self._places(position, kind)
            nbytes = math.prod(shape_of(widened)) * kind.dtype.itemsize
            total += target.room_for(kind, place, nbytes, is_on_device)
        return total

    def _places(self, position: Shape, kind: Kind) -> tuple[Box, Box]:
        """Where a tile's result lies: without its halo, and with it."""
        place_of, tiling = self._shaping.place_of, self._tiling
        covered, widened = tiling.covered(position), tiling.widened(position)
        return place_of(covered, kind.shape), place_of(widened, kind.shape)

    def pack(self, position: Shape, returned: Any, acc: Any) -> Any:
        """On the tile's unit, if that has memory of its own."""
        results = self._listed(returned)
        placed = {
            number: self._placed(number, position, result)
            for number, result in enumerate(results)
            if type(result) is acc.xp.ndarray
        }
        with self.gate.passing():
            for number, (kind, _, _) in placed.items():
                if self._targets[number].chunks:
                    self._targets[number].begin(kind)
            for number, (kind, place, items) in placed.items() if self._may_pack(position) else ():
                if all(place) and (packed := self._targets[number].pack(kind, place, items, acc)):
                    results[number] = _marked(packed)
        return tuple(results)

    def encode(self, position: Shape, returned: Any) -> Any:
        """On the host, for several tiles at once. What is not NumPy's yet is left for `write`."""
        results = self._listed(returned)
        for number, (target, result) in enumerate(zip(self._targets, results, strict=True)):
            if target.chunks and isinstance(result, np.ndarray | tuple):
                kind, place, items = self._placed(number, position, _on_host(result))
                with self.gate.passing():
                    target.begin(kind)
                    if all(place) and (encoded := target.encode(place, items)):
                        results[number] = _marked(encoded)
        return tuple(results)

    def placed(self, position: Shape, returned: Any) -> list[Placed]:
        results = map(_on_host, self._listed(returned))
        return [self._placed(number, position, result) for number, result in enumerate(results)]

    def _placed(self, number: int, position: Shape, result: Any) -> Placed:
        is_array = not isinstance(result, Packed | Encoded)
        kind = self._kind_of(number, position, result) if is_array else self.kinds[number]
        assert kind
        place, widened = self._places(position, kind)
        return kind, place, result[slices_of(place, widened) or ...] if is_array else result

    def _listed(self, returned: Any) -> list[Any]:
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(self._targets):
            raise ValueError(
                f"The kernel's results number {len(results)}, and the outs {len(self._targets)}. "
                "Return one array for each out, and pass several outs as a tuple."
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

    def write(self, turn: int, results: list[Placed]) -> None:
        if turn != self._written:  # an earlier block has failed, and the job is about to
            return
        with self.gate.passing():
            writes = []  # whatever one target refuses, it does so before any is written
            for target, (kind, place, items) in zip(self._targets, results, strict=True):
                target.begin(kind)
                prepared = items if isinstance(items, Encoded) else target.prepare(items)
                writes.append((target, place, prepared))
            for target, place, prepared in writes:
                if all(place):
                    target.write(place, prepared)
        self._written += 1


def _marked(result: Packed | Encoded) -> tuple[Any, ...]:
    """The runtime downloads and counts the arrays in a plain tuple, but in no class of ours."""
    return type(result), result.parts


def _on_host(result: Any) -> Any:
    if (
        type(result) is tuple
        and len(result) == 2
        and any(result[0] is k for k in (Packed, Encoded))
    ):
        return result[0](result[1])
    if not isinstance(result, np.ndarray | np.generic) or result.dtype.hasobject:
        raise TypeError(
            f"The kernel returned a {type(result).__name__}. For map_blocks, return one array of "
            "numbers for each out, without vpp.on_device."
        )
    return np.asanyarray(result)


class Part(vpp.Storable):
    """One tile's results on their way. The caller gets this object back, and calls `finish`."""

    def __init__(self, assembly: Assembly, position: Shape, turn: int) -> None:
        self.position = position
        self._assembly, self._turn = assembly, turn
        self._unwritten: list[list[Placed]] = []

    @property
    def nbytes(self) -> int | None:
        return self._assembly.nbytes_at(self.position)

    def store(self, data: Any) -> Part:
        self._unwritten.append(self._assembly.placed(self.position, data))
        if not self._assembly.needs_callers_thread:
            self.finish()
        return self

    def finish(self) -> None:
        """Write them, unless that has been done."""
        if self._unwritten:
            with keeping_interrupts():
                self._assembly.write(self._turn, self._unwritten.pop())


class _EncodedByWriters(Part):
    def pack_on_host(self, data: Any) -> Any:
        return self._assembly.encode(self.position, data)


class _BegunOnDevice(_EncodedByWriters):
    def pack(self, result: Any, acc: Any) -> Any:
        return self._assembly.pack(self.position, result, acc)


class _EncodedInJob(Part):
    """Where the units are the cores, other threads would add nothing but results that wait."""

    def pack(self, result: Any, acc: Any) -> Any:
        return self._assembly.encode(self.position, result)

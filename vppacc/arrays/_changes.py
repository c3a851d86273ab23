"""Noticing that a source changes during a job, which would give a mix of old and new values."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from vppacc._files.inspecting import inodes_open_for_writing
from vppacc._files.versions import version_of
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._folders import Snapshot
from vppacc.arrays._places import BYTES, ZARR, Place
from vppacc.arrays._selection import select
from vppacc.arrays._source import Source
from vppacc.arrays._turns import Gate

_SAMPLED_ITEMS = 256
# A view may have thousands of places, and neither a job's start nor a block can afford them all.
_PLACES_IN_TURN = 32
_FOLDERS_IN_TURN = 4
_MOST_WATCHED_FILES = 10_000  # for each of that many folders; any more share as many

T = TypeVar("T")


def changed(name: str) -> OSError:
    cause = "The source was changed or moved while it was being read. Run the job again"
    return OSError(errno.ESTALE, cause, name)


class Watch:
    """One job's view of its source, from the moment that the job begins.

    A file is told by its size and its time. That says nothing if the program itself has the file
    open for writing, since it may write other parts.

    Args:
        written: The places that the job writes, where changes are expected.
        reads_all: Whether the job reads all of the source, and so can afford a look at its chunks.
    """

    def __init__(self, source: Source, written: Sequence[Place] = (), reads_all: bool = True):
        self.gate = Gate()
        self.has_failed = self.is_in_whole_job = False
        self._source = source
        whereabouts = source.whereabouts
        self._stamps = {p: found for p in whereabouts.places if (found := _stamp_of(p))}
        if any(place.kind != ZARR for place in self._stamps):
            busy = {*inodes_open_for_writing(), *(p.holder for p in written if p.kind != ZARR)}
            self._stamps = {p: found for p, found in self._stamps.items() if p.holder not in busy}
        folders = [
            (array, place.path)
            for place, array in whereabouts.zarr_arrays.items()
            if reads_all and place.path and not any(map(place.meets, written))
        ]
        most = -(-_MOST_WATCHED_FILES * _FOLDERS_IN_TURN // max(len(folders), _FOLDERS_IN_TURN))
        self._snapshots = [Snapshot(array, folder, most) for array, folder in folders]
        self._places = [*self._stamps]
        self._turn = 0

    @property
    def misses_writes(self) -> bool:
        """Whether the program could write the source through what it opened, and go unnoticed."""
        whereabouts = self._source.whereabouts
        arrays = whereabouts.zarr_arrays
        return not all(
            arrays[place].store.read_only if place in arrays else place in self._stamps
            for place in whereabouts.places
            if not place.is_of_a_view
        )

    @contextlib.contextmanager
    def reading(self, tile: tuple[range, ...] | None) -> Iterator[None]:
        """Around the read of a block. A change also takes the place of an error that it caused."""
        with self.gate.passing():
            try:
                yield
            finally:
                self._check(tile)

    @contextlib.contextmanager
    def whole_job(self, may_be_rewritten: bool) -> Iterator[None]:
        """Around a job whose end is known. There it takes a closer look, and lets no more pass."""
        own = self._source.whereabouts.own
        is_unseen = own not in self._stamps and bool(own.kind == BYTES or own.path)
        sample = self._sample() if is_unseen and not may_be_rewritten else None
        self.is_in_whole_job = True
        try:
            yield
        finally:
            self.gate.close()
        if len(self._places) > _PLACES_IN_TURN or not self._turn:  # others may have read it
            self._check_places(self._places)
        for snapshot in self._snapshots:
            if snapshot.any_changed():
                raise changed(snapshot.folder)
        if sample is not None and self._sample() != sample:
            raise changed(own.name or own.path or "the array in memory")

    def _check(self, tile: tuple[range, ...] | None) -> None:
        turn, self._turn = self._turn, self._turn + 1
        self._check_places(_in_turn(self._places, _PLACES_IN_TURN, turn))
        is_direct = self._source.whereabouts.own.kind == ZARR
        for snapshot in _in_turn(self._snapshots, _FOLDERS_IN_TURN, turn):
            if snapshot.changed_in(tile) if is_direct and tile else snapshot.some_changed():
                raise changed(snapshot.folder)

    def _check_places(self, places: Iterable[Place]) -> None:
        for place in places:
            if _stamp_of(place) != self._stamps[place]:
                self.has_failed = True
                raise changed(place.name or str(place.path))

    @keeping_interrupts()
    def _sample(self) -> bytes:
        """Some items of the first, the middle and the last row."""
        shape = self._source.shape
        if not shape or 0 in shape or not self._source.dtype.itemsize:
            return b""
        rows = sorted({0, shape[0] // 2, shape[0] - 1})
        others = [*[0] * (len(shape) - 2), slice(_SAMPLED_ITEMS)][: len(shape) - 1]
        reading = self._source.plan(select(shape, (rows, *others)), unpacker=None)
        reading.load(memory := np.zeros(reading.nbytes, np.uint8))
        return memory.tobytes()


def _in_turn(items: list[T], count: int, turn: int) -> Iterator[T]:
    return (items[(turn * count + n) % len(items)] for n in range(min(count, len(items))))


def _stamp_of(place: Place) -> object:
    """It is `None` for what has gone, or has no path. Of a folder, only the identity counts."""
    version = version_of(place.path) if place.path else None
    return version.inode if version and place.kind == ZARR else version

"""Encoding an array's chunks: all on the host, or their first stages on a device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._kernel import HostCode
from vppacc.codecs.codec import allocate
from vppacc.codecs.framings.packing import Packer
from vppacc.codecs.framings.plan import Plan
from vppacc.codecs.recipes import Recipe
from vppacc.codecs.shuffles import shuffle
from vppacc.codecs.stages import CHECKSUM_LIBRARY, Kind

Bytes: TypeAlias = NDArray[np.uint8]
Integers: TypeAlias = NDArray[np.int64]

_APPLY = HostCode(__file__, "apply.cpp", links=[CHECKSUM_LIBRARY])
_GRANULE = 512  # CuPy's pool rounds each array up to this


class Encoder:
    """That of one array. Any number of threads may use it at once.

    A chunk's bytes depend on its content alone, but `encode` and `start` may not give the same.
    """

    def __init__(self, recipes: Sequence[Recipe], chunk_bytes: int) -> None:
        """Raises `vpp.CompileError`."""
        self._chunk_bytes = chunk_bytes
        self._on_device = _DeviceStages(recipes)
        self._on_host, self._left_to_host = _HostStages(recipes), _HostStages(self._on_device.left)
        self.starts_on_device = self._on_device.left != list(recipes)
        """Whether `start` has something to do."""
        self.most_stored = max([chunk_bytes, *(recipe.room for recipe in recipes)])
        """No chunk is stored in more bytes than this."""

    def encode(self, chunks: Bytes) -> list[Bytes]:
        """The stored bytes of each row, made on this thread and without the GIL."""
        self._check(chunks)
        return self._on_host.apply_to_rows(chunks, range(len(chunks)))

    def start(self, acc: vpp.VPP_ACC, chunks: Any) -> tuple[Any, ...]:
        """Do the device's stages to each row, inside a job. It gives device arrays for `finish`."""
        self._check(chunks)
        return self._on_device.apply(acc, chunks)

    def finish(self, started: tuple[NDArray[Any], ...], numbers: range) -> list[Bytes]:
        """The stored bytes of some of the chunks, from what `start` gave, which they may view."""
        if len(started) == 1:
            return self._left_to_host.apply_to_rows(started[0], numbers)
        packed, bounds = started
        rows = np.array(numbers, np.int64)
        return self._left_to_host.apply(packed, bounds[rows], bounds[rows + 1])

    def device_bytes(self, count: int) -> int:
        """The most that `start` allocates for so many chunks, with its results."""
        return sum(size + _GRANULE for size in self._on_device.allocations(count))

    def _check(self, chunks: Any) -> None:
        is_rows = chunks.dtype == np.uint8 and chunks.shape[1:] == (self._chunk_bytes,)
        if not (is_rows and chunks.flags.c_contiguous):
            raise ValueError(f"Chunks must be contiguous rows of {self._chunk_bytes} uint8.")


class _HostStages:
    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._table = np.array([recipe.words() for recipe in recipes], np.int64)
        self._room = max((recipe.room for recipe in recipes), default=0)
        if recipes:
            _APPLY.compile()

    def apply_to_rows(self, chunks: Bytes, numbers: range) -> list[Bytes]:
        starts = np.arange(len(chunks))[numbers] * chunks.shape[1]
        return self.apply(chunks.reshape(-1), starts, starts + chunks.shape[1])

    def apply(self, source: Bytes, starts: Integers, ends: Integers) -> list[Bytes]:
        if not len(self._table):
            return _views(source, starts, ends)
        stored, sizes = np.empty(len(starts) * self._room, np.uint8), np.empty_like(starts)
        chunks = source, starts, ends, len(starts)
        total = _APPLY.call(
            "apply", self._table, len(self._table), *chunks, stored, self._room, sizes
        )
        if total < 0:
            raise MemoryError("There is not enough memory to encode a chunk.")
        stored.resize(total, refcheck=False)  # which gives the spare room back, without a copy
        ends = sizes.cumsum()
        return _views(stored, ends - sizes, ends)


class _DeviceStages:
    """The shuffles that come first, and then as much of a codec's stage as a device can do."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        first = itertools.takewhile(lambda recipe: recipe.plan.kind == Kind.SHUFFLE, recipes)
        self._shuffles = [_Shuffler(recipe.plan) for recipe in first]
        self._packer: Packer | None = None
        self._shuffle_of_blocks: _Shuffler | None = None
        self.left = list(recipes[len(self._shuffles) :])
        """What the host still has to do."""
        if self.left and self.left[0].plan.kind != Kind.BARE:
            self._take_over(self.left[0])

    def _take_over(self, recipe: Recipe) -> None:
        plan, compressor = recipe.plan, recipe.compressor and recipe.compressor.on_device
        if compressor and (fitted := plan.with_streams_of_at_most(compressor.largest_stream)):
            plan, self._packer = fitted, Packer(fitted, compressor)
            del self.left[0]
        elif plan.shuffle:
            self.left[0] = recipe._replace(comes_shuffled=True)
        if plan.shuffle:
            self._shuffle_of_blocks = _Shuffler(plan)

    def allocations(self, count: int) -> list[int]:
        parts = *self._shuffles, self._shuffle_of_blocks, self._packer
        return [size for part in parts if part for size in part.allocations(count)]

    def apply(self, acc: vpp.VPP_ACC, chunks: Any) -> tuple[Any, ...]:
        for shuffler in self._shuffles:
            chunks = shuffler.apply(acc, chunks)
        shuffled = self._shuffle_of_blocks.apply(acc, chunks) if self._shuffle_of_blocks else chunks
        return self._packer.compress(acc, chunks, shuffled) if self._packer else (shuffled,)


class _Shuffler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @functools.cached_property
    def _blocks(self) -> Integers:
        return self._plan.blocks()

    def allocations(self, count: int) -> list[int]:
        return [self._blocks.nbytes, count * self._plan.nbytes]

    def apply(self, acc: vpp.VPP_ACC, chunks: Any) -> Any:
        shuffled = allocate(acc, chunks.size).reshape(chunks.shape)
        shuffle(chunks, acc.xp.asarray(self._blocks), int(self._blocks[0, 1]), shuffled)
        return shuffled


def _views(source: Bytes, starts: Integers, ends: Integers) -> list[Bytes]:
    return [source[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]

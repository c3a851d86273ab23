"""`Block`: a part of an array that is not read yet."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._boxes import selection_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._selection import Axis, Selection, Shape, key_for
from vppacc.arrays._source import LoadedReading, Reading, Source, Unpacker
from vppacc.arrays._tiles.cache import TileCache, best_order
from vppacc.arrays._tiles.cells import CellReading, Cells
from vppacc.arrays._tiles.tiling import Tiling

# Finding a block's chunks takes time and memory for each of them, before the runtime can know that
# the block does not fit. So what cannot possibly work is refused first.
_LARGEST = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_MOST_CHUNKS = 1 << 22
_MOST_OF_A_LIMIT = 1 / 3  # for a block whose codec needs scratch memory on the device


class Block(vpp.Loadable):
    """A part of an `Array`, as an argument for `submit`, `map`, `prefetch` or `compute`.

    The runtime reads it, and the kernel gets it as a read-only, C-contiguous device array. Only
    `Array` makes blocks.

    Example:
        >>> _, block = arrays.open(np.arange(10)).iter_blocks(5, halo=2)
        >>> block.slices, block.shape, block.inner
        ((slice(5, 10, None),), (7,), (slice(2, 7, None),))
    """

    out_of_memory_advice = (
        "To make a block smaller, cut it into tiles: give iter_blocks or map_blocks a shape."
    )

    def __init__(
        self,
        source: Source,
        watch: Watch,
        selection: Selection,
        covered: tuple[range, ...] | None = None,
        cache: TileCache | None = None,
    ) -> None:
        self._source = source
        self._selection = selection
        self._covered = covered
        self._watch = watch
        self._cache = cache
        self._is_prepared = False
        self._unpacker: Unpacker = "device"
        self._memory_limit: int | None = None
        self._planned: Reading | None = None

    @property
    def shape(self) -> Shape:
        """The shape that the kernel gets, with the halo."""
        return self._selection.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that the kernel gets."""
        return self._source.dtype

    @property
    def slices(self) -> tuple[Any, ...]:
        """What it covers of each of the array's axes, in ascending order and without the halo.

        Each is a slice, except that a list of rows stays a list.
        """
        axes: tuple[Axis, ...] = self._covered or self._selection.axes
        return tuple(map(key_for, axes))

    @property
    def inner(self) -> tuple[slice, ...]:
        """The slices that take the halo off an array of this block's shape."""
        if not self._covered:
            return tuple(slice(0, length) for length in self.shape)
        margins = zip(self._covered, self._selection.axes, strict=True)
        return tuple(slice(own.start - wide[0], own.stop - wide[0]) for own, wide in margins)

    @property
    def nbytes(self) -> int:
        """The bytes that are uploaded, which are the compressed ones if the device decodes them."""
        return self._reading.nbytes if self._reading else 0

    @property
    def unpacked_nbytes(self) -> int:
        """The most bytes that the device needs besides those."""
        if not (reading := self._reading):
            return 0
        copies = self._selection.count_copies(reading.is_transposed)
        return reading.unpacked_nbytes + copies * self._decoded_bytes

    @property
    def shared_cache(self) -> Cells | None:
        """The decoded chunks that it shares with its neighbours: see `vpp.Loadable`."""
        return self._planned.cells if isinstance(self._planned, CellReading) else None

    def for_one_call(self) -> Block:
        """The runtime calls this, so that each call finds the chunks where they are then."""
        return Block(self._source, self._watch, self._selection, self._covered, self._cache)

    def note_destination(self, devices: Sequence[vpp.Device], memory_limit: int | None) -> None:
        """The runtime calls this: see `vpp.Loadable`."""
        self._unpacker = "cpu" if all(device.kind == "cpu" for device in devices) else "device"
        self._is_prepared, self._memory_limit = True, memory_limit

    def load(self, memory: NDArray[np.uint8]) -> None:
        """The runtime calls this: see `vpp.Loadable`."""
        if not self._reading:
            return
        try:
            with self._watch.reading(self._covered):
                self._reading.load(memory)
        except BaseException:
            if isinstance(self._planned, CellReading):
                self._planned.drop()
            raise

    def unpack(self, data: Any, acc: Any) -> Any:
        """The runtime calls this: see `vpp.Loadable`."""
        if not (reading := self._reading):
            # CuPy allocates no array of some dtypes, such as times, but lays one over given memory.
            return acc.xp.ndarray(self.shape, self.dtype, acc.xp.empty(0, np.uint8).data)
        try:
            data = reading.unpack(data, acc)
            data = self._selection.arrange(acc.xp, data, self.dtype.itemsize, reading.is_transposed)
        except MemoryError as error:
            raise vpp.OutOfMemory(f"{error} {self.out_of_memory_advice}") from None
        items = data.view(self.dtype).reshape(self.shape)
        if acc.xp is np:
            items.flags.writeable = False  # so that a kernel that suits one format suits them all
        return items

    @property
    def _decoded_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _reading(self) -> Reading | None:
        # Python 3.11's `cached_property` would hold one lock for all blocks while h5py waits.
        if self._planned is None and self._decoded_bytes:
            self._require_modest_size()
            with keeping_interrupts():
                self._planned = self._plan()
        return self._planned

    def _plan(self) -> Reading:
        is_whole_job = self._watch.is_in_whole_job
        # Whoever only asks a block for its size must not take its turn in the cache.
        cache, tile = self._cache if self._is_prepared else None, self._covered
        if cache and tile and (shared := cache.plan(tile, self._memory_limit, is_whole_job)):
            return shared
        reading = self._source.plan(self._selection, self._unpacker)
        if self._crowds_out_others(reading):
            reading = self._source.plan(self._selection, unpacker=None)
        if not reading.needs_this_thread(is_whole_job):
            return reading
        with self._watch.reading(self._covered):
            return LoadedReading(reading)

    def _crowds_out_others(self, reading: Reading) -> bool:
        if self._memory_limit is None or not self._source.appetite.needs_scratch:
            return False
        return reading.nbytes + reading.unpacked_nbytes > _MOST_OF_A_LIMIT * self._memory_limit

    def _require_modest_size(self) -> None:
        if self._decoded_bytes > _LARGEST:
            excess = f"{self._decoded_bytes:,} bytes, and the machine's memory only {_LARGEST:,}"
        elif (count := self._selection.count_chunks(self._source.chunks or ())) > _MOST_CHUNKS:
            excess = f"items in {count:,} chunks, and the limit is {_MOST_CHUNKS:,}"
        else:
            return
        raise vpp.OutOfMemory(f"The block has {excess}. {self.out_of_memory_advice}")

    def __repr__(self) -> str:
        return f"<Block {self.shape} of {self.dtype}>"


def blocks_at(
    source: Source,
    tiling: Tiling,
    positions: Iterable[Shape],
    watch: Watch,
    cache: TileCache | None,
) -> Generator[Block, None, None]:
    try:
        for position in positions:
            widened = selection_of(tiling.widened(position))
            yield Block(source, watch, widened, tiling.covered(position), cache)
    except GeneratorExit:
        if cache:
            cache.drop()
        raise


def blocks_of(source: Source, tiling: Tiling) -> Generator[Block, None, None]:
    """One pass over the tiles, for a loop of the caller's."""
    watch, order = Watch(source), best_order(tiling) if 0 not in source.shape else None
    # The loop may write rows that it has yet to read, and must then get their new values.
    is_cached = tiling.rereads and (any(tiling.halo) or not watch.misses_writes)
    cache = TileCache(source, tiling, order) if order and is_cached else None
    yield from blocks_at(source, tiling, tiling.positions(order), watch, cache)

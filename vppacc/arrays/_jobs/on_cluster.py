"""Jobs on a Dask cluster. Its workers read and write the shared storage themselves.

An item may be done twice, or be cut off at any moment. So each one writes only whole files, and
needs nothing from any other.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

import vppacc as vpp
from vppacc import cluster
from vppacc.arrays._changes import Watch
from vppacc.arrays._jobs.assembly import Assembly
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._jobs.outs import is_new_zarr
from vppacc.arrays._jobs.progress import Report
from vppacc.arrays._jobs.runner import Runner
from vppacc.arrays._jobs.shaping import Shaping
from vppacc.arrays._outputs.boxes import Box
from vppacc.arrays._outputs.choosing import is_zarr_array, target_for
from vppacc.arrays._outputs.targets import Kind, Nowhere, Target
from vppacc.arrays._places import ZARR, whereabouts_of
from vppacc.arrays._selection import Shape
from vppacc.arrays._source import Source
from vppacc.arrays._tiles.bands import FEW_READS, positions_in, replaced, turn_of
from vppacc.arrays._tiles.tiling import Tiling

_ITEMS_PER_WORKER = 8  # so that they all end at about the same time
_LARGEST_ITEM = 2 << 30  # in bytes of the sources, which is what a killed worker costs


def fewest_items(runner: Runner) -> int:
    return _ITEMS_PER_WORKER * max(1, len(runner.client.nthreads()))


def run_all(
    runner: Runner, work: Any, items: Iterable[Any], on_result: Callable[[Any, Any], object]
) -> None:
    """The first failure ends it."""

    def note(outcome: cluster.Outcome[Any]) -> None:
        if outcome.error is not None:
            raise outcome.error
        on_result(outcome.item, outcome.result)

    cluster.run(runner.client, runner.acc, work, items, on_outcome=note)


@contextlib.contextmanager
def watching_on_worker(inputs: Inputs) -> Iterator[list[Watch]]:
    """The client takes the closer look, before the first item and after the last."""
    watches = [Watch(source, reads_all=False) for source in inputs.sources]
    with contextlib.ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch.whole_job(may_be_rewritten=True))
        yield watches


def require_shared_sources(inputs: Inputs) -> None:
    for number, source in enumerate(inputs.sources, 1):
        try:
            if any(not _is_shared(each, inputs.is_whole(source)) for each in _stored_in(source)):
                raise TypeError("It lies in this process's memory")
            cloudpickle.dumps(source)
        except (pickle.PicklingError, NotImplementedError, TypeError) as error:
            raise TypeError(
                f"Workers cannot read source {number}. {str(error).rstrip('.')}. Put it on storage "
                "that they share, and open it by its path or URL."
            ) from None


def _stored_in(source: Source) -> Iterator[Source]:
    parts = source.made_of()[1]
    return itertools.chain.from_iterable(map(_stored_in, parts)) if parts else iter([source])


def _is_shared(source: Source, is_whole: bool) -> bool:
    """One that is broadcast, such as a dark frame, may travel with the job."""
    array = getattr(source, "array", None)
    if is_zarr_array(array):
        return not is_whole or _is_in_shared_store(array)
    return not (is_whole and (isinstance(array, np.ndarray) or source.whereabouts.own.is_memory))


def _is_in_shared_store(array: Any) -> bool:
    from vppacc.arrays._zarr.remote.through_zarr import client_for

    own = whereabouts_of(array).own
    return own.kind == ZARR and bool(own.path or client_for(array.store))


def require_shared_outs(outs: Sequence[Any]) -> None:
    for out in outs:
        if not (is_new_zarr(out) or (is_zarr_array(out) and _is_in_shared_store(out))):
            raise TypeError(
                "With a client, out must be a path that ends in .zarr, or a Zarr array in a folder "
                "or on a server. Workers cannot write anything else at the same time."
            )


def map_on_cluster(
    runner: Runner,
    feed: Feed,
    shaping: Shaping,
    targets: Sequence[Target],
    file: Shape,
    report: Report,
) -> None:
    """An item is a band of tiles. `feed.order` is the smallest that would do.

    Args:
        file: The smallest block that makes up whole files.
    """
    inputs, tiling = feed.inputs, feed.tiling
    require_shared_sources(inputs)
    if any(s.whereabouts.meets(t.whereabouts) for s in inputs.sources for t in targets):
        raise ValueError(
            "out overlaps a source, and a worker may do a block twice. Write elsewhere."
        )
    feed.order = _grown(feed.order, tiling, inputs.itemsize, fewest_items(runner))
    work = _Work(feed, shaping, file or tiling.shape, [None] * len(targets))
    if not all(target.is_resumed for target in targets):
        run_all(runner, work.kinds_of_last, [None], lambda _, kinds: _begin(targets, kinds))
    work.arrays = [target.array for target in targets]
    if 0 in inputs.shape and all(target.shape and 0 in target.shape for target in targets):
        return
    lacks = Assembly(shaping, tiling, targets, runner).lacks

    def lacking() -> Iterator[tuple[Shape, list[Shape]]]:
        counts = tuple(
            max(1, -(-n // size)) for n, size in zip(tiling.bands.whole, feed.order, strict=True)
        )
        for band in positions_in(counts, counts):
            if positions := [*filter(lacks, work.positions_for(band))]:
                yield band, positions
            else:
                report(inputs.nbytes_in(work.box_of(band)))

    run_all(runner, work, lacking(), lambda item, _: report(inputs.nbytes_in(work.box_of(item[0]))))


def _begin(targets: Sequence[Target], kinds: Sequence[Kind]) -> None:
    for target, kind in zip(targets, kinds, strict=True):
        target.begin(kind)


def _grown(band: Shape, tiling: Tiling, itemsize: int, fewest: int) -> Shape:
    """Only the tiles of one item share their chunks, so it is widened where that saves most."""
    bands = tiling.bands
    while tiling.rereads and bands.reads(band) > FEW_READS:
        axis = max(range(len(band)), key=lambda axis: tiling.cuts[axis].reads(band[axis]))
        wider = replaced(band, axis, min(2 * band[axis], bands.whole[axis]))
        count = math.prod(-(-n // size) for n, size in zip(bands.whole, wider, strict=True))
        if count < fewest or math.prod((*wider, *tiling.tile, itemsize)) > _LARGEST_ITEM:
            break
        band = wider
    return band


@dataclass
class _Work:
    feed: Feed
    shaping: Shaping
    file: Shape
    arrays: list[Any]
    """`None` stands for an output that is not written."""

    def box_of(self, band: Shape) -> Box:
        tiling = self.feed.tiling
        axes = zip(band, self.feed.order, tiling.tile, tiling.shape, strict=True)
        return tuple(range(n * k * tile, min((n + 1) * k * tile, end)) for n, k, tile, end in axes)

    def positions_for(self, band: Shape) -> Iterator[Shape]:
        """The tiles that make up the files which begin in it. Some may lie in later bands."""
        tiling, counts = self.feed.tiling, []
        for axis, size, tile, end in zip(
            self.box_of(band), self.file, tiling.tile, tiling.shape, strict=True
        ):
            start, stop = (
                min(edge + -edge % max(1, size), end) for edge in (axis.start, axis.stop)
            )
            counts.append(
                range(start // tile, -(-stop // tile)) if start < stop else range(not end)
            )
        return itertools.product(*counts)

    def kinds_of_last(self, acc: vpp.VPP_ACC, _: list[None]) -> list[Any]:
        """The client makes and checks the outputs, for which it must know the results' kinds."""
        last = tuple(max(0, count - 1) for count in self.feed.tiling.bands.whole)
        return [self._run(acc, [last]).kinds]

    def __call__(self, acc: vpp.VPP_ACC, items: list[tuple[Shape, list[Shape]]]) -> None:
        positions = {position for _, own in items for position in own}
        self._run(acc, sorted(positions, key=lambda position: turn_of(position, self.feed.order)))

    def _run(self, acc: vpp.VPP_ACC, positions: list[Shape]) -> Assembly:
        """What is left of other items' files is dropped when the targets are closed."""
        runner, feed = Runner(acc, None), self.feed
        with contextlib.ExitStack() as stack:
            targets = [
                Nowhere() if array is None else target_for(array, runner.memory_limit)
                for array in self.arrays
            ]
            for target in targets:
                stack.callback(target.close)
            watches = stack.enter_context(watching_on_worker(feed.inputs))
            assembly = Assembly(self.shaping, feed.tiling, targets, runner)
            stack.callback(assembly.gate.close)
            with feed.results(acc, watches, positions, assembly.part_for) as parts:
                for part in parts:
                    part.finish()
        return assembly

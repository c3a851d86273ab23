"""Jobs on a Dask cluster. Its workers read and write the shared storage themselves.

An item may be done twice, or be cut off at any moment. So each one writes only whole files, and
needs nothing from any other.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc import cluster
from vppacc.arrays._boxes import Box
from vppacc.arrays._changes import Watch
from vppacc.arrays._jobs.assembly import Assembly
from vppacc.arrays._jobs.combining import Node, Pairs
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._jobs.partials import combined
from vppacc.arrays._jobs.progress import Report
from vppacc.arrays._jobs.reduction import Answer, Reduction
from vppacc.arrays._jobs.runner import Runner
from vppacc.arrays._jobs.shaping import Shaping
from vppacc.arrays._jobs.shared_storage import require_shared_sources
from vppacc.arrays._outputs.choosing import target_for
from vppacc.arrays._outputs.targets import Kind, Nowhere, Target
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.bands import FEW_READS, positions_in, replaced, turn_of
from vppacc.arrays._tiles.tiling import Tiling

_ITEMS_PER_WORKER = 8  # so that they all end at about the same time
_LARGEST_ITEM = 2 << 30  # in bytes of the sources, which is what a killed worker costs


def map_on_cluster(
    runner: Runner,
    feed: Feed,
    shaping: Shaping,
    targets: Sequence[Target],
    file: Shape,
    report: Report,
) -> None:
    """An item is a band of tiles. `feed.order` is the smallest band that would do.

    Args:
        file: The smallest block that makes up whole files.
    """
    inputs, tiling = feed.inputs, feed.tiling
    require_shared_sources(inputs)
    if any(s.whereabouts.meets(t.whereabouts) for s in inputs.sources for t in targets):
        raise ValueError("out overlaps a source, and a block may be done twice. Write elsewhere.")
    feed.order = _grown(feed.order, tiling, inputs.itemsize, _fewest_items(runner))
    work = _Mapping(feed, shaping, file or tiling.tile, [None] * len(targets))
    if not all(target.is_resumed for target in targets):
        _run_all(runner, work.kinds_of_last, [None], lambda _, kinds: _begin(targets, kinds))
    work.arrays = [target.array for target in targets]
    lacks = Assembly(shaping, feed, targets, runner).lacks

    def note_done(band: Shape) -> None:
        report(inputs.nbytes_in(work.box_of(band)))

    def lacking() -> Iterator[tuple[Shape, list[Shape]]]:
        counts = _band_counts(tiling, feed.order)
        for band in positions_in(counts, counts):
            if positions := [*filter(lacks, work.positions_for(band))]:
                yield band, positions
            else:
                note_done(band)

    _run_all(runner, work, lacking(), lambda item, _: note_done(item[0]))


def _begin(targets: Sequence[Target], kinds: Sequence[Kind]) -> None:
    for target, kind in zip(targets, kinds, strict=True):
        target.begin(kind)


def _band_counts(tiling: Tiling, band: Shape) -> Shape:
    return tuple(max(1, -(-n // size)) for n, size in zip(tiling.bands.whole, band, strict=True))


def _grown(band: Shape, tiling: Tiling, itemsize: int, fewest: int) -> Shape:
    """Only the tiles of one item share their chunks, so it is widened where that saves most."""
    bands = tiling.bands
    while tiling.rereads and bands.reads(band) > FEW_READS:
        axis = max(range(len(band)), key=lambda axis: tiling.cuts[axis].reads(band[axis]))
        wider = replaced(band, axis, min(2 * band[axis], bands.whole[axis]))
        nbytes = math.prod((*wider, *tiling.tile, itemsize))
        if math.prod(_band_counts(tiling, wider)) < fewest or nbytes > _LARGEST_ITEM:
            break
        band = wider
    return band


@dataclass
class _Mapping:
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
        tiling = self.feed.tiling
        if 0 in tiling.shape:
            return self.feed.positions()
        axes = map(_tiles_along, self.box_of(band), self.file, tiling.tile, tiling.shape)
        return itertools.product(*axes)

    def kinds_of_last(self, acc: vpp.VPP_ACC, _: list[None]) -> list[Any]:
        """The client makes and checks the outputs, for which it must know the results' kinds."""
        last = tuple(max(0, count - 1) for count in self.feed.tiling.bands.whole)
        return [self._run(acc, [last]).kinds]

    def __call__(self, acc: vpp.VPP_ACC, items: list[tuple[Shape, list[Shape]]]) -> None:
        positions = {position for _, own in items for position in own}
        self._run(acc, sorted(positions, key=partial(turn_of, band=self.feed.order)))

    def _run(self, acc: vpp.VPP_ACC, positions: list[Shape]) -> Assembly:
        """What it has begun of other items' files is dropped when the targets are closed."""
        runner, feed = Runner(acc, None), self.feed
        with contextlib.ExitStack() as stack:
            targets = [
                Nowhere() if array is None else target_for(array, runner.memory_limit)
                for array in self.arrays
            ]
            for target in targets:
                stack.callback(target.close)
            watches = stack.enter_context(_watching_on_worker(feed.inputs))
            assembly = Assembly(self.shaping, feed, targets, runner)
            stack.callback(assembly.gate.close)
            with feed.results(acc, watches, positions, assembly.part_for) as parts:
                for part in parts:
                    part.finish()
        return assembly


def _tiles_along(axis: range, file: int, tile: int, length: int) -> range:
    start, stop = (min(edge + -edge % file, length) for edge in (axis.start, axis.stop))
    return range(start // tile, -(-stop // tile)) if start < stop else range(0)


def reduce_on_cluster(runner: Runner, reduction: Reduction, answer: Answer, report: Report) -> None:
    """An item is a node, so the pairs are the same as on one machine."""
    require_shared_sources(reduction.feed.inputs)
    level, fewest = (reduction.count - 1).bit_length(), _fewest_items(runner)
    while level and reduction.tile_count * reduction.nodes_per_tile(level) < fewest:
        level -= 1
    pairs = Pairs(reduction.count)

    def note(node: Node, value: Any) -> None:
        if (whole := pairs.add(node, value, partial(reduction.combiner, np))) is not None:
            answer.add(node.tile, whole)
        report(sum(map(reduction.feed.nbytes_at, reduction.positions_in(node))))

    _run_all(runner, partial(_values_of, reduction), reduction.nodes(level), note)


def _values_of(reduction: Reduction, acc: vpp.VPP_ACC, nodes: list[Node]) -> list[Any]:
    """Any of a node's blocks may complete it, but the nodes keep their order."""
    positions = itertools.chain.from_iterable(map(reduction.positions_in, nodes))
    with (
        _watching_on_worker(reduction.feed.inputs) as watches,
        combined(reduction, acc, watches, positions, top=nodes[0].level) as results,
    ):
        return [value for _, value in results if value is not None]


def _fewest_items(runner: Runner) -> int:
    return _ITEMS_PER_WORKER * max(1, len(runner.client.nthreads()))


def _run_all(
    runner: Runner, work: Any, items: Iterable[Any], on_result: Callable[[Any, Any], object]
) -> None:
    """The first failure ends it."""

    def note(outcome: cluster.Outcome[Any]) -> None:
        if outcome.error is not None:
            raise outcome.error
        on_result(outcome.item, outcome.result)

    cluster.run(runner.client, runner.acc, work, items, on_outcome=note)


@contextlib.contextmanager
def _watching_on_worker(inputs: Inputs) -> Iterator[list[Watch]]:
    """The client takes the closer look, before the first item and after the last."""
    watches = [Watch(source, reads_all=False) for source in inputs.sources]
    with contextlib.ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch.whole_job(may_be_rewritten=True))
        yield watches

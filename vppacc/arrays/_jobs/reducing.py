"""`reduce`: a kernel over whole arrays, whose results are combined into one."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._changes import Watch
from vppacc.arrays._handle import masked_items
from vppacc.arrays._jobs.combining import Combine, Combiner, Node, Pairs, like, listed
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.inputs import Inputs, axes_in
from vppacc.arrays._jobs.progress import Progress, Report, reporting
from vppacc.arrays._jobs.runner import Runner, watching
from vppacc.arrays._outputs.boxes import Box, shape_of, slices_of
from vppacc.arrays._selection import Shape, coordinates_in, strides_of
from vppacc.arrays._tiles.tiling import TileShape, Tiling


def reduce(
    acc: Any,
    sources: Any,
    combine: Combine,
    axis: int | Sequence[int] | None = None,
    shape: TileShape = None,
    *,
    progress: Progress = False,
    client: Any = None,
    **kwargs: Any,
) -> Any:
    """Combine `acc.kernel(*blocks, **kwargs)` of all blocks into one answer.

    The kernel reduces its blocks over `axis`. The results are combined on the device, in pairs that
    depend only on the blocks, so every run gives the same bits.

    Args:
        acc: An accelerator that is not in a run. With `client`, its class.
        sources: As `source` of `map_blocks`.
        combine: `"sum"`, `"min"` or `"max"`, for the kernel's array or for each of a tuple; a tuple
            of those, or of functions of two arrays; or a function of two whole results, the earlier
            first, which runs as a kernel does. With `client`, it also gets NumPy arrays here.
        axis: One axis or several. A result has the other axes of its block, and may have more after
            those; or it is a Python number, such as a count. With `None`, it has any fixed shape.
        shape: As for `Array.iter_blocks`.
        progress: As for `map_blocks`.
        client: Likewise. Each of its tasks sends back only what it has combined.
        **kwargs: They go to every call, as in `VPP_ACC.map`.

    Returns:
        A NumPy array or scalar, or a tuple of them if the kernel returns one.

    Raises:
        OSError: A source was changed or moved during the job.
        OutOfMemory: A block does not fit.
        TypeError: A result is not made of arrays and numbers, or has a mask.
        ValueError: A source or a result has the wrong shape, `combine` is unknown, or a chunk is
            damaged.

    Example:
        >>> class Extremes(vpp.VPP_ACC):
        ...     def kernel(self, block):
        ...         return block.min(axis=0), block.max(axis=0)
        >>> with Extremes() as extremes:
        ...     arrays.reduce(extremes, np.arange(10).reshape(5, 2), ("min", "max"), 0, shape=2)
        (array([0, 1]), array([8, 9]))
    """
    runner, inputs = Runner(acc, client), Inputs.of(sources)
    axes = None if axis is None else axes_in(axis, len(inputs.shape), "axis")
    plan = _Plan(inputs, Tiling(inputs.layout, shape, 0), axes, Combiner(combine), kwargs)
    answer = _Answer(plan)
    with contextlib.ExitStack() as stack:
        with keeping_interrupts():
            places = [source.whereabouts for source in inputs.sources]
            report = stack.enter_context(reporting(progress, inputs.nbytes, places))
            watches = stack.enter_context(watching(inputs))
        if client is not None:
            _reduce_on_cluster(runner, plan, answer, report)
        else:
            for position, value in stack.enter_context(
                plan.run(acc, watches, plan.feed.positions())
            ):
                answer.add(plan.node_at(position).tile, value)
                report(inputs.nbytes_in(plan.feed.tiling.covered(position)))
    return answer.value


class _Plan:
    """The blocks of one tile of the answer follow each other, so that few results wait at once."""

    def __init__(
        self,
        inputs: Inputs,
        tiling: Tiling,
        axes: frozenset[int] | None,
        combiner: Combiner,
        keywords: dict[str, Any],
    ) -> None:
        self.combiner, self.has_axes = combiner, axes is not None
        counts = tuple(max(1, count) for count in tiling.bands.whole)
        self.kept = [n for n in range(len(counts)) if axes is not None and n not in axes]
        self._band = tuple(1 if n in self.kept else count for n, count in enumerate(counts))
        self._tiles = tuple(count if n in self.kept else 1 for n, count in enumerate(counts))
        self._strides = strides_of(self._band, 1)
        self.count = math.prod(self._band)
        """Of the blocks for one tile."""
        self.tile_count = math.prod(self._tiles)
        self.feed = Feed(inputs, tiling, self._band, keywords)

    def node_at(self, position: Shape) -> Node:
        """A tile is known by the position of its first block."""
        tile = tuple(n * (count == 1) for n, count in zip(position, self._band, strict=True))
        steps = zip(position, tile, self._strides, strict=True)
        return Node(tile, 0, sum((n - first) * stride for n, first, stride in steps))

    def nodes(self, level: int) -> Iterator[Node]:
        for tile in map(partial(coordinates_in, self._tiles), range(self.tile_count)):
            yield from (Node(tile, level, n) for n in range(-(-self.count >> level)))

    def positions_in(self, node: Any) -> Iterator[Shape]:
        first = node.number << node.level
        for number in range(first, min(first + (1 << node.level), self.count)):
            yield tuple(map(int.__add__, node.tile, coordinates_in(self._band, number)))

    def place_of(self, position: Shape) -> Box:
        """In the answer."""
        covered = self.feed.tiling.covered(position)
        return tuple(covered[axis] for axis in self.kept)

    @contextlib.contextmanager
    def run(
        self,
        acc: vpp.VPP_ACC,
        watches: Sequence[Watch],
        positions: Iterable[Shape],
        top: int | None = None,
    ) -> Iterator[Iterator[tuple[Shape, Any]]]:
        """Each position, with the value of the node at the `top` if it completes one."""
        partials = _Partials(self, Pairs(self.count, top))
        try:
            with self.feed.results(acc, watches, positions, partial(_Part, partials)) as results:
                yield results
        finally:
            partials.pairs.clear()


class _Partials:
    """The results of one run on the devices. Those that wait belong to no job, and to no stream."""

    def __init__(self, plan: _Plan, pairs: Pairs) -> None:
        self._plan, self.pairs = plan, pairs
        self._kinds: dict[None, Any] = {}
        self.nbytes: int | None = None
        """Of the largest result so far."""

    def add(self, position: Shape, returned: Any, acc: Any) -> Any:
        self._plan.combiner.require_suited(returned)
        value = _copied(returned, acc.xp)  # it may be a view of the block, or of the unit's state
        self._check(position, returned, value)
        self.nbytes = max(self.nbytes or 0, sum(array.nbytes for array in listed(value)))
        acc.stream.synchronize()
        return self.pairs.add(self._plan.node_at(position), value, partial(self._combine, acc))

    def _combine(self, acc: Any, *values: Any) -> Any:
        earlier, later = (_moved(value, acc.xp) for value in values)
        value = self._plan.combiner(acc.xp, earlier, later)
        try:
            return _moved(value, acc.xp)
        finally:
            acc.stream.synchronize()  # before another unit reads it, or reuses the two

    def _check(self, position: Shape, returned: Any, value: Any) -> None:
        plan, kinds = self._plan, []
        block, kept = (
            shape_of(plan.feed.tiling.covered(position)),
            shape_of(plan.place_of(position)),
        )
        for given, array in zip(listed(returned), listed(value), strict=True):
            is_number = type(given) in (bool, int, float)
            is_unreduced = array.shape == block != kept
            if (
                plan.has_axes
                and not is_number
                and (array.shape[: len(kept)] != kept or is_unreduced)
            ):
                raise ValueError(
                    f"The kernel made {array.shape} of a block of {block}, and axis calls for "
                    f"{kept}. Reduce the block over the same axes as you pass to reduce."
                )
            kinds.append((array.shape[len(kept) :], str(array.dtype)))
        if not plan.combiner.is_function and kinds != (
            earlier := self._kinds.setdefault(None, kinds)
        ):
            raise ValueError(
                f"One result has the further axes and dtypes {kinds}, but another {earlier}. "
                "Return the same kind each time, or pass the axis that the kernel reduces."
            )


def _copied(result: Any, xp: Any) -> Any:
    arrays = listed(result)
    for array in arrays:
        if not (hasattr(array, "shape") or isinstance(array, int | float | complex)):
            raise TypeError(
                f"A result is a {type(array).__name__}. For reduce, return an array or a number, "
                "or a tuple of them, without vpp.on_device."
            )
        if masked_items(array).any():
            raise TypeError("A result has masked items, which would be combined. Fill them.")
    return like(result, [_on(xp, array).copy() for array in arrays])


def _moved(result: Any, xp: Any) -> Any:
    if result is None:
        raise TypeError("combine returned None. Return what its two arguments make.")
    return like(result, [_on(xp, array) for array in listed(result)])


def _on(xp: Any, array: Any) -> Any:
    """On the current device. The accelerator may have several, and of several kinds."""
    is_cupys = hasattr(array, "__cuda_array_interface__") and hasattr(array, "get")
    return xp.asarray(array.get() if xp is np and is_cupys else array)


class _Part(vpp.Storable):
    """Only a result that completes a node at the top is downloaded."""

    def __init__(self, partials: _Partials, position: Shape) -> None:
        self._partials, self._position = partials, position

    @property
    def nbytes(self) -> int | None:
        """The result, its copy, and what that is combined into."""
        return None if (nbytes := self._partials.nbytes) is None else 3 * nbytes

    def pack(self, result: Any, acc: Any) -> Any:
        return self._partials.add(self._position, result, acc)

    def store(self, data: Any) -> tuple[Shape, Any]:
        return self._position, data


class _Answer:
    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self.value: Any = None

    def add(self, tile: Any, value: Any) -> None:
        plan = self._plan
        if value is None:
            return
        arrays = [*map(np.asarray, listed(value))]
        if plan.tile_count == 1:
            self.value = like(value, [array.copy()[()] for array in arrays])
            return
        place, shape = plan.place_of(tile), tuple(plan.feed.inputs.shape[n] for n in plan.kept)
        if self.value is None:
            wholes = [np.empty(shape + each.shape[len(shape) :], each.dtype) for each in arrays]
            self.value = like(value, wholes)
        for whole, array in zip(listed(self.value), arrays, strict=True):
            part = whole[slices_of(place)]
            if array.dtype != part.dtype or array.shape not in ((), part.shape):
                raise ValueError(
                    f"A tile of the answer is {array.shape} of {array.dtype}, and must be "
                    f"{part.shape} of {part.dtype}. Have combine keep the kind of the results."
                )
            part[...] = array


def _reduce_on_cluster(runner: Runner, plan: _Plan, answer: _Answer, report: Report) -> None:
    """An item is a node, so the pairs are the same as on one machine."""
    from vppacc.arrays._jobs import on_cluster  # Dask is optional

    inputs, level = plan.feed.inputs, (plan.count - 1).bit_length()
    on_cluster.require_shared_sources(inputs)
    fewest = on_cluster.fewest_items(runner)
    while level and plan.tile_count * -(-plan.count >> level) < fewest:
        level -= 1

    def work(acc: vpp.VPP_ACC, nodes: list[Node]) -> Iterator[Any]:
        positions = itertools.chain.from_iterable(map(plan.positions_in, nodes))
        with (
            on_cluster.watching_on_worker(inputs) as watches,
            plan.run(acc, watches, positions, level) as results,
        ):
            values = {
                plan.node_at(at)._replace(
                    level=level, number=plan.node_at(at).number >> level
                ): value
                for at, value in results
                if value is not None
            }
        return map(values.get, nodes)

    pairs = Pairs(plan.count)

    def note(node: Node, value: Any) -> None:
        def combine(earlier: Any, later: Any) -> Any:
            return _moved(plan.combiner(np, _moved(earlier, np), _moved(later, np)), np)

        answer.add(node.tile, pairs.add(node, value, combine))
        report(
            sum(inputs.nbytes_in(plan.feed.tiling.covered(at)) for at in plan.positions_in(node))
        )

    on_cluster.run_all(runner, work, plan.nodes(level), note)

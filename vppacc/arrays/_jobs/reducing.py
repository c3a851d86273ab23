"""`reduce`: a kernel over whole arrays, whose results are combined into one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._jobs.combining import Combine, Combiner
from vppacc.arrays._jobs.inputs import Inputs, axes_in
from vppacc.arrays._jobs.partials import combined
from vppacc.arrays._jobs.progress import Progress, reporting
from vppacc.arrays._jobs.reduction import Answer, Reduction
from vppacc.arrays._jobs.runner import Runner, watching
from vppacc.arrays._tiles.defaults import Wishes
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
    depend only on the blocks, so every run gives the same bits. Default blocks may be larger on a
    GPU, so pass `shape` for the same bits with another card, `memory_limit` or `client`.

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
    tiling = Tiling(inputs.layout, shape, 0, Wishes(filling=runner.filling_bytes(inputs)))
    reduction = Reduction(inputs, tiling, axes, Combiner(combine), kwargs)
    answer = Answer(reduction)
    with contextlib.ExitStack() as stack:
        with keeping_interrupts():
            places = [source.whereabouts for source in inputs.sources]
            report = stack.enter_context(reporting(progress, inputs.nbytes, places))
            watches = stack.enter_context(watching(inputs))
        if client is not None:
            from vppacc.arrays._jobs.on_cluster import reduce_on_cluster  # Dask is optional

            reduce_on_cluster(runner, reduction, answer, report)
            return answer.value
        with combined(reduction, acc, watches, reduction.feed.positions()) as results:
            for position, value in results:
                if value is not None:
                    answer.add(reduction.node_at(position).tile, value)
                report(reduction.feed.nbytes_at(position))
        return answer.value

"""`map_blocks`: a kernel over whole arrays, into others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._changes import Watch
from vppacc.arrays._jobs import outs as outputs
from vppacc.arrays._jobs.assembly import Assembly
from vppacc.arrays._jobs.feed import Feed
from vppacc.arrays._jobs.identity import digests_of
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._jobs.ordering import group_for, order_for
from vppacc.arrays._jobs.overlap import safe_from
from vppacc.arrays._jobs.progress import Progress, Report, reporting
from vppacc.arrays._jobs.runner import Runner, watching
from vppacc.arrays._jobs.shaping import Shaping, Zoom
from vppacc.arrays._jobs.shared_storage import require_shared_outs
from vppacc.arrays._outputs.targets import Target
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.defaults import Wishes
from vppacc.arrays._tiles.tiling import Halo, TileShape, Tiling

# Encoding takes so long that Python's share does not show, and each stage holds a few blocks.
_ENCODED_ON_CPU = 10 << 20


def map_blocks(
    acc: Any,
    source: Any,
    out: Any,
    shape: TileShape = None,
    *,
    halo: Halo = 0,
    zoom: Zoom = 1,
    drop_axis: int | Sequence[int] | None = None,
    with_position: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    progress: Progress = False,
    client: Any = None,
    **kwargs: Any,
) -> None:
    """Write `acc.kernel(*blocks, **kwargs)`, less its halo, to the blocks' place in `out`.

    With a halo as wide as its reach, a stencil so gives what it would on the whole array. A result
    keeps its block's length on each axis that is cut, apart from `zoom` and `drop_axis`. Its other
    axes and its dtype are free, and the first result fixes them.

    Args:
        acc: An accelerator that is not in a run. With `client`, its class.
        source: An `Array`, or what `open` takes; or a tuple of those, which are broadcast as in
            NumPy. The kernel gets a block of each, in which an axis that is missing or 1 stays so.
        out: A path, which gets its name only when it is complete: a new Zarr array if it ends in
            `.zarr`, and else a `.npy` file. Or an array of the result's shape that takes slice
            assignment, and whose dtype holds the results' values, though floats may be rounded.
            Or a tuple of those, and then the kernel returns as many arrays.
        shape: As for `Array.iter_blocks`, but the default follows the chunks of `out`. For a pipe,
            it is always whole rows.
        halo: Likewise. With a halo, `out` must not be a source.
        zoom: A result's length over its block's: one number, or one for each axis. The halo is
            widened until it zooms to whole items. The kernel may round the last block either way.
        drop_axis: One axis or several, which are never cut, and which the results lack.
        with_position: Whether the kernel gets the keyword `position`: the slices that its blocks
            cover, with the halo.
        overwrite: Whether a file or a Zarr store at the path `out` may be replaced.
        resume: For `.zarr` paths. Unfinished work is kept in `out + ".unfinished"`, and the same
            call goes on from there.
        progress: `True` for a bar on standard error; or a function, which is called on this thread
            with each further count of the sources' uncompressed bytes that are done.
        client: A Dask client, whose workers then read the sources and write `out` themselves. They
            must share the storage, and `out` must be Zarr.
        **kwargs: They go to every call, as in `VPP_ACC.map`.

    Raises:
        FileExistsError: `out` exists, and `overwrite` is false.
        OSError: A source was changed or moved during the job, `out` cannot be written, or another
            job is writing it.
        OutOfMemory: A block and its results do not fit.
        TypeError: A result is not an array or has a mask that `out` would lose; `out` is lazy or
            takes no assignment; or an argument does not suit `resume` or `client`.
        ValueError: A source, a result or `out` has the wrong shape; `out` cannot hold a value,
            overlaps a source or is named as another format; the unfinished work is another
            call's; or a chunk is damaged.

    Example:
        >>> class Scale(vpp.VPP_ACC):
        ...     def kernel(self, block, factor):
        ...         return block * factor
        >>> out = np.zeros(5, int)
        >>> with Scale() as scale:
        ...     arrays.map_blocks(scale, np.arange(5), out, shape=2, factor=10)
        >>> out.tolist()
        [0, 10, 20, 30, 40]
    """
    runner, inputs = Runner(acc, client), Inputs.of(source)
    shaping = Shaping(inputs.shape, zoom, drop_axis)
    asked = Tiling(inputs.layout, shape, halo, shaping.wishes())
    shaping.require_fit(asked)
    outs = list(out) if isinstance(out, tuple | list) else [out]
    _require_sense(runner, outs, resume, with_position and "position" in kwargs)
    job = None
    if resume:
        options = {"shape": None if shape is None else asked.tile, "halo": asked.halo}
        job = _job_of(runner, inputs, shaping, {**options, "with_position": with_position}, kwargs)
    likeness = outputs.likeness_of(inputs, shaping, None if shape is None else asked)
    has_halo, limit = any(asked.halo), runner.memory_limit
    with contextlib.ExitStack() as stack:
        with keeping_interrupts():
            outputs.require_suitable_paths(outs, inputs, has_halo)
            targets = stack.enter_context(outputs.opened(outs, likeness, overwrite, job, limit))
            # Only now can default blocks be chosen, since they follow the chunks of the targets.
            wishes = _wishes_of(shaping, targets, runner, inputs)
            tiling = Tiling(inputs.layout, shape, halo, wishes)
            _require_known_shapes(shaping, tiling, targets, runner)
            if client is None:
                inputs = _safe_from(stack, targets, inputs, has_halo or not shaping.keeps_places)
            written = [target.whereabouts for target in targets]
            places = [*written, *(each.whereabouts for each in inputs.sources)]
            report = stack.enter_context(reporting(progress, inputs.nbytes, places))
            watches = stack.enter_context(watching(inputs, written, has_halo))
        group = group_for(tiling, () if runner.is_sequential else wishes.files)
        if client is None:
            feed = Feed(inputs, tiling, order_for(tiling, group, limit), kwargs, with_position)
            _map_here(runner, feed, shaping, targets, watches, report)
        else:
            from vppacc.arrays._jobs.on_cluster import map_on_cluster  # Dask is optional

            feed = Feed(inputs, tiling, group, kwargs, with_position)
            map_on_cluster(runner, feed, shaping, targets, wishes.files, report)


def _map_here(
    runner: Runner,
    feed: Feed,
    shaping: Shaping,
    targets: Sequence[Target],
    watches: Sequence[Watch],
    report: Report,
) -> None:
    assembly = Assembly(shaping, feed, targets, runner)
    last_first = shaping.is_rounded(feed.tiling) and _takes_any_order(targets, runner)
    with contextlib.closing(assembly.gate):
        for positions in _passes(feed, last_first):
            if any(target.is_resumed for target in targets):
                positions = _lacking(feed, assembly, positions, report)
            with feed.results(runner.acc, watches, positions, assembly.part_for) as parts:
                for part in parts:
                    part.finish()
                    report(feed.nbytes_at(part.position))


def _job_of(
    runner: Runner,
    inputs: Inputs,
    shaping: Shaping,
    options: dict[str, Any],
    keywords: dict[str, Any],
) -> dict[str, str]:
    """What a call must have in common with one that it resumes, under the names of an error."""
    return digests_of(
        {
            "the accelerator's class": runner.name,
            **{f"source {number}": each for number, each in enumerate(inputs.sources, 1)},
            "zoom and drop_axis": (shaping.kept, [*map(str, shaping.zooms)]),
            **options,
            **{f"the keyword {name}": value for name, value in keywords.items()},
        }
    )


def _require_sense(runner: Runner, outs: list[Any], resume: bool, has_two_positions: bool) -> None:
    if not outs:
        raise ValueError("There is no out. Pass at least one.")
    if has_two_positions:
        raise TypeError("with_position gives the kernel the keyword position. Rename yours.")
    if resume and not all(map(outputs.is_new_zarr, outs)):
        raise ValueError("resume is for paths that end in .zarr. Make each out such a path.")
    if resume and runner.is_sequential:
        raise ValueError("A SEQUENTIAL accelerator's state would be lost. Leave out resume.")
    if runner.client is not None:
        require_shared_outs(outs)


def _wishes_of(
    shaping: Shaping, targets: Sequence[Target], runner: Runner, inputs: Inputs
) -> Wishes:
    chunked = [target for target in targets if target.chunks]
    wishes = shaping.wishes([each.chunks for each in chunked], [each.files for each in chunked])
    needs_rows = not all(target.takes_tiles for target in targets)
    room, filling = runner.room_for_a_block, runner.filling_bytes(inputs)
    wishes = wishes._replace(needs_rows=needs_rows, room=room, filling=filling)
    return (
        wishes._replace(enough=_ENCODED_ON_CPU) if chunked and not runner.has_own_memory else wishes
    )


def _takes_any_order(targets: Sequence[Target], runner: Runner) -> bool:
    return not runner.is_sequential and all(target.takes_tiles for target in targets)


def _require_known_shapes(
    shaping: Shaping, tiling: Tiling, targets: Sequence[Target], runner: Runner
) -> None:
    for target in targets:
        if target.shape is not None:
            shaping.require_suitable(target.shape, tiling)
        elif shaping.is_rounded(tiling) and not _takes_any_order(targets, runner):
            raise ValueError(
                f"Only the last block would show how the kernel rounds the zoom of {tiling.shape}, "
                "and a pipe or a SEQUENTIAL accelerator cannot take that first. Pass an array as "
                f"out, or a view of the source whose shape is a multiple of {shaping.steps}."
            )


def _safe_from(
    stack: contextlib.ExitStack, targets: Sequence[Target], inputs: Inputs, is_shifted: bool
) -> Inputs:
    handles = outputs.handles_of(targets)
    guards = [safe_from(handles, s, is_shifted or s.shape != inputs.shape) for s in inputs.sources]
    return Inputs([*map(stack.enter_context, guards)])


def _passes(feed: Feed, last_first: bool) -> Iterator[Iterator[Shape]]:
    """The last block may have to go first and alone, to show the shape of the whole."""
    if not last_first:
        yield feed.positions()
        return
    last = tuple(count - 1 for count in feed.tiling.bands.whole)
    yield iter([last])
    yield (position for position in feed.positions() if position != last)


def _lacking(
    feed: Feed, assembly: Assembly, positions: Iterator[Shape], report: Report
) -> Iterator[Shape]:
    for position in positions:
        if assembly.lacks(position):
            yield position
        else:
            report(feed.nbytes_at(position))

"""`map_blocks`: a kernel over a whole array, into another."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import vppacc as vpp
from vppacc._files.atomic import atomic_output
from vppacc._files.inspecting import PATH_TYPES
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._array import Array, open
from vppacc.arrays._assembly import Assembly
from vppacc.arrays._block import blocks_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._overlap import refuse_path_of_source, safe_from
from vppacc.arrays._places import NETCDF
from vppacc.arrays._targets import ArrayTarget, FileTarget, Target
from vppacc.arrays._tiles.defaults import default_rows
from vppacc.arrays._tiles.tiling import Halo, TileShape, Tiling
from vppacc.arrays._turns import one_at_a_time

Progress: TypeAlias = Callable[[int], object]

_OTHER_FORMATS = ".h5", ".hdf5", ".nc", ".npz", ".nxs", ".tif", ".tiff", ".zarr"


def map_blocks(
    acc: vpp.VPP_ACC,
    source: Any,
    out: Any,
    shape: TileShape = None,
    *,
    halo: Halo = 0,
    overwrite: bool = False,
    progress: bool | Progress | None = False,
    **kwargs: Any,
) -> None:
    """Write `acc.kernel(block, **kwargs)`, less its halo, to each block's place in `out`.

    With a halo as wide as its reach, a stencil so gives what it would on the whole array. A result
    keeps its block's length on each axis that is cut. Its other axes and its dtype are free, and
    the first result fixes them. Results are written in order, on a writer's thread.

    Args:
        acc: An accelerator that is not in a run.
        source: An `Array`, or what `open` takes.
        out: A path to a new `.npy` file, which appears only when it is complete; or an array of
            the result's shape that takes slice assignment. Its dtype must hold the results' values,
            though floats may be rounded.
        shape: As for `Array.iter_blocks`. For a pipe, the default is always whole rows.
        halo: Likewise. With a halo, `out` must not be the source.
        overwrite: Whether an existing file at the path `out` may be replaced.
        progress: `True` for a bar on standard error; or a function, which is called on this thread
            with each further count of the source's uncompressed bytes that are done.
        **kwargs: They go to every call, as in `VPP_ACC.map`.

    Raises:
        FileExistsError: `out` exists, and `overwrite` is false.
        OSError: The source was changed or moved during the job, or `out` cannot be written.
        OutOfMemory: A block and its result do not fit.
        TypeError: A result is not an array or has a mask that `out` would lose, or `out` is lazy or
            takes no assignment.
        ValueError: A result or `out` has the wrong shape, `out` cannot hold a value, overlaps the
            source or is named as another format, or a chunk is damaged.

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
    array = open(source)
    tiling = Tiling(array._source, shape, halo)
    itemsize, has_halo = array.dtype.itemsize, any(tiling.halo)
    with contextlib.ExitStack() as stack:
        with keeping_interrupts():
            target = _open_target(stack, out, array, has_halo, overwrite)
            if isinstance(target, ArrayTarget):
                array = stack.enter_context(safe_from(target.handle, array, tiling))
            report = stack.enter_context(_reporting(progress, math.prod(array.shape) * itemsize))
            watch = stack.enter_context(_watching(array, target, has_halo))
        if shape is None and array.shape and not target.takes_tiles:
            tiling = Tiling(array._source, default_rows(array.shape, itemsize, array.chunks), halo)
        assembly = Assembly(array.shape, tiling.cut_axes, target, watch.gate)
        # An empty array has no tiles, but the kernel must still show what kind of result it gives.
        tiles = stack.enter_context(contextlib.closing(blocks_of(array._source, tiling, watch)))
        blocks, again = itertools.tee([array[...]] if 0 in array.shape else tiles)
        results: Any = acc.map(blocks, map(assembly.part_for, again), **kwargs)
        stack.callback(results.close)  # which cancels the calls that have not begun
        for part in results:
            part.finish()
            with _turn_for_progress(array, target):
                report(math.prod(axis.stop - axis.start for axis in part.block.slices) * itemsize)


def _open_target(
    stack: contextlib.ExitStack, out: Any, array: Array, has_halo: bool, overwrite: bool
) -> Target:
    if not isinstance(out, PATH_TYPES):
        return ArrayTarget(out)
    if (path := os.fsdecode(out)).lower().endswith(_OTHER_FORMATS):
        raise ValueError(
            f"{path}: a path becomes a .npy file. For another format, create the array with its "
            "library, and pass that."
        )
    refuse_path_of_source(path, array, has_halo)
    return FileTarget(stack.enter_context(atomic_output(out, overwrite=overwrite)))


@contextlib.contextmanager
def _watching(array: Array, target: Target, has_halo: bool) -> Iterator[Watch]:
    source, theirs = array._source, target.whereabouts
    # An object of an unknown class may be the source in disguise, which only a halo makes harmful.
    may_be_in_place = source.whereabouts.meets(theirs) or not (theirs.own.kind or has_halo)
    watch = Watch(source, theirs.places)
    with watch.whole_job(may_be_in_place):
        yield watch


def _turn_for_progress(array: Array, target: Target) -> contextlib.AbstractContextManager[object]:
    """The function may use the job's files, as to flush one, while other threads do."""
    libraries = array._source.whereabouts.libraries | target.whereabouts.libraries
    return one_at_a_time() if NETCDF in libraries else contextlib.nullcontext()


@contextlib.contextmanager
def _reporting(progress: bool | Progress | None, total: int) -> Iterator[Progress]:
    if callable(progress):
        yield progress
    elif progress:
        from tqdm import tqdm  # slow to import

        with tqdm(total=total, unit="B", unit_scale=True) as bar:
            yield bar.update
    else:
        yield lambda _: None

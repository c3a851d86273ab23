"""`map_blocks`: a kernel over a whole array, into another."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc.arrays._array import Array, open
from vppacc.arrays._block import Block
from vppacc.arrays._library import is_same_file, turn_at
from vppacc.arrays._npy import NpySource
from vppacc.arrays._npy_writer import NpyWriter
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiling import Halo, TileShape, Tiling
from vppacc.filters import atomic_output

Progress: TypeAlias = Callable[[int], object]
_Opener: TypeAlias = Callable[[Shape, np.dtype[Any]], Any]
"""Given the shape and dtype of the whole result, it returns what takes its parts."""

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
    the first result fixes them.

    Args:
        acc: An accelerator that is not in a run.
        source: An `Array`, or what `open` takes.
        out: A path to a new `.npy` file, which appears only when it is complete; or an array of
            the result's shape that takes slice assignment.
        shape: As for `Array.iter_blocks`.
        halo: Likewise. With a halo, `out` must not be the source.
        overwrite: Whether an existing file at the path `out` may be replaced.
        progress: `True` for a bar on standard error; or a function, which is called on this thread
            with each further count of the source's uncompressed bytes that are done.
        **kwargs: They go to every call, as in `VPP_ACC.map`.

    Raises:
        FileExistsError: `out` exists, and `overwrite` is false.
        OutOfMemory: A block does not fit.
        TypeError: A result is not an array, or `out` takes no assignment.
        ValueError: A result or `out` has the wrong shape, `out` overlaps the source or is named as
            another format, or a chunk is damaged.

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
    tiling = array._tiling(shape, halo)
    itemsize = array.dtype.itemsize
    with (
        _output(out, array, any(tiling.halo), overwrite) as open_target,
        _reporting(progress, math.prod(array.shape) * itemsize) as report,
    ):
        assembly = _Assembly(array.shape, tiling.cut_axes, open_target)
        results: Any = acc.map(_blocks(array, tiling), **kwargs)
        with contextlib.closing(results):  # which cancels the calls that have not begun
            for block in _blocks(array, tiling):
                assembly.add(block, next(results))
                report(math.prod(axis.stop - axis.start for axis in block.slices) * itemsize)


def _blocks(array: Array, tiling: Tiling) -> Iterator[Block]:
    """An empty array has no tiles, but the kernel must still show what kind of result it gives."""
    return iter([array[...]]) if 0 in array.shape else array._blocks(tiling)


class _Assembly:
    """The whole result, as it is put together from those of the blocks."""

    def __init__(self, source_shape: Shape, cut_axes: list[int], open_target: _Opener) -> None:
        self._cut_lengths = {axis: source_shape[axis] for axis in cut_axes}
        self._open_target = open_target
        self._kind: tuple[Shape, np.dtype[Any]] | None = None

    def add(self, block: Block, result: Any) -> None:
        result = self._checked(block, result)
        shape = tuple(self._cut_lengths.get(*pair) for pair in enumerate(result.shape))
        if self._kind is None:
            self._kind = shape, result.dtype
            self._target = self._open_target(*self._kind)
        elif self._kind != (shape, result.dtype):
            raise ValueError(
                f"The result for {block.slices} is {result.shape} of {result.dtype}, but the first "
                f"was part of {self._kind[0]} of {self._kind[1]}. Return the same kind each time."
            )
        place, inner = [slice(0, length) for length in shape], [slice(None)] * len(shape)
        for axis in self._cut_lengths:
            place[axis], inner[axis] = block.slices[axis], block.inner[axis]
        with turn_at(self._target):
            self._target[tuple(place)] = result[tuple(inner)]

    def _checked(self, block: Block, result: Any) -> NDArray[Any]:
        if not isinstance(result, np.ndarray | np.generic) or result.dtype.hasobject:
            raise TypeError(
                f"The kernel returned a {type(result).__name__}. For map_blocks, return one array "
                "of numbers, without vpp.on_device."
            )
        for axis in self._cut_lengths:
            if result.shape[axis : axis + 1] != block.shape[axis : axis + 1]:
                raise ValueError(
                    f"The kernel made {result.shape} of a block of {block.shape}. Keep the length "
                    f"of axis {axis}, with any halo, since the array is cut along it. For results "
                    "of other shapes, use acc.map(array.iter_blocks())."
                )
        return np.asarray(result)


@contextlib.contextmanager
def _output(out: Any, array: Array, has_halo: bool, overwrite: bool) -> Iterator[_Opener]:
    source = array._source
    is_path = isinstance(out, str | bytes | os.PathLike)
    if is_path:
        if os.fsdecode(out).lower().endswith(_OTHER_FORMATS):
            raise ValueError(
                f"{os.fsdecode(out)}: a path becomes a .npy file. For another format, create the "
                "array with its library, and pass that."
            )
        # A .npy file may be replaced by its result, but not a file that may hold other things too.
        is_replaceable = isinstance(source, NpySource) and not has_halo
        is_source = is_same_file(out, source.path) and not is_replaceable
    elif hasattr(out, "__setitem__"):
        is_source = source.overlaps(out, is_harmless_in_place=not has_halo)
    else:
        raise TypeError(
            f"out is of type {type(out).__name__}. Pass a path, or an array that takes assignment."
        )
    if is_source:
        raise ValueError(
            "out overlaps the source, which would be spoilt while it is needed. Write elsewhere."
        )
    if not is_path:
        yield partial(_require_shape, out)
        return
    with atomic_output(out, overwrite=overwrite) as file:
        yield partial(NpyWriter, file)


def _require_shape(out: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    if tuple(getattr(out, "shape", shape)) != shape:
        raise ValueError(f"out has the shape {out.shape}, but the results make up {shape}.")
    return out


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

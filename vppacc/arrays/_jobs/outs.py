"""Opening the `out`s of `map_blocks`, and giving them their names in the end."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vppacc._files.atomic import atomic_output
from vppacc._files.inspecting import PATH_TYPES
from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._jobs.overlap import refuse_path_of_source, refuse_shared_outs
from vppacc.arrays._jobs.shaping import Shaping
from vppacc.arrays._opening import require
from vppacc.arrays._outputs.choosing import target_for
from vppacc.arrays._outputs.likeness import Likeness, chunks_dividing, chunks_within
from vppacc.arrays._outputs.targets import ArrayTarget, FileTarget, Target
from vppacc.arrays._selection import Shape
from vppacc.arrays._tiles.tiling import Tiling

_OTHER_FORMATS = ".h5", ".hdf5", ".nc", ".npz", ".nxs", ".tif", ".tiff"
_MOST_BYTES_FOR_A_CHUNK = 64 << 20  # of the sources


def is_new_zarr(out: Any) -> bool:
    return isinstance(out, PATH_TYPES) and os.fsdecode(out).rstrip("/").lower().endswith(".zarr")


def require_suitable_paths(outs: Sequence[Any], inputs: Inputs, has_halo: bool) -> None:
    for path in _paths_among(outs):
        _require_known_format(path)
        for source in inputs.sources:
            refuse_path_of_source(path, source, has_halo)


def _paths_among(outs: Sequence[Any]) -> list[str]:
    return [os.fsdecode(out) for out in outs if isinstance(out, PATH_TYPES)]


@contextlib.contextmanager
def opened(
    outs: Sequence[Any],
    likeness: Likeness,
    overwrite: bool,
    job: Mapping[str, str] | None,
    memory_limit: int | None,
) -> Iterator[list[Target]]:
    """A target for each. They are published if the block ends without an exception.

    Args:
        job: As for `Draft`.
    """
    arrays = {number: out for number, out in enumerate(outs) if not isinstance(out, PATH_TYPES)}
    given = {number: target_for(out, memory_limit) for number, out in arrays.items()}
    refuse_shared_outs(_paths_among(outs), [target.handle for target in given.values()])
    with contextlib.ExitStack() as stack:
        targets: list[Target] = []
        for number, out in enumerate(outs):
            if number in given:
                target: Target = given[number]
            elif is_new_zarr(out):
                require("zarr", "zarr", name := os.fsdecode(out))
                from vppacc.arrays._outputs.draft import drafted
                from vppacc.arrays._outputs.new_zarr import NewZarrTarget

                own = job and {**job, "its place among the outs": f"{number + 1} of {len(outs)}"}
                draft = stack.enter_context(drafted(name, overwrite, own))
                target = NewZarrTarget(draft, likeness, memory_limit)
            else:
                target = FileTarget(stack.enter_context(atomic_output(out, overwrite=overwrite)))
            targets.append(stack.enter_context(contextlib.closing(target)))
        yield targets
        for target in targets:
            target.require_complete()
        for target in targets:
            target.publish()


def handles_of(targets: Sequence[Target]) -> list[Any]:
    """Those of the arrays that were given."""
    return [target.handle for target in targets if isinstance(target, ArrayTarget)]


def _require_known_format(path: str) -> None:
    if "://" in path and not os.path.isdir(os.path.dirname(path.rstrip("/"))):
        # It is not shown, as it may hold a secret.
        raise ValueError("out is a URL. Pass a path, or create the array with zarr and pass that.")
    if path.lower().endswith(_OTHER_FORMATS):
        raise ValueError(
            f"{path}: a path becomes a Zarr array if it ends in .zarr, and else a .npy file. For "
            "another format, create the array with its library, and pass that."
        )
    if (
        not is_new_zarr(path)
        and is_new_zarr(os.path.dirname(path))
        and "." not in os.path.basename(path)
    ):
        raise ValueError(
            f"{path}: this would be a .npy file in a Zarr store. End the name in .zarr, or create "
            "the array in its group with zarr, and pass that."
        )


def likeness_of(inputs: Inputs, shaping: Shaping, given: Tiling | None) -> Likeness:
    """For new arrays. If the source has no chunks, theirs make up the blocks that are `given`."""
    layout, lengths = inputs.layout, tuple(max(1, *each) for each in shaping.lengths)

    def zoomed(shape: Shape) -> Shape:
        axes = zip(shaping.kept, shaping.zooms, lengths, strict=True)
        return tuple(min(math.ceil(shape[axis] * zoom), length) for axis, zoom, length in axes)

    shards: Shape = ()
    if not layout.chunks:
        itemsize = layout.itemsize
        chunks = (
            chunks_dividing(zoomed(given.tile), itemsize)
            if given
            else chunks_within(lengths, itemsize, {})
        )
    else:
        axes = zip(shaping.kept, shaping.zooms, lengths, strict=True)
        chunks = tuple(
            layout.chunks[n] if by == 1 else min(layout.chunks[n], end) for n, by, end in axes
        )
        needed = math.prod(map(min, shaping.unit_for([chunks]), layout.shape)) * layout.itemsize
        if needed > _MOST_BYTES_FOR_A_CHUNK and min(shaping.zooms, default=1) < 1:
            chunks = zoomed(layout.chunks)
        if layout.shards:
            counts = (layout.shards[axis] // layout.chunks[axis] for axis in shaping.kept)
            shards = tuple(map(int.__mul__, counts, chunks))
    dims = [inputs.dims[axis] for axis in shaping.kept]
    return Likeness(inputs.lead, shaping.lengths, dims, chunks, shards)

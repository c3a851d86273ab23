"""Which arrays the workers of a cluster can read and write themselves."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vppacc.arrays._jobs.inputs import Inputs
from vppacc.arrays._jobs.outs import is_new_zarr
from vppacc.arrays._places import ZARR, is_zarr_array, whereabouts_of
from vppacc.arrays._source import Source


def require_shared_sources(inputs: Inputs) -> None:
    import cloudpickle  # which comes with Dask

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

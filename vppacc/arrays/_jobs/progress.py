"""Telling the caller how far a job has come."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from vppacc.arrays._places import NETCDF, Whereabouts
from vppacc.arrays._turns import one_at_a_time

Report: TypeAlias = Callable[[int], object]
Progress: TypeAlias = bool | Report | None


@contextlib.contextmanager
def reporting(progress: Progress, total: int, arrays: Iterable[Whereabouts]) -> Iterator[Report]:
    """It gives what is called with each further count of bytes."""
    if callable(progress):
        # The function may use the job's files, as to flush one, while other threads do.
        needs_turn = any(NETCDF in each.libraries for each in arrays)

        def report(nbytes: int) -> None:
            with one_at_a_time() if needs_turn else contextlib.nullcontext():
                progress(nbytes)

        yield report
    elif progress:
        from tqdm import tqdm  # slow to import

        with tqdm(total=total, unit="B", unit_scale=True) as bar:
            yield bar.update
    else:
        yield lambda _: None

"""An accelerator on each worker of a Dask cluster. Needs the extra `cluster`, which is Dask.

Items travel in ordinary tasks, many to a task. They should be small, like the names of files:
the workers read and write the data themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from distributed import Client

import vppacc as vpp
from vppacc.cluster._dispatch import Dispatcher, Feed

__all__ = ["Outcome", "Summary", "run"]

_Item = TypeVar("_Item")
_Accelerator = TypeVar("_Accelerator", bound=vpp.VPP_ACC)


@dataclass(frozen=True)
class Outcome(Generic[_Item]):
    """What became of one item.

    Attributes:
        item: The item, as it was given to `run`.
        result: What `work` gave for it. `None` if it failed or was skipped.
        error: The exception, if it failed.
        skipped: Whether `skip` left it out.
    """

    item: _Item
    result: Any = None
    error: Exception | None = None
    skipped: bool = False


@dataclass
class Summary(Generic[_Item]):
    """What became of all the items. It prints as the counts, and a line for each failure.

    Attributes:
        done: The number of items that succeeded.
        skipped: The number that `skip` left out.
        failures: The outcome of each item that failed.
    """

    done: int = 0
    skipped: int = 0
    failures: list[Outcome[_Item]] = field(default_factory=list)

    def __str__(self) -> str:
        counts = f"{self.done:,} done, {self.skipped:,} skipped, {len(self.failures):,} failed"
        return "\n".join([counts, *(f"{each.item!r}: {each.error!r}" for each in self.failures)])


def run(
    client: Client,
    accelerator: Callable[[], _Accelerator],
    work: Callable[[_Accelerator, list[_Item]], Iterable[Any] | None],
    items: Iterable[_Item],
    *,
    skip: Callable[[_Item], object] | None = None,
    on_outcome: Callable[[Outcome[_Item]], object] | None = None,
    items_per_task: int | None = None,
) -> Summary[_Item]:
    """Put items through one accelerator on each worker of a Dask cluster, and wait for them all.

    An item fails, without stopping the others, if its result is an exception, if it makes `work`
    raise, or if it brings its worker down. Any item may be done more than once. Every
    `pathlib.Path` that goes to a worker, in an item or with `work`, is made absolute first.

    Args:
        client: A blocking Dask client.
        accelerator: Called with no arguments on each worker, to make its accelerator.
        work: Called on a worker as `work(acc, some_items)`. It gives each item's result, in
            order, once that item is complete; or it returns `None` for all of them.
        items: Small values, such as file names. They are taken as workers need them.
        skip: Called on this thread with each item. A true result leaves the item out.
        on_outcome: Called on this thread with each item's `Outcome`, as it becomes known.
        items_per_task: The number of items in a Dask task. By default it adapts, so that a task
            takes about a second.

    Returns:
        The counts, and the failures.

    Raises:
        ConnectionError: The scheduler has died, or has not answered for as long as Dask's setting
            `distributed.comm.timeouts.connect` allows, which is 30 s by default.
        DeviceError: A worker lost its GPU and cannot be restarted, or workers keep losing theirs
            before any item has finished.
        TypeError: The client is asynchronous, or `items` is one string.
        UsageError: `work` gave too few or too many results.
        ValueError: `items_per_task` is less than 1.

    Example::

        def work(acc, paths):
            return acc.map(np.load(path) for path in paths)

        with Client("tcp://scheduler:8786") as client:
            print(cluster.run(client, MyAccelerator, work, Path("data").glob("*.npy")))
    """
    if client.asynchronous:
        raise TypeError(
            "The client is asynchronous. Pass a blocking one, from a thread if need be."
        )
    if isinstance(items, str | bytes):
        raise TypeError(f"items is the one string {items!r}. Put it in a list.")
    if items_per_task is not None and items_per_task < 1:
        raise ValueError(f"items_per_task is {items_per_task}. Pass at least 1.")
    summary: Summary[_Item] = Summary()

    def record(outcome: Outcome[_Item]) -> None:
        if outcome.error is not None:
            summary.failures.append(outcome)
        elif outcome.skipped:
            summary.skipped += 1
        else:
            summary.done += 1
        if on_outcome:
            on_outcome(outcome)

    def wanted() -> Iterator[_Item]:
        for item in items:
            if skip and skip(item):
                record(Outcome(item, skipped=True))
            else:
                yield item

    feed = Feed(wanted(), items_per_task)
    with Dispatcher(client, accelerator, work, feed) as dispatcher:
        for item, result in dispatcher.results():
            failed = isinstance(result, Exception)
            record(Outcome(item, error=result) if failed else Outcome(item, result))
    return summary

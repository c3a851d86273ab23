"""`prefetch`: a `map` whose kernel leaves each batch on the device as it came."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from vppacc._backends import bfloat16, pytorch
from vppacc._backends.interface import DeviceArray
from vppacc._memory.arguments import whole_number
from vppacc._memory.device import Device
from vppacc._memory.registry import OneDevice, get_device
from vppacc._runtime.accelerator import VPP_ACC
from vppacc._runtime.arrays import (
    copy_if_buffer,
    holds_numbers,
    is_foreign_array,
    plain_array,
    rebuild,
)
from vppacc._runtime.call import Loan
from vppacc._runtime.device_results import on_device
from vppacc._runtime.loadable import Loadable

_DEFAULT_DEPTH = 2  # one batch is ready while the next crosses the link


def prefetch(
    batches: Iterable[Any], device: OneDevice | None = None, *, depth: SupportsIndex | None = None
) -> Batches:
    """Give the same batches with their arrays on the device, uploaded ahead of their use.

    Tuples, lists, dicts and dataclasses keep their structure. NumPy arrays become CuPy's on a GPU,
    a PyTorch tensor stays one, and a `Loadable` is loaded and unpacked. Arrays of text, dates or
    objects stay on the host. The arrays follow the same rule as those of `on_device`.

    Args:
        batches: Any iterable, such as a `DataLoader`. Its items are taken lazily, on the calling
            thread, and it may fill the same arrays again for the next one. Nothing else may change
            them, since they are read while the caller works.
        device: One device, as for `get_device`.
        depth: How many batches are on their way or ready while the caller works on one. The
            default is 2.

    Returns:
        A lazy iterator of the batches, in order. It raises a failure in the place of its batch.
        If it is dropped early, its reads and threads end soon after. Its `close` waits for that.

    Raises:
        TypeError: `batches` is no iterable, or `depth` no whole number.
        ValueError: There is no such device, or `depth` is under 1.
        DeviceError: The device cannot be used.

    Example:
        >>> for batch in vpp.prefetch({"x": np.arange(n), "name": "ramp"} for n in (2, 3)):
        ...     print(batch["name"], batch["x"].sum())
        ramp 1
        ramp 3
    """
    ahead = _DEFAULT_DEPTH if depth is None else whole_number(depth, "depth", least=1)
    return Batches(batches, get_device(device), ahead)


class Batches(Iterator[Any]):
    """What `prefetch` returns.

    A generator could not tell `close` from being dropped. In the second case it must not wait,
    since that would be in a finaliser, where Python ignores a Ctrl-C.
    """

    def __init__(self, batches: Iterable[Any], device: Device, ahead: int) -> None:
        self._started: list[VPP_ACC] = []
        upload = partial(
            _uploaded, device, ahead, pytorch.makes_new_tensors(batches), self._started
        )
        source = iter(batches)
        self._batches = _copied(source, upload) if device.unified_memory else upload(source)

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        """Give no more batches, and wait until nothing reads the source's files or memory."""
        self._batches.close()
        for acc in self._started:
            acc.close()


class _NotInHostMemory(Exception):
    """A batch has a part that takes more than a copy."""


def _copied(
    source: Iterator[Any], upload: Callable[[Iterator[Any]], Iterator[Any]]
) -> Generator[Any, None, None]:
    """On `cpu` a batch only needs a copy, so threads would have nothing to overlap but loads."""
    for batch in source:
        try:
            ready = [rebuild(_copy_on_host, batch)]
        except _NotInHostMemory:
            source = itertools.chain([batch], source)
            del batch
            break
        del batch
        yield ready.pop()  # from a list, so that no variable here keeps the batch alive
    else:
        return
    yield from upload(source)


def _copy_on_host(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        is_ordinary = type(leaf) is np.ndarray and leaf.dtype.isbuiltin == 1
        if is_ordinary or not holds_numbers(leaf):
            return leaf.copy()
        native = leaf.dtype.newbyteorder("=")
        return bfloat16.exportable(plain_array(leaf).astype(native, order="C"))
    if pytorch.is_tensor(leaf):
        return leaf.detach().to("cpu", copy=True)
    if isinstance(leaf, Loadable) or is_foreign_array(leaf):
        raise _NotInHostMemory
    return copy_if_buffer(leaf)


def _uploaded(
    device: Device, ahead: int, is_new: bool, started: list[VPP_ACC], source: Iterator[Any]
) -> Generator[Any, None, None]:
    # On `cpu` the units share out the unpacking. Elsewhere one hands a batch over while the other
    # already waits for the next.
    units = min(ahead, device.processors) if device.unified_memory else 2
    started.append(acc := Prefetch(device, ncu=units, depth=ahead + 1))
    try:
        yield from itertools.starmap(_Plan.fill, acc.map(_taken_apart(source, device, is_new)))
    except Exception:
        acc.close()
        raise
    acc.close()


def _taken_apart(source: Iterator[Any], device: Device, is_new: bool) -> Iterator[Any]:
    for batch in source:
        arrays: list[Any] = []
        loan = Loan(_Plan(batch, device, arrays), arrays)
        del batch, arrays
        yield loan
        if loan.end and not is_new:
            loan.end.result()  # wait, since the source may fill that memory again


class Prefetch(VPP_ACC):
    """The name is the one that traces and messages show."""

    def kernel(self, item: tuple[_Plan, list[Any]]) -> tuple[_Plan, Any]:
        plan, arrays = item
        return plan, on_device(list(map(_Gap.restore, plan.gaps, arrays)))


class _Plan:
    """A batch without its arrays, which travel in a flat list."""

    def __init__(self, batch: Any, device: Device, arrays: list[Any]) -> None:
        self.gaps: list[_Gap] = []

        def take_out(leaf: Any) -> Any:
            gap = _Gap(len(arrays))
            if isinstance(leaf, np.ndarray):
                if not holds_numbers(leaf):
                    return leaf.copy()
            elif pytorch.is_tensor(leaf):
                target = pytorch.device_for(device.kind, device.index)
                if not pytorch.is_plain(leaf):
                    return leaf.detach().to(target, copy=True)
                leaf = gap.flatten(pytorch.values_of(leaf))
            elif not (isinstance(leaf, Loadable) or is_foreign_array(leaf)):
                return copy_if_buffer(leaf)
            arrays.append(leaf)
            self.gaps.append(gap)
            return gap

        self._outline = rebuild(take_out, batch)

    def fill(self, arrays: list[Any]) -> Any:
        return rebuild(lambda leaf: arrays[leaf.at] if type(leaf) is _Gap else leaf, self._outline)


class _Gap:
    """Where an array was taken out of a batch, and how to make a tensor of it if it was one."""

    __slots__ = ("_axes", "_dtype", "at")

    def __init__(self, at: int) -> None:
        self.at = at
        self._dtype: Any = None

    def flatten(self, tensor: Any) -> Any:
        """The same memory, as integers that every library knows, with its axes in memory's order.

        So a tensor of any dtype can cross the link, and one with its channels last stays so.
        """
        order = () if tensor.is_contiguous() else tensor.dim_order()
        self._dtype, self._axes = tensor.dtype, sorted(range(len(order)), key=order.__getitem__)
        return pytorch.as_integers(tensor.permute(order) if order else tensor)

    def restore(self, array: DeviceArray) -> Any:
        if self._dtype is None:
            return array
        if isinstance(array, np.ndarray):
            array = array.view()
            array.setflags(write=True)  # older versions of PyTorch take no read-only array
        tensor = pytorch.module().from_dlpack(array).view(self._dtype)
        # The clone moves it to PyTorch's own allocator, without which `record_stream` does nothing.
        return (tensor.permute(self._axes) if self._axes else tensor).clone()

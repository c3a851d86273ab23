"""Bringing the arrays that a kernel returns to the caller, where nothing overwrites them."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from vppacc._backends.host import HostArray, host_view
from vppacc._backends.interface import DeviceArray, Stream
from vppacc._memory.cache import Lease
from vppacc._runtime.meters import Recorder
from vppacc._runtime.recycling import is_only_in
from vppacc._runtime.transfer import Copy, Transfer
from vppacc._runtime.trees import map_leaves

if TYPE_CHECKING:
    from vppacc._runtime.lane import Lane

_WORTH_PINNING = 64 << 10


def is_new_array(holder: list[Any]) -> bool:
    """Whether `holder[0]` is a NumPy array that nothing else can reach, and so needs no copy."""
    if type(holder[0]) is not np.ndarray:
        return False
    flags = holder[0].flags
    own = flags.owndata and flags.writeable
    del flags  # it refers to the array
    return own and is_only_in(holder)


class _Fetched:
    """An array whose copy to the host is under way."""

    __slots__ = ("array", "lease")

    def __init__(self, array: HostArray, lease: Lease) -> None:
        self.array = array
        self.lease = lease


class Results:
    """Copies on the job's own stream: the unit's next job may change what this one returned."""

    __slots__ = ("_copies", "_lane", "_recorder", "_transfer", "_tree")

    def __init__(
        self, lane: Lane, stream: Stream, recorder: Recorder, index: int, result: Any
    ) -> None:
        self._lane = lane
        self._recorder = recorder
        self._copies: list[Copy] = []
        self._tree = map_leaves(self._fetch, result)
        self._transfer = (
            Transfer(stream, self._copies, recorder.download, index) if self._copies else None
        )

    def collect(self) -> Any:
        if not self._transfer:
            return self._tree
        self._transfer.wait()
        return map_leaves(self._hand_over, self._tree)

    def _hand_over(self, leaf: Any) -> Any:
        """Pinned memory is scarce and slow to get, so a caller who keeps results gets copies."""
        if not isinstance(leaf, _Fetched):
            return leaf
        if not leaf.array.ndim:
            return leaf.array[()]  # CuPy's reductions give 0-d arrays where NumPy's give scalars
        held, most = self._lane.pinned_results, 2 * self._lane.core.depth * len(self._copies)
        if leaf.array.nbytes < _WORTH_PINNING or len(held) >= most:
            return leaf.array.copy()
        held.add(weakref.ref(leaf.lease, held.discard))  # a WeakSet could swallow a Ctrl-C
        return leaf.array

    def _fetch(self, leaf: Any) -> Any:
        backend = self._lane.backend
        if isinstance(leaf, np.ndarray):
            if backend.xp is np and not backend.unified:
                self._recorder.download.add_bytes(leaf.nbytes)
            return leaf.copy()  # it may be a buffer, the unit's state or a view of either
        if not hasattr(leaf, "__dlpack__"):
            return leaf
        if borrowed := self._lane.device._borrow(leaf):
            return self._download(backend.xp.asarray(borrowed[0], order="C"))
        return np.from_dlpack(leaf).copy()

    def _download(self, array: DeviceArray) -> _Fetched | HostArray:
        if not array.nbytes:
            return np.empty(array.shape, array.dtype)
        lease = self._lane.host_cache.take(array.nbytes)
        self._recorder.system_allocations += lease.fresh
        source = self._lane.backend.address(array)
        self._copies.append(Copy(lease.address, source, array.nbytes, (lease, array)))
        return _Fetched(host_view(lease.address, array.shape, array.dtype, lease), lease)

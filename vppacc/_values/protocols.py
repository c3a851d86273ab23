"""The public protocols for arguments that load themselves, and results that store themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from vppacc._backends.host import HostArray
from vppacc._backends.interface import DeviceArray
from vppacc._memory.device import Device


class Loadable(ABC):
    """An argument of `submit`, `map`, `prefetch` or `compute` that is not in memory yet.

    Subclass it to add a format. The runtime takes `nbytes` of pinned memory, has `load` fill that
    on a reader's thread, uploads it, and gives the kernel what `unpack` makes of it. The object is
    not copied, so leave it unchanged until its job has ended.

    Attributes:
        nbytes: How many bytes `load` fills. Set it, or make it a property. It is read once, at the
            call, and counts against `memory_limit`.
        unpacked_nbytes: How many more bytes `unpack` allocates on the device, which count too,
            for as many jobs as can run at once. The default is 0.
        out_of_memory_advice: A sentence for the end of the `OutOfMemory` that is raised if there is
            no room for it, such as how to make it smaller. By default there is none.
        shared_cache: What it shares with the loads of other calls, on the host, or by default
            `None`. Under a `memory_limit`, that object's `nbytes` count once, for as long as it is
            alive. If a call would not fit otherwise, they count no more, and its `give_way()` is
            called on any thread. That must drop what it holds, set `nbytes` to 0, and never wait.

    Example:
        >>> class Ramp(vpp.Loadable):
        ...     def __init__(self, count):
        ...         self.nbytes = 4 * count
        ...
        ...     def load(self, memory):
        ...         memory.view(np.int32)[:] = range(self.nbytes // 4)
        ...
        ...     def unpack(self, data, acc):
        ...         return data.view(np.int32)
        >>> acc.submit(Ramp(3)).result().tolist()
        [1, 2]
    """

    __slots__ = ()

    # To a type checker these are anything, so that a subclass may use a field or a property.
    nbytes: Any
    unpacked_nbytes: Any = 0
    out_of_memory_advice: Any = ""
    shared_cache: Any = None

    @abstractmethod
    def load(self, memory: HostArray) -> object:
        """Fill all of `memory`. Several loads run at once, each on a reader's thread.

        An exception fails the call or the run, in its `read` stage. A cancel waits for the loads
        that have begun, so give one that could block a timeout.

        Args:
            memory: `nbytes` items of `uint8`, with undefined contents, aligned to 256 bytes.
        """

    def unpack(self, data: DeviceArray, acc: Any) -> Any:
        """Make the kernel's argument. It runs just before the kernel, and as a kernel does.

        Args:
            data: The bytes that `load` wrote, as a read-only `uint8` array on the device.
            acc: The accelerator, for its `xp`, `device` and `stream`.

        Returns:
            What the kernel gets in this object's place. By default, `data`.
        """
        return data

    def for_one_call(self) -> Loadable:
        """What is loaded and unpacked in this object's place. It is asked for at each call.

        Returns:
            By default, the object itself. Return a copy if `load` leaves notes for `unpack`, and
            the object may be an argument of several calls.
        """
        return self

    def note_destination(self, devices: Sequence[Device], memory_limit: int | None) -> object:
        """Learn where it is going. It follows `for_one_call`, and comes before any size is read.

        Args:
            devices: The accelerator's, one of which will get it.
            memory_limit: The accelerator's, in bytes.
        """
        return None


class Storable(ABC):
    """An argument of `submit` or `map` that sends the call's result to storage.

    It is the counterpart of `Loadable`. The kernel does not get it, and returns its result as
    usual. The runtime has `pack` prepare that on the device, downloads it, and gives it to
    `pack_on_host` and `store` on the writers' threads. The caller gets what `store` returns. A call
    takes one, among its positional arguments. The object is not copied, so leave it unchanged until
    its call has ended.

    Attributes:
        nbytes: The most bytes that the packed arrays will have. Set it, or make it a property.
            Under a `memory_limit` it is read when the call's turn has come, and that much room is
            kept for the result. The default, `None`, means that it is not known yet: the call then
            runs alone under a limit.

    Example:
        >>> class Append(vpp.Storable):
        ...     def __init__(self, file):
        ...         self.file = file
        ...
        ...     def store(self, data):
        ...         return self.file.write(data)
        >>> import io
        >>> file = io.BytesIO()
        >>> acc.submit(np.uint8([104, 0, 105]), Append(file)).result(), file.getvalue()
        (2, b'hi')
    """

    __slots__ = ()

    # To a type checker this is anything, so that a subclass may use a field or a property.
    nbytes: Any = None

    def pack(self, result: Any, acc: Any) -> Any:
        """Choose what is downloaded. It runs just after the kernel, and as a kernel does.

        Args:
            result: What the kernel returned, with its arrays on the device.
            acc: The accelerator, for its `xp`, `device` and `stream`.

        Returns:
            Anything that a kernel may return, such as compressed bytes. By default, `result`.
        """
        return result

    def pack_on_host(self, data: Any) -> Any:
        """Go on with that after the download, as by compressing. It counts as the `write` stage.

        Unlike `store`, it runs for several calls at once and in any order, on up to a thread for
        each core.

        Args:
            data: As for `store`.

        Returns:
            What `store` gets in its place. By default, `data`.
        """
        return data

    @abstractmethod
    def store(self, data: Any) -> object:
        """Write it. An accelerator's results are stored one at a time, in the order of their calls.

        An exception fails the call, in its `write` stage. A call that has failed earlier, or has
        been cancelled, stores nothing. Closing waits for a store that has begun, so give one that
        could block a timeout.

        Args:
            data: What `pack` returned, as a caller would get it: with NumPy arrays, yours to keep.

        Returns:
            The call's result.
        """

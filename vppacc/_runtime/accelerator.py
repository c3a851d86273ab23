"""`VPP_ACC`, the class that users subclass. It checks where a call comes from, and hands it on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType, TracebackType
from typing import Any, ClassVar, Literal, NoReturn, Self, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from vppacc._backends.host import HostArray, from_dlpack, plain_array
from vppacc._backends.interface import DeviceArray, Stream
from vppacc._backends.scipy import scipy_for
from vppacc._errors import UsageError
from vppacc._files.inspecting import FileLike
from vppacc._memory.arguments import ShapeLike, whole_number, whole_shape
from vppacc._memory.device import Device
from vppacc._memory.registry import DeviceSpec, get_devices
from vppacc._runtime import calls, file_ranges, joining, outputs
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.calls import repeat
from vppacc._runtime.engine import Engine
from vppacc._runtime.future import Future
from vppacc._runtime.iteration import Iteration
from vppacc._runtime.job import Program
from vppacc._runtime.lane import ComputeUnit
from vppacc._runtime.members import Derived, NotInitialised, defined_by_subclass
from vppacc._runtime.pipeline import Scope, abandonment
from vppacc._runtime.pools import BufferPool, Direction, FileMode, RequiredRoute
from vppacc._runtime.results import copy_of_device_side
from vppacc._runtime.run import Body, Run, each, receive_all, send_all
from vppacc._runtime.storage import (
    allocate,
    borrow_from_device,
    borrow_from_host,
    check_new,
    storage_of,
    transfer,
)
from vppacc._runtime.supervisor import Supervisor
from vppacc._stats.snapshot import Stats
from vppacc._threads.context import enclosing_scopes, here
from vppacc._threads.workers import call_on_thread
from vppacc._values.kinds import DEVICE_ARRAY, HOST_ARRAY, declared_kind

T = TypeVar("T")

_PLACES = {"send": "send body", "sync": "sync callback", "receive": "receive body"}


class VPP_ACC:
    """An accelerator. Subclass it and define `kernel`, and the runtime overlaps all the rest.

    There are two ways to give it work. `map` and `submit` take NumPy arrays and give results. A
    run, which starts with `send_each` or `send_while`, has a send body that fills buffers or ties
    them to files, and a receive body that gets them back. Use it in a `with` or `async with` block,
    or `close` it.

    Args:
        device: `"cuda"`, `"cuda:N"`, `"cpu"`, `"emu"`, `"auto"`, a `Device` of ours or CuPy's, a
            `torch.device`, or several of them. `None` reads the variable `VPPACC_DEVICE`, and
            otherwise means `"auto"`.
        ncu: The compute units on each device, which is how many jobs run there at once. The
            default is the class's `NCU`, else 2 on a GPU and the number of cores on `cpu`.
        depth: The most iterations that are alive at once. The default is twice the units, plus 4.
        memory_limit: The most bytes that live iterations and resident buffers may hold on one
            device. Rounding adds up to 25%. `None` sets no limit.

    Raises:
        TypeError: The class has no `kernel`, or a count is not a whole number.
        ValueError: There is no such device, a count is too small, or a `SEQUENTIAL` class is given
            several units or devices.
        DeviceError: The device cannot be used.

    Example:
        >>> class Nonzero(vpp.VPP_ACC):
        ...     def kernel(self, x):
        ...         return x[x != 0]
        >>> with Nonzero() as acc:
        ...     list(acc.map([np.array([0, 1, 2]), np.array([3, 0])]))
        [array([1, 2]), array([3])]
    """

    NCU: ClassVar[int | None] = None
    """The subclass's default for `ncu`."""

    SEQUENTIAL: ClassVar[bool] = False
    """Set it if each job needs the `state` that the last one left, as a running sum does.

    Jobs then run one at a time, in the order that they were given, on one unit of one device.
    Reads, copies and writes still overlap them.
    """

    __engine: Engine = NotInitialised()  # type: ignore[assignment]
    __supervisor: Supervisor = NotInitialised()  # type: ignore[assignment]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.compute is not VPP_ACC.compute:
            raise TypeError(
                f"{cls.__name__} overrides compute, which dispatches jobs. Name the method kernel."
            )

    def __init__(
        self,
        device: DeviceSpec = None,
        *,
        ncu: int | None = None,
        depth: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if not callable(getattr(self, "kernel", None)):
            raise TypeError(
                f"{type(self).__name__} has no kernel. Subclass VPP_ACC and define one."
            )
        ncu = _optional_count(self.NCU if ncu is None else ncu, "ncu")
        depth = _optional_count(depth, "depth")
        limit = None if memory_limit is None else whole_number(memory_limit, "memory_limit")
        devices = get_devices(device)
        if self.SEQUENTIAL:
            ncu = _the_one_unit(type(self).__name__, ncu or 1, len(devices))
        self.__engine = Engine(self, devices, ncu, depth, limit)
        self.__supervisor = Supervisor(self.__engine)

    # What a subclass defines

    @defined_by_subclass
    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        """One job. Every subclass defines it, with whatever parameters it likes.

        It runs on a compute unit's thread, with the job's device and stream current for CuPy,
        PyTorch and `Kernel`. It must not write its inputs, or keep its arguments.

        Args:
            *args: Those of `submit`, `map` or `compute`, with each array or `Buffer` replaced by
                an array on the device: CuPy's on a GPU, and NumPy's elsewhere. A `Loadable` is
                replaced by what it unpacks.
            **kwargs: Likewise.

        Returns:
            Anything. Arrays, also in tuples, lists, mappings and dataclasses, reach the caller as
            NumPy arrays, unless they are marked with `on_device`.

        Example:
            >>> class Scale(vpp.VPP_ACC):
            ...     def kernel(self, x, factor=2):
            ...         return self.xp.multiply(x, factor)
        """

    def setup(self) -> Any:
        """Optional. Runs on each unit's thread before its first job, and after `reset_states`.

        Returns:
            The unit's `state`.

        Example:
            >>> class Total(vpp.VPP_ACC):
            ...     def setup(self):
            ...         return self.xp.zeros(3)
            ...
            ...     def kernel(self, x):
            ...         self.state += x
        """

    # What it runs on

    @property
    def devices(self) -> list[Device]:
        """All of its devices, in the order that they were given."""
        return [lane.device for lane in self.__engine.lanes]

    @property
    def device(self) -> Device:
        """In `kernel` and `setup`, the unit's device. Elsewhere, the first."""
        engine = self.__engine
        unit: ComputeUnit | None = here.unit if here.works_for is engine else None
        return (unit or engine.lanes[0]).device

    @property
    def xp(self) -> ModuleType:
        """The array library of `device`: `cupy` on a GPU, and `numpy` elsewhere."""
        return self.device._backend.xp

    @Derived
    def scipy(self) -> ModuleType:
        """To SciPy what `xp` is to NumPy: `cupyx.scipy` on a GPU, and `scipy` elsewhere.

        Its submodules, such as `ndimage`, need no import. On the host, SciPy must be installed.
        """
        return scipy_for(self.xp)

    @property
    def stream(self) -> Stream:
        """The unit's stream. Outside `kernel` and `setup`, it raises `UsageError`."""
        return self.__unit("stream").stream

    @property
    def state(self) -> Any:
        """What `setup` returned on this unit. Outside `kernel`, it raises `UsageError`."""
        return self.__supervisor.states.get(self.__unit("state"))

    @state.setter
    def state(self, value: Any) -> None:
        self.__supervisor.states[self.__unit("state")] = value

    def states(self) -> list[Any]:
        """Wait for the submitted calls, and return every unit's `state`, device by device.

        The device's work on them has ended. A unit that never had a job is set up now.

        Raises:
            UsageError: A run has not been joined.
        """
        self.__require_outside("states")
        return self.__supervisor.settled_states(self.__program())

    def reset_states(self) -> None:
        """Wait for the submitted calls, and drop every unit's `state`, so that `setup` runs again.

        Raises:
            UsageError: A run has not been joined.
        """
        self.__require_outside("reset_states")
        self.__supervisor.reset_states()

    def stats(self) -> Stats:
        """A snapshot of the current or last run, or of the calls submitted since. Print it."""
        return self.__engine.stats()

    # Between runs

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Have `kernel(*args, **kwargs)` run once. It never waits for a place, or for the kernel.

        Tuples, lists, mappings and dataclasses are rebuilt now. Host arrays and columns of numbers,
        wherever they lie in those, are copied now and then uploaded. Device arrays are borrowed
        until the job ends. Other NumPy arrays, and a `bytearray`, `array.array` or `memoryview`,
        are copied now but stay on the host. A `Storable` is not passed on: it gets the result.

        Returns:
            A future of the kernel's result. A failure or a cancel touches no other call.

        Raises:
            UsageError: A run has not been joined, or the accelerator is closed.
            TypeError: An array is masked.
            ValueError: A column of integers or bools has nulls.

        Example:
            >>> acc.submit(np.arange(4)).result()
            array([1, 2, 3])
        """
        return self.__supervisor.submit(self.__program(), args, kwargs, calls.ALWAYS)

    def map(self, /, *iterables: Iterable[Any], **kwargs: Any) -> Iterator[Any]:
        """`submit` a call for each item, with at most `depth` outstanding.

        Args:
            *iterables: One for each of the kernel's arguments. Their items are taken lazily, on
                the calling thread, until the shortest ends. For an argument that is the same in
                every call, pass a `repeat`.
            **kwargs: They go to every call. Host arrays among them are copied now, and uploaded
                once for each device, where they count as resident until the iterator ends. Each
                job gets a copy of its own, made on the device; a resident buffer is never copied.

        Returns:
            A lazy iterator of the results, in order. It raises a kernel's exception in the place of
            its result. Dropping it cancels the calls that have not begun.

        Raises:
            UsageError: A run has not been joined, or the accelerator is closed.
            OutOfMemory: The keywords' arrays do not fit.

        Example:
            >>> for kept in acc.map(np.arange(10) % n for n in (2, 3)):
            ...     print(len(kept))
            5
            6
        """
        if not iterables:
            raise TypeError("map needs at least one iterable.")
        share = self.__supervisor.open_calls().share
        keywords = share(kwargs)
        columns = [repeat(share(it.value)) if type(it) is repeat else it for it in iterables]
        self.__engine.follow_caller()
        submit_one = partial(self.__supervisor.submit, self.__program())
        items = zip(*columns, strict=False)
        return calls.in_order(submit_one, items, keywords, self.__engine.depth)

    # Anywhere

    def create_bufpool(
        self,
        direction: Direction,
        file_mode: FileMode | None = None,
        *,
        dtype: DTypeLike = np.uint8,
        capacity: int = 0,
        require_route: RequiredRoute = None,
    ) -> BufferPool:
        """Describe a kind of buffer. An iteration has at most one buffer of each pool.

        Args:
            direction: `vpp.input`, `vpp.output`, `vpp.bidirectional`, or `vpp.remote` for buffers
                that exist only on the device.
            file_mode: `vpp.h2c` for files that go through host memory, or `vpp.p2p` for the most
                direct route.
            dtype: The type of the items, in which all counts and offsets are given.
            capacity: How many items to allocate ahead for each buffer. It is no limit.
            require_route: For a `p2p` pool, refuse a file that only a lesser route reaches.
                `"gds"` is GPUDirect Storage, and `"direct"` is that or `O_DIRECT`.

        Raises:
            TypeError: `dtype` holds Python objects, or has the other byte order.
            OutOfMemory: There is no room for `capacity`.

        Example:
            >>> inputs = acc.create_bufpool(vpp.input, vpp.h2c, dtype=np.int32)
        """
        self.__supervisor.check_open()
        pool = BufferPool(direction, file_mode, dtype, capacity, require_route)
        if pool.capacity:
            self.__engine.shield.call(self.__engine.preallocate, pool)
        return pool

    def resident_buf(self, array: ArrayLike) -> Buffer:
        """Put a read-only copy of `array` on every device, for any job to take until `close`.

        Raises:
            OutOfMemory: It does not fit on a device, or within `memory_limit`.

        Example:
            >>> table = acc.resident_buf(np.arange(256))
        """
        self.__supervisor.check_open()
        senders = (scope for scope in self.__own_scopes() if scope.stage == "send")
        return self.__engine.resident_buf(array, next((s.iteration for s in senders), None))

    def cancel(self) -> None:
        """End the run early, from any thread, body or signal handler. `join` then returns normally.

        Running kernels finish. Without a run, it does nothing.
        """
        # A body that was abandoned must end its own run, and not a later one.
        scopes = self.__own_scopes()
        run = scopes[0].pipeline if scopes else self.__supervisor.run_once_settled()
        if isinstance(run, Run):
            self.__engine.shield.call(run.cancel)

    # Outside the bodies

    def send_while(self, body: Callable[[], bool | np.bool_]) -> None:
        """Start a run that calls `body()` on the send thread, once for each iteration.

        It returns at once. `join` waits for the run, and raises whatever any stage raised.

        Args:
            body: Makes the iteration's buffers and calls `compute`. It returns `True` for another
                iteration, or `False` if this one is the last.

        Raises:
            UsageError: This run already has a send body, or the call comes from one of its bodies.
        """
        self.__start("send", partial(send_all, _callable(body)))

    def send_each(self, items: Iterable[T], body: Callable[[T], object]) -> None:
        """Like `send_while`, but calls `body(item)` for each of `items`, which are taken lazily.

        Example:
            >>> pool = acc.create_bufpool(vpp.input, dtype=np.int64)
            >>> acc.send_each(batches, lambda batch: acc.compute(acc.user_buf(pool, batch)))
            >>> acc.receive_all()
            >>> acc.join()
        """
        self.__start("send", partial(send_all, each(iter(items), _callable(body))))

    def receive_all_in_order(self, body: Body | None = None) -> None:
        """Call `body()` on the receive thread for each iteration that had a job, in send order.

        It returns at once. `receive_all` is another name for it.

        Args:
            body: Takes the results with `get_buf` and `get_handle`. `None` drops them.

        Raises:
            UsageError: This run already has a receive body, or the call comes from one of its own.
        """
        self.__receive_all(body, in_order=True)

    receive_all = receive_all_in_order

    def receive_all_asap(self, body: Body | None = None) -> None:
        """Like `receive_all_in_order`, but in the order in which iterations are complete."""
        self.__receive_all(body, in_order=False)

    def receive_one_in_order(self, body: Body) -> bool:
        """Wait for the next iteration in send order, and call `body()` for it on this thread.

        Called from another accelerator's send body, it links the two runs into a chain.

        Returns:
            `False`, without calling `body`, if there are no more iterations.

        Raises:
            UsageError: No run is being sent, or `receive_all` already takes its iterations.
            Exception: What `body` raised; or the run's failure, after the iterations before it.
        """
        return self.__receive_one(body, in_order=True)

    def receive_one_asap(self, body: Body) -> bool:
        """Like `receive_one_in_order`, but takes whichever iteration is complete first."""
        return self.__receive_one(body, in_order=False)

    def join(self, timeout: float | None = None) -> None:
        """Wait until the run has ended and its files are closed. Ctrl-C cancels the run.

        Args:
            timeout: The most seconds to wait. `None` waits for as long as it takes.

        Raises:
            Exception: The failure of the earliest iteration that had one, with a note that names
                the stage and the iteration.
            TimeoutError: The time is up. The run goes on.
            UsageError: Nothing sends or nothing receives, so the wait would never end.
        """
        self.__require_outside("join")
        self.__supervisor.join(timeout)

    def close(self) -> None:
        """Join the run or wait for the calls, then release threads and memory. It may be repeated.

        Raises:
            Exception: Whatever `join` raises. The accelerator is closed all the same.
        """
        self.__require_outside("close")
        self.__supervisor.close(self.join)

    def __enter__(self) -> Self:
        self.__supervisor.check_open()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Close the accelerator. If an exception is on its way out, cancel its work first."""
        self.__require_outside("close")
        if error is None:
            return self.close()
        self.__supervisor.wants_results = False
        try:
            self.__supervisor.cancel_all(error)
        finally:
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Like the end of `with`, but the event loop goes on meanwhile."""
        self.__require_outside("close")
        close = partial(self.__exit__, kind, error, traceback)
        await call_on_thread(close, self.__supervisor.cancel_all)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An accelerator owns threads and cannot be pickled. Send its class.")

    # In the send body

    def alloc_buf(self, pool: BufferPool, shape: ShapeLike) -> Buffer:
        """In the send body: this iteration's buffer from `pool`, with undefined contents.

        It waits while earlier iterations hold the memory that it needs.

        Args:
            pool: From `create_bufpool`.
            shape: A count of items, or a tuple of them.

        Raises:
            OutOfMemory: It would not fit even if every earlier iteration had ended.
            UsageError: The iteration already has a buffer of this pool.
        """
        iteration = self.__body("send", "alloc_buf")[1]
        return Buffer(allocate(iteration, pool, whole_shape(shape)))

    def user_buf(self, pool: BufferPool, array: Any) -> Buffer:
        """In the send body: borrow `array` as this iteration's buffer, until that is received.

        Args:
            pool: From `create_bufpool`. If it is for outputs, they land in `array`.
            array: A host array in any layout, or a contiguous device array with DLPack or
                `__cuda_array_interface__`. Jobs follow the work on the caller's current stream.

        Raises:
            TypeError: It is no array, or its `dtype` is not the pool's.
            ValueError: An output is read-only, or a device array is strided.
            OutOfMemory: As for `alloc_buf`.
        """
        engine, iteration = self.__engine, self.__body("send", "user_buf")[1]
        check_new(iteration, pool)
        if not isinstance(array, np.ndarray):
            if (kind := declared_kind(array)) is DEVICE_ARRAY:
                return Buffer(borrow_from_device(iteration, pool, *engine.borrow(array)))
            if kind is not HOST_ARRAY:
                raise TypeError(
                    f"user_buf cannot borrow a {type(array).__name__}. Pass a NumPy array, "
                    "or a device array with DLPack or __cuda_array_interface__."
                )
            array = from_dlpack(array)
        address = engine.usable_address(array := plain_array(array))
        return Buffer(borrow_from_host(iteration, pool, array, address))

    def file_buf(
        self,
        pool: BufferPool,
        file: FileLike | None,
        count: SupportsIndex | None = None,
        file_offset: SupportsIndex = 0,
        buf_offset: SupportsIndex | None = None,
        *,
        header_bytes: SupportsIndex = 0,
    ) -> Buffer:
        """In the send body: tie a range of `file` to a range of this iteration's buffer.

        An input is read before the first job that takes the buffer, and an output is written after
        the last. Further calls with the same pool add ranges to the same buffer.

        Args:
            pool: An input or an output pool.
            file: A path, a descriptor or a binary file. An output path is emptied once in each
                run. For an output, `None` only makes room in the buffer.
            count: The range's length in items. For an input, `None` reads to the file's end.
            file_offset: Where the range starts in the file, in items after the header.
            buf_offset: Where it starts in the buffer, in items. `None` follows the last range.
            header_bytes: How many bytes at the file's start to skip. An output path keeps them.

        Raises:
            OSError: The file cannot be opened, is too short, or does not hold whole items.
            ValueError: The range overlaps another in the buffer.
            UsageError: The buffer is already in use, or an output path is also an input.
        """
        run, iteration = self.__body("send", "file_buf")
        return file_ranges.file_buf(
            run.files, iteration, pool, file, count, file_offset, buf_offset, header_bytes
        )

    def set_handle(self, value: Any) -> None:
        """In the send body: carry any object to this iteration's sync callback and receive body."""
        self.__body("send", "set_handle")[1].handle = value

    def custom_sync_outputs(self, callback: Body) -> None:
        """In the send body: have `callback()` choose what comes back from this iteration.

        It replaces the automatic copies and file writes. Callbacks run after their iteration's
        jobs, one at a time and in send order, and call `sync_output` or `sync_output_to_file`.

        Raises:
            UsageError: The iteration has had a `compute`, or already has a callback.
        """
        iteration = self.__body("send", "custom_sync_outputs")[1]
        if iteration.has_jobs or iteration.callback is not None:
            raise UsageError("Call custom_sync_outputs once, before the iteration's first compute.")
        iteration.callback = _callable(callback)
        iteration.needs_host_work = True

    def compute(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """In the send body: dispatch `kernel(*args, **kwargs)`, and return without waiting for it.

        Each `Buffer`, also in tuples, lists and dicts, is replaced by its device array, and is
        uploaded at its first use. A `Loadable` is loaded for this job. Other arguments are passed
        as they are, and are not copied.

        Returns:
            A future of the kernel's result. The kernel's failure also ends the run.

        Raises:
            TypeError: An argument is a bare array. Wrap it with `user_buf` or `resident_buf`.
            UsageError: A buffer belongs to another iteration.
            OutOfMemory: As for `alloc_buf`.
        """
        run, iteration = self.__body("send", "compute")
        return run.compute(iteration, args, kwargs)

    # In the sync callback

    def sync_output(
        self, buf: Buffer, count: SupportsIndex | None = None, buf_offset: SupportsIndex = 0
    ) -> Future[None]:
        """In the sync callback: copy a range of `buf` to the same place on the host.

        Args:
            buf: A buffer that one of this iteration's jobs was given.
            count: The range's length in items. `None` goes to the buffer's end.
            buf_offset: Where it starts, in items.

        Returns:
            A future that ends when the data is there. The receive body waits for it anyway.

        Raises:
            ValueError: The range is outside the buffer.
            UsageError: The buffer is another iteration's, had no job, or has no host side.
        """
        return outputs.sync_output(*self.__body("sync", "sync_output"), buf, count, buf_offset)

    def sync_output_to_file(
        self,
        buf: Buffer,
        file: FileLike,
        count: SupportsIndex | None = None,
        file_offset: SupportsIndex = 0,
        buf_offset: SupportsIndex = 0,
        *,
        append: bool = False,
        header_bytes: SupportsIndex = 0,
    ) -> Future[None]:
        """In the sync callback: write a range of `buf` to `file`.

        Args:
            buf: A buffer that one of this iteration's jobs was given.
            file: A path, a descriptor or a binary file. A path is emptied once in each run.
            count: The range's length in items. `None` goes to the buffer's end.
            file_offset: Where it lands in the file, in items after the header.
            buf_offset: Where it starts in the buffer, in items.
            append: Write at the file's end, in the order of the calls. If the iteration is never
                received, its appends are cut off the file again.
            header_bytes: How many bytes at the file's start to skip. A path keeps them.

        Returns:
            A future that ends when the range is written. The receive body waits for it anyway.

        Raises:
            OSError: The file cannot be opened.
            ValueError: The range is outside the buffer, or an append has an offset.
            UsageError: The buffer is another iteration's or had no job, or a pipe has an offset.
        """
        run, iteration = self.__body("sync", "sync_output_to_file")
        return outputs.sync_output_to_file(
            run, iteration, buf, file, count, file_offset, buf_offset, append, header_bytes
        )

    # In the receive body

    @overload
    def get_buf(self, pool: BufferPool, *, on_device: Literal[False] = False) -> HostArray: ...
    @overload
    def get_buf(self, pool: BufferPool, *, on_device: bool) -> DeviceArray: ...
    def get_buf(self, pool: BufferPool, *, on_device: bool = False) -> Any:
        """In the receive body: the iteration's buffer from `pool`, as a NumPy array.

        It is never overwritten, so it may be kept, even past `close`.

        Args:
            pool: From `create_bufpool`.
            on_device: Give a copy of the device side instead, of any pool, as `vpp.on_device` does.
                An output pool is downloaded all the same, and a `remote` one is not.

        Raises:
            UsageError: The iteration has no buffer of this pool, or that has no such side.
        """
        storage = storage_of(self.__body("receive", "get_buf")[1], pool)
        if on_device:
            return copy_of_device_side(storage, self.__engine.shield)
        return storage.hand_out()

    def get_handle(self) -> Any:
        """In the receive body or sync callback: what was given to `set_handle`, or `None`."""
        return self.__body("receive sync", "get_handle")[1].handle

    def transfer_buf(self, pool: BufferPool) -> Buffer:
        """In the receive body: hand a buffer, on the device, to the next accelerator of a chain.

        Returns:
            The buffer, for the `compute` of the send body that called `receive_one_*`.

        Raises:
            UsageError: No send body made that call, or its accelerator lacks the buffer's device.
            OutOfMemory: It does not fit within that accelerator's `memory_limit`.
        """
        source = self.__body("receive", "transfer_buf")[1]
        if (sender := joining.enclosing_sender()) is None:
            raise UsageError(
                "transfer_buf needs an iteration to hand the buffer to. "
                "Call receive_one_in_order from another accelerator's send body."
            )
        if sender.iteration is None:
            raise abandonment()
        lane = sender.pipeline.engine.lane_on(source.lane.device)
        return Buffer(transfer(source, pool, sender.iteration, lane))

    # Where a call comes from

    def __body(self, stages: str, call: str) -> tuple[Run, Iteration]:
        """The run and the iteration of the body that makes `call`, in one of `stages`."""
        engine, scope = self.__engine, here.scope
        while scope:
            if scope.stage in stages and scope.pipeline.engine is engine:
                if (iteration := scope.iteration) is None:
                    raise abandonment()
                return scope.pipeline, iteration
            scope = scope.outer
        places = " or ".join(_PLACES[stage] for stage in stages.split())
        raise UsageError(f"{call} works only in this accelerator's {places}. Call it there.")

    def __own_scopes(self) -> list[Scope]:
        engine = self.__engine
        return [scope for scope in enclosing_scopes() if scope.pipeline.engine is engine]

    def __unit(self, name: str) -> ComputeUnit:
        unit: ComputeUnit | None = here.unit
        if here.works_for is not self.__engine or unit is None:
            raise UsageError(f"self.{name} belongs to a compute unit. Use it in kernel or setup.")
        return unit

    def __require_outside(self, call: str) -> None:
        """Refuse a call that would wait for the very thread that makes it."""
        if here.works_for is self.__engine or self.__own_scopes():
            raise UsageError(
                f"{call} cannot come from this accelerator's own bodies, callbacks or kernel: "
                "it would wait for itself. Call it from outside; to stop from inside, use cancel."
            )

    def __program(self) -> Program:
        return Program(self, self.__supervisor.states)

    def __start(self, stage: str, loop: Callable[[Run, Scope], None]) -> None:
        self.__require_outside(f"A {stage} call")
        self.__supervisor.start(self.__program(), stage, loop)

    def __receive_all(self, body: Body | None, in_order: bool) -> None:
        body = None if body is None else _callable(body)
        self.__start("receive", partial(receive_all, body, in_order))

    def __receive_one(self, body: Body, in_order: bool) -> bool:
        self.__require_outside("receive_one")
        run = self.__supervisor.last_run
        if run is None or "send" not in run.stages:
            raise UsageError("There is no run to receive from. Call send_while or send_each first.")
        if "receive" in run.stages:
            raise UsageError("receive_all already takes every iteration. Use one or the other.")
        return joining.receive_one(run, _callable(body), in_order)


def _optional_count(value: SupportsIndex | None, name: str) -> int | None:
    return None if value is None else whole_number(value, name, least=1)


def _the_one_unit(name: str, ncu: int, device_count: int) -> int:
    if ncu > 1 or device_count > 1:
        asked = f"{ncu} compute units" if ncu > 1 else f"{device_count} devices"
        raise ValueError(
            f"{name} is SEQUENTIAL, so its jobs share one state and cannot run on {asked}. "
            "Name one device, and leave out ncu and NCU."
        )
    return 1


def _callable(body: T) -> T:
    if not callable(body):
        raise TypeError(f"A body must be callable, not {body!r}. Pass the function, uncalled.")
    return body


def _needing_an_instance(method: Callable[..., Any]) -> Callable[..., Any]:
    """A port from Vitis calls the methods on the class at first."""

    @functools.wraps(method)
    def call(self: object = None, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, VPP_ACC):
            return method(self, *args, **kwargs)
        raise TypeError(
            f"{method.__name__} is no static method, as it is in Vitis. Call it on an instance: "
            f"acc = MyAccelerator(); acc.{method.__name__}(...)"
        )

    return call


_UNWRAPPED = "setup", "alloc_buf", "get_buf"  # the last two for speed, since they are called most

for _name, _member in list(vars(VPP_ACC).items()):
    if inspect.isfunction(_member) and not (_name.startswith("_") or _name in _UNWRAPPED):
        setattr(VPP_ACC, _name, _needing_an_instance(_member))

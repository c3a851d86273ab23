"""`VPP_ACC`, the class that users subclass. It checks where a call comes from, and hands it on."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from vppacc._backends.host import HostArray
from vppacc._backends.interface import Stream
from vppacc._errors import UsageError
from vppacc._files.table import FileLike
from vppacc._memory.arguments import ShapeLike, whole_number
from vppacc._memory.device import Device
from vppacc._memory.registry import DeviceSpec, get_devices
from vppacc._runtime import allocating, bodies, calls, closing, computing, joining, syncing, tying
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.core import Core
from vppacc._runtime.futures import Future
from vppacc._runtime.places import held_by, require_outside, unit_of
from vppacc._runtime.pools import BufferPool, Direction, FileMode, RequiredRoute
from vppacc._runtime.scope import enclosing_posts
from vppacc._runtime.stats import Stats

T = TypeVar("T")
Body = Callable[[], object]


class _NotInitialised:
    def __get__(self, accelerator: object, owner: type) -> Any:
        if accelerator is None:
            return self
        raise UsageError(f"{owner.__name__}.__init__ must call super().__init__() first.")


def _optional_count(value: SupportsIndex | None, name: str) -> int | None:
    return None if value is None else whole_number(value, name, least=1)


def _callable(body: T) -> T:
    if not callable(body):
        raise TypeError(f"A body must be callable, not {body!r}. Pass the function, uncalled.")
    return body


class VPP_ACC:
    """An accelerator: subclass it and define `kernel`.

    `ncu` is the number of compute units on each device, `depth` the most iterations alive at
    once, and `memory_limit` the most bytes that they and resident buffers may hold on a device.
    """

    NCU: ClassVar[int | None] = None
    """The subclass's default for `ncu`."""

    __core: Core = _NotInitialised()  # type: ignore[assignment]

    if TYPE_CHECKING:
        kernel: Callable[..., Any]  # a subclass chooses the signature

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
        name = type(self).__name__
        if not callable(getattr(self, "kernel", None)):
            raise TypeError(f"{name} has no kernel. Subclass VPP_ACC and define one.")
        ncu = _optional_count(self.NCU if ncu is None else ncu, "ncu")
        depth = _optional_count(depth, "depth")
        limit = None if memory_limit is None else whole_number(memory_limit, "memory_limit")
        self.__core = Core(name, get_devices(device), ncu, depth, limit)
        weakref.finalize(self, self.__core.stop).atexit = False

    def setup(self) -> Any:
        """Runs once on each unit, before its first job. What it returns is the unit's `state`."""

    # What it runs on

    @property
    def devices(self) -> list[Device]:
        return [lane.device for lane in self.__core.lanes]

    @property
    def device(self) -> Device:
        """In `kernel`, the job's device; elsewhere, the first."""
        unit = unit_of(self.__core)
        return (unit.lane if unit else self.__core.lanes[0]).device

    @property
    def xp(self) -> ModuleType:
        """`cupy` on a GPU, `numpy` elsewhere."""
        return self.device._backend.xp

    @property
    def stream(self) -> Stream:
        """In `kernel`, the job's stream."""
        return unit_of(self.__core, "stream").stream

    @property
    def state(self) -> Any:
        """In `kernel`, what `setup` returned on this unit."""
        return unit_of(self.__core, "state").state

    @state.setter
    def state(self, value: Any) -> None:
        unit_of(self.__core, "state").state = value

    def states(self) -> list[Any]:
        """Between runs: every unit's state, device by device."""
        core = self.__core
        require_outside(core, "states")
        core.check_open()
        if core.current_run():
            raise UsageError("The units' states are changing. Join the run first.")
        core.calls.wait_until_idle()
        core.follow_caller()  # for units that are yet to be set up
        core.calls.followed = threading.local()  # since the caller may now change the states
        return [unit.settled_state(self) for lane in core.lanes for unit in lane.units]

    def stats(self) -> Stats:
        """A snapshot of the current or last run, or of the calls submitted since."""
        return self.__core.recorder.snapshot()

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
        """Describe a kind of buffer. `capacity` items are allocated ahead for each.

        With `require_route`, a `p2p` pool refuses a file that it could reach only by a lesser
        route: `"gds"` is GPUDirect Storage, and `"direct"` is that or `O_DIRECT`.
        """
        self.__core.check_open()
        pool = BufferPool(direction, file_mode, dtype, capacity, require_route)
        if pool.capacity:
            self.__core.preallocate(pool)
        return pool

    def resident_buf(self, array: ArrayLike) -> Buffer:
        """A read-only copy of `array` on every device, valid in every job until `close`."""
        core = self.__core
        senders = (p for p in enclosing_posts() if p.run.core is core and p.stage == "send")
        return core.resident_buf(array, next((post.iteration for post in senders), None))

    def send_while(self, body: Callable[[], bool | np.bool_]) -> None:
        """Call `body` on the send thread until it returns `False`. Returns at once."""
        self.__start("send", partial(bodies.send_all, _callable(body)))

    def send_each(self, items: Iterable[T], body: Callable[[T], object]) -> None:
        """Call `body` on the send thread with each item, taken lazily. Returns at once."""
        self.__start("send", partial(bodies.send_all, bodies.each(iter(items), _callable(body))))

    def receive_all_in_order(self, body: Body | None = None) -> None:
        """Call `body` on the receive thread for each iteration, in send order. Returns at once."""
        self.__receive_all(body, in_order=True)

    receive_all = receive_all_in_order

    def receive_all_asap(self, body: Body | None = None) -> None:
        """Like `receive_all`, in order of completion."""
        self.__receive_all(body, in_order=False)

    def receive_one_in_order(self, body: Body) -> bool:
        """Wait for the next iteration and call `body` on this thread. `False` if there is none."""
        return self.__receive_one(body, in_order=True)

    def receive_one_asap(self, body: Body) -> bool:
        """Like `receive_one_in_order`, in order of completion."""
        return self.__receive_one(body, in_order=False)

    def join(self, timeout: float | None = None) -> None:
        """Wait until the run has ended and its files are closed, and raise its failure."""
        require_outside(self.__core, "join")
        run = self.__core.current_run()
        if run and (error := joining.join(run, timeout)) is not None:
            try:
                raise error
            finally:
                del error  # or the traceback would keep it, and its buffers, in a cycle

    def cancel(self) -> None:
        """End the run early, from any thread or body. `join` then returns normally."""
        core = self.__core
        own = (post.run for post in enclosing_posts() if post.run.core is core)
        if run := next(own, core.current_run()):  # an abandoned body must not end a later run
            run.abort()

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Outside a run: one call of `kernel`. NumPy arrays are copied now, and uploaded."""
        return self.__core.open_calls().submit(self, args, kwargs)

    def map(self, *iterables: Iterable[Any]) -> Iterator[Any]:
        """`submit` over the items, `depth` at a time: a lazy iterator of the results, in order."""
        if not iterables:
            raise TypeError("map needs at least one iterable.")
        self.__core.open_calls()
        self.__core.follow_caller()
        return calls.windowed(self.__core, self, zip(*iterables, strict=False))

    def close(self) -> None:
        """Join what is still going, and release threads and memory. It may be repeated."""
        require_outside(self.__core, "close")
        closing.close(self.__core, self.join)

    def __enter__(self) -> Self:
        self.__core.check_open()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            require_outside(self.__core, "close")
            closing.cancel_all(self.__core, error)
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An accelerator owns threads and cannot be pickled. Send its class.")

    # In the send body

    def alloc_buf(self, pool: BufferPool, shape: ShapeLike) -> Buffer:
        """This iteration's buffer from `pool`. Its contents are undefined."""
        return allocating.alloc_buf(held_by(self.__core, "send", "alloc_buf"), pool, shape)

    def user_buf(self, pool: BufferPool, array: Any) -> Buffer:
        """Borrow a NumPy or DLPack array as this iteration's buffer, until it is received."""
        return allocating.user_buf(held_by(self.__core, "send", "user_buf"), pool, array)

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
        """Tie a range of `file` to a range of this iteration's buffer, to be read or written."""
        iteration = held_by(self.__core, "send", "file_buf")
        return tying.file_buf(iteration, pool, file, count, file_offset, buf_offset, header_bytes)

    def set_handle(self, value: Any) -> None:
        """Carry any object to the sync callback and the receive body."""
        held_by(self.__core, "send", "set_handle").handle = value

    def custom_sync_outputs(self, callback: Body) -> None:
        """Have `callback` choose what comes back, instead of the automatic copies and writes."""
        iteration = held_by(self.__core, "send", "custom_sync_outputs")
        if iteration.jobs or iteration.callback is not None:
            raise UsageError("Call custom_sync_outputs once, before the iteration's first compute.")
        iteration.callback = _callable(callback)
        iteration.moves_data = True

    def compute(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Dispatch `kernel(*args, **kwargs)`, with each `Buffer` replaced by its device array."""
        return computing.compute(held_by(self.__core, "send", "compute"), args, kwargs)

    # In the sync callback

    def sync_output(
        self, buf: Buffer, count: SupportsIndex | None = None, buf_offset: SupportsIndex = 0
    ) -> Future[None]:
        """Copy a range of `buf` to the same place on the host."""
        iteration = held_by(self.__core, "sync", "sync_output")
        return syncing.sync_output(iteration, buf, count, buf_offset)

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
        """Write a range of `buf` to `file`: at an offset, or at its end in call order."""
        iteration = held_by(self.__core, "sync", "sync_output_to_file")
        return syncing.sync_output_to_file(
            iteration, buf, file, count, file_offset, buf_offset, append, header_bytes
        )

    # In the receive body

    def get_buf(self, pool: BufferPool) -> HostArray:
        """The iteration's buffer from `pool`. It is never overwritten, so it may be kept."""
        return held_by(self.__core, "receive", "get_buf").buffer_of(pool)._storage.received()

    def get_handle(self) -> Any:
        """What the send body gave to `set_handle`, or `None`. Also in the sync callback."""
        return held_by(self.__core, "receive sync", "get_handle").handle

    def transfer_buf(self, pool: BufferPool) -> Buffer:
        """Hand the buffer, on the device, to the send body that called `receive_one_*`."""
        source = held_by(self.__core, "receive", "transfer_buf")
        target = next((post for post in enclosing_posts() if post.stage == "send"), None)
        if target is None:
            raise UsageError(
                "transfer_buf needs an iteration to hand the buffer to. "
                "Call receive_one_in_order from another accelerator's send body."
            )
        iteration = held_by(target.run.core, "send", "transfer_buf")
        return allocating.adopt(iteration, source, source.buffer_of(pool))

    def __start(self, stage: str, loop: Callable[[Any], None]) -> None:
        core = self.__core
        require_outside(core, f"A {stage} call")
        run = core.open_run(self)
        with core.lock:
            if stage in run.threads:
                raise UsageError(f"This run already has a {stage} body. Join it before the next.")
            bodies.start(run, stage, loop)

    def __receive_all(self, body: Body | None, in_order: bool) -> None:
        body = None if body is None else _callable(body)
        self.__start("receive", partial(bodies.receive_all, body, in_order))

    def __receive_one(self, body: Body, in_order: bool) -> bool:
        require_outside(self.__core, "receive_one")
        run = self.__core.run
        if run is None or "send" not in run.threads:
            raise UsageError("There is no run to receive from. Call send_while or send_each first.")
        if "receive" in run.threads:
            raise UsageError("receive_all already takes every iteration. Use one or the other.")
        return bodies.receive_one(run, _callable(body), in_order)

"""The public names of `vppacc`."""

from vppacc._backends.interface import Event, Stream
from vppacc._errors import (
    CompileError,
    DeviceError,
    EmulationWarning,
    Error,
    OutOfMemory,
    UsageError,
)
from vppacc._kernel import Kernel
from vppacc._memory.buffer_io import BufferReader, BufferWriter
from vppacc._memory.cache import MemoryStats
from vppacc._memory.device import Device, DeviceBuffer, PinnedBuffer
from vppacc._memory.handle import IpcHandle
from vppacc._memory.leak_check import leak_check
from vppacc._memory.leaks import LeakError
from vppacc._memory.ledger import IpcError
from vppacc._memory.registry import devices, get_device
from vppacc._prefetch.passes import prefetch
from vppacc._runtime.accelerator import VPP_ACC
from vppacc._runtime.buffer import Buffer
from vppacc._runtime.calls import repeat
from vppacc._runtime.future import Future
from vppacc._runtime.pools import BufferPool, Direction, FileMode
from vppacc._runtime.results import on_device
from vppacc._stats.snapshot import StageStats, Stats
from vppacc._trace.drawing import draw_trace
from vppacc._trace.recording import trace
from vppacc._values.protocols import Loadable, Storable

input = Direction.input  # not in __all__, or `import *` would hide the built-in
output = Direction.output
bidirectional = Direction.bidirectional
remote = Direction.remote
h2c = FileMode.h2c
p2p = FileMode.p2p

__all__ = [
    "VPP_ACC",
    "Buffer",
    "BufferPool",
    "BufferReader",
    "BufferWriter",
    "CompileError",
    "Device",
    "DeviceBuffer",
    "DeviceError",
    "Direction",
    "EmulationWarning",
    "Error",
    "Event",
    "FileMode",
    "Future",
    "IpcError",
    "IpcHandle",
    "Kernel",
    "LeakError",
    "Loadable",
    "MemoryStats",
    "OutOfMemory",
    "PinnedBuffer",
    "StageStats",
    "Stats",
    "Storable",
    "Stream",
    "UsageError",
    "bidirectional",
    "devices",
    "draw_trace",
    "get_device",
    "h2c",
    "leak_check",
    "on_device",
    "output",
    "p2p",
    "prefetch",
    "remote",
    "repeat",
    "trace",
]

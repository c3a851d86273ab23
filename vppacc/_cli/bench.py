"""`vppacc bench`: how fast the link is, and how much of it a pipeline uses at each batch size."""

from __future__ import annotations

import argparse
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc._cli import options

_DEPTH = 8
_LONG_COPY = 16 << 20  # its latency is lost in its length
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--sizes",
        type=_sizes,
        default="16K,64K,256K,1M,4M,16M",
        metavar="N,...",
        help="batch sizes in bytes; K, M and G are powers of 1,024 (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=0.4,
        metavar="S",
        help="how long to measure each figure (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    with _PassThrough(args.device, ncu=1) as acc:
        devices = acc.devices
    for device in devices:
        for line in _report(_Course(device, max(args.sizes), args.seconds), args.sizes):
            print(line, flush=True)
    return 0


def _report(course: _Course, sizes: list[int]) -> Iterator[str]:
    device = course.device
    yield f"{device}: {device.model}"
    if device.unified_memory:
        yield "There is no link, since host and device share their memory. In its place:"
        limit = course.bare_speed(up=True, down=False)
        yield f"  {'one thread copying memory':<28}{limit / 1e9:>8.2f} GB/s"
        yield "A pipeline with one unit, whose kernel makes the same copy:"
    else:
        link = "The link" if device.kind == "cuda" else "The emulated link, a copy within the host"
        yield f"{link}, with pinned memory:"
        yield f"  {'upload':<28}{course.bare_speed(up=True, down=False) / 1e9:>8.2f} GB/s"
        yield f"  {'download':<28}{course.bare_speed(up=False, down=True) / 1e9:>8.2f} GB/s"
        limit = course.bare_speed(up=True, down=True)
        yield f"  {'both at once, each way':<28}{limit / 1e9:>8.2f} GB/s"
        yield "A pipeline that uploads, copies on the device and downloads, against both at once:"
    yield f"  {'batch':>8}{'us per batch':>20}{'GB/s':>8}{'share':>8}"
    for size in sizes:
        speed = course.pipeline_speed(size)
        period = size / speed * 1e6
        yield f"  {_spell(size):>8}{period:>20,.1f}{speed / 1e9:>8.2f}{speed / limit:>8.0%}"


class _PassThrough(vpp.VPP_ACC):
    def kernel(self, source: Any, target: Any) -> None:
        target[...] = source


class _Course:
    """Host memory that every measurement goes round, so that none of them stays in a cache."""

    def __init__(self, device: vpp.Device, largest: int, seconds: float) -> None:
        self.device = device
        self._seconds = seconds
        nbytes = _DEPTH * max(largest, _LONG_COPY)  # no two live iterations share a place
        self._inputs, self._outputs = device.allocate_pinned(nbytes), device.allocate_pinned(nbytes)
        self._inputs.array.fill(1)
        self._outputs.array.fill(0)

    def bare_speed(self, up: bool, down: bool) -> float:
        """Bytes per second each way, of long copies that wait for nothing."""
        device = self.device
        upload, download = device.create_stream(), device.create_stream()
        landing, loaded = device.allocate(_LONG_COPY), device.allocate(_LONG_COPY)

        def copy(seconds: float) -> int:
            moved = 0
            queued: deque[vpp.Event] = deque()
            for place in self._places(_LONG_COPY, seconds):
                if up:
                    target = self._outputs[place] if device.unified_memory else landing
                    queued.append(target.copy_from(self._inputs[place], stream=upload))
                if down:
                    queued.append(loaded.copy_to(self._outputs[place], stream=download))
                while len(queued) > _DEPTH:  # or the queues would grow far past the deadline
                    queued.popleft().synchronize()
                moved += _LONG_COPY
            upload.synchronize()
            download.synchronize()
            return moved

        return self._speed(copy)

    def pipeline_speed(self, size: int) -> float:
        """Bytes per second each way, in batches of `size`."""
        inputs, outputs = self._inputs.array, self._outputs.array
        ncu = 1 if self.device.unified_memory else None
        with _PassThrough(self.device, ncu=ncu, depth=_DEPTH) as acc:
            sources, targets = acc.create_bufpool(vpp.input), acc.create_bufpool(vpp.output)

            def send(place: slice) -> None:
                source = acc.user_buf(sources, inputs[place])
                acc.compute(source, acc.user_buf(targets, outputs[place]))

            def stream(seconds: float) -> int:
                acc.send_each(self._places(size, seconds), send)
                acc.receive_all()
                acc.join()
                return acc.stats().iterations * size

            outputs[:size] = 0
            speed = self._speed(stream)
        if not np.array_equal(inputs[:size], outputs[:size]):
            raise vpp.DeviceError(f"A batch came back changed from {self.device}. Check the card.")
        return speed

    def _places(self, size: int, seconds: float) -> Iterator[slice]:
        """Enough to fill the pipeline, and then more until the time is up."""
        deadline = perf_counter() + seconds
        count = len(self._inputs) // size
        for turn in itertools.count():
            if turn >= _DEPTH and perf_counter() > deadline:
                return
            start = turn % count * size
            yield slice(start, start + size)

    def _speed(self, move: Callable[[float], int]) -> float:
        move(0)  # allocates, and compiles
        start = perf_counter()
        moved = move(self._seconds)
        return moved / (perf_counter() - start)


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"([0-9]+) ?([KMG]?)(?:I?B)?", word.strip().upper())
        if not match or not int(match[1]):
            raise argparse.ArgumentTypeError(f"{word!r} is not a size, such as 4096, 64K or 8M")
        sizes.append(int(match[1]) * _UNITS[match[2]])
    return sizes


def _spell(size: int) -> str:
    unit = next(unit for unit in reversed(_UNITS) if size % _UNITS[unit] == 0)
    return f"{size // _UNITS[unit]}{unit}"


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time in seconds, such as 0.5")
    return seconds

"""The child process of `host_cost`. It patches CuPy for good, so nothing may import it.

Each copy, launch, record and wait becomes 2 µs of C that lets go of the GIL, as CuPy's calls do. No
bytes move and no kernel runs. A back end that calls CUDA other than through CuPy needs this redone.
"""

import ctypes
import itertools
import json
import operator
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import vppacc as vpp
from tests import fakegpu
from tests.benchmarks.harness import Bench, require
from tests.fakegpu.binding import replace
from tests.fakegpu.native import build
from vppacc import arrays

SPIN = """
#include <time.h>
static double nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}
extern "C" int spin() {
  for (double end = nanoseconds() + 2000; nanoseconds() < end;) {}
  return 0;
}
"""
TIMED = [
    "eventRecord",
    "streamWaitEvent",
    "eventSynchronize",
    "streamSynchronize",
    "eventElapsedTime",
    "eventQuery",
    "launchKernel",
    "memsetAsync",
    "eventCreateWithFlags",
    "eventDestroy",
]
FREE = ["getDevice", "setDevice", "streamIsCapturing", "pointerGetMemoryType", "_ensure_context"]
TO_HOST = 2  # the kind of copy by which CuPy fetches an array
STATUSES = np.full(2, 8192, np.int64).tobytes()  # as if the two streams of a frame were decoded


class Model:
    """CuPy's runtime with the modelled calls in place, and a count of every CUDA call."""

    def __init__(self):
        self._stand_in = fakegpu.install()
        import cupy

        self.runtime = cupy.cuda.runtime
        self._timed = timed = Counter()
        spin = ctypes.CDLL(build(SPIN, [])).spin

        def timed_call(name):
            def call(*args):
                timed[name] += 1
                return spin()

            return call

        for name in TIMED:
            replace(name, timed_call(name))

        def copy(target, source, nbytes, kind=None, stream=None):
            if kind == TO_HOST:
                ctypes.memmove(target, STATUSES, min(nbytes, len(STATUSES)))
            timed["memcpyAsync"] += 1
            return spin()

        replace("memcpyAsync", copy)
        # Taking a zero runs no Python, so it costs nothing, and the zeros that are left count it.
        self._zeros = {name: itertools.repeat(0, sys.maxsize) for name in FREE}
        for name, zeros in self._zeros.items():
            replace(name, partial(next, zeros))

    def calls_of(self, function):
        before = self._counts()
        function()
        return {kind: counts - before[kind] for kind, counts in self._counts().items()}

    def _counts(self):
        free = {name: sys.maxsize - operator.length_hint(z) for name, z in self._zeros.items()}
        kinds = {"timed": self._timed, "free": free, "unmodelled": self._stand_in.counts}
        return {kind: Counter(counts) for kind, counts in kinds.items()}


class Idle(vpp.VPP_ACC):
    def kernel(self, source, target):
        """A launch is the user's cost, not the runtime's."""


class Echo(vpp.VPP_ACC):
    def kernel(self, batch):
        return batch


class Ignore(vpp.VPP_ACC):
    def kernel(self, batch):
        """It returns nothing, so nothing is downloaded."""


class OnlyCalls(vpp.Loadable):
    """The least that a block could cost: one read, two copies, three launches and one wait."""

    nbytes = 4096

    def __init__(self, runtime, descriptor):
        self._runtime, self._descriptor = runtime, descriptor

    def load(self, memory):
        os.preadv(self._descriptor, [memory], 0)

    def unpack(self, data, acc):
        for _ in range(6):
            self._runtime.eventQuery(0)
        return data


def iterations(acc, count, nbytes):
    pools = [acc.create_bufpool(way) for way in (vpp.input, vpp.output)]

    def send(_):
        acc.compute(*(acc.alloc_buf(pool, nbytes) for pool in pools))

    def run():
        acc.send_each(range(count), send)
        acc.receive_all()
        acc.join()

    return run


def mapped_items(acc, count):
    items = [np.arange(16, dtype=np.int32)] * count

    def run():
        assert sum(1 for _ in acc.map(items)) == count

    return run


def mapped_frames(acc, count, path):
    """The frames are small, so that the time is Python's and not that of copying from a file."""
    frames = np.random.default_rng(0).poisson(2, (count, 64, 64)).astype(np.uint32)
    with require("h5py").File(path, "w") as file:
        codec = require("hdf5plugin").Bitshuffle()
        file.create_dataset("data", data=frames, chunks=frames[:1].shape, **codec)
    array = arrays.open(path)

    def run():
        assert sum(1 for _ in acc.map(array.iter_blocks(1))) == count

    return run


def three_streams(runtime, count):
    for _ in range(count):
        runtime.eventSynchronize(0)
        runtime.memcpyAsync(0, 0, 0)
        runtime.eventRecord(0)
        runtime.streamWaitEvent(0)
        runtime.eventRecord(0)
        runtime.streamWaitEvent(0)
        runtime.memcpyAsync(0, 0, 0)
        runtime.eventRecord(0)


def against_three_streams(bench, model, count):
    cases = {
        "small": (Idle, partial(iterations, nbytes=64)),
        "large": (Idle, partial(iterations, nbytes=1 << 20)),
        "map": (Echo, mapped_items),
    }
    for case, (kind, prepare) in cases.items():
        with kind("cuda") as acc:
            yield case, prepare(acc, count), partial(three_streams, model.runtime, count)


def against_empty_items(bench, model, count):
    with Ignore("cuda") as acc:
        frames = mapped_frames(acc, count, bench.folder / "frames.h5")
        yield "frames", frames, mapped_items(acc, count)
        calls = partial(OnlyCalls, model.runtime, os.open(bench.folder / "frames.h5", os.O_RDONLY))
        yield "calls", lambda: [*acc.map(calls() for _ in range(count))], mapped_items(acc, count)


def main(bench, comparison):
    model, count, measured = Model(), bench.size(3000, toy=30), {}
    for case, ours, peer in globals()[comparison](bench, model, count):
        seconds = bench.race(peer=peer, ours=ours)
        measured[case] = {"count": count, "seconds": seconds, "calls": model.calls_of(ours)}
    print(json.dumps(measured))


if __name__ == "__main__":
    main(Bench(Path(sys.argv[1]), toy=sys.argv[2] == "toy"), sys.argv[3])

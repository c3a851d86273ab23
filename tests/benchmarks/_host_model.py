"""The child process of `host_cost`. It patches CuPy for good, so nothing may import it.

Each copy, record and wait becomes 2 µs of C that lets go of the GIL, as CuPy's calls do. No bytes
move. A back end that calls CUDA other than through `cupy.cuda.runtime` needs this model redone.
"""

import ctypes
import itertools
import json
import operator
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import vppacc as vpp
from tests import fakegpu
from tests.benchmarks.harness import Bench
from tests.fakegpu.native import build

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
    "memcpyAsync",
    "eventRecord",
    "streamWaitEvent",
    "eventSynchronize",
    "streamSynchronize",
    "eventElapsedTime",
    "eventQuery",
]
FREE = ["getDevice", "setDevice"]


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
            setattr(self.runtime, name, timed_call(name))
        # Taking a zero runs no Python, so it costs nothing, and the zeros that are left count it.
        self._zeros = {name: itertools.repeat(0, sys.maxsize) for name in FREE}
        for name, zeros in self._zeros.items():
            setattr(self.runtime, name, partial(next, zeros))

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


def three_streams(runtime, count):
    for _ in range(count):
        runtime.eventSynchronize(0)
        runtime.memcpyAsync(0)
        runtime.eventRecord(0)
        runtime.streamWaitEvent(0)
        runtime.eventRecord(0)
        runtime.streamWaitEvent(0)
        runtime.memcpyAsync(0)
        runtime.eventRecord(0)


def main(bench):
    model, count = Model(), bench.size(3000, toy=30)
    cases = {
        "small": (Idle, partial(iterations, nbytes=64)),
        "large": (Idle, partial(iterations, nbytes=1 << 20)),
        "map": (Echo, mapped_items),
    }
    measured = {}
    for case, (kind, prepare) in cases.items():
        with kind("cuda") as acc:
            ours = prepare(acc, count)
            seconds = bench.race(peer=partial(three_streams, model.runtime, count), ours=ours)
            measured[case] = {"count": count, "seconds": seconds, "calls": model.calls_of(ours)}
    print(json.dumps(measured))


if __name__ == "__main__":
    main(Bench(Path(sys.argv[1]), toy=sys.argv[2] == "toy"))

"""What a second device brings, and a second Dask worker."""

import contextlib
import os
import shutil
import time
from collections import Counter
from functools import partial

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, Unavailable, benchmark
from vppacc.filters import lz4

NAP_S = 0.005


class Sleeper(vpp.VPP_ACC):
    NCU = 1

    def __init__(self, *naps):
        """One emulated device for each length of nap."""
        super().__init__([f"emu:{index}" for index in range(len(naps))])
        self.naps = naps

    def setup(self):
        return Counter()

    def kernel(self, src, dst):
        time.sleep(self.naps[self.device.index])
        self.state["jobs"] += 1

    def run(self, count):
        inputs, outputs = self.create_bufpool(vpp.input), self.create_bufpool(vpp.output)

        def send(_):
            self.compute(self.alloc_buf(inputs, 4096), self.alloc_buf(outputs, 4096))

        self.send_each(range(count), send)
        self.receive_all()
        self.join()


@benchmark
def two_devices(bench):
    count = bench.size(300, toy=4)
    with Sleeper(NAP_S) as one, Sleeper(NAP_S, NAP_S) as two:
        seconds = bench.race(3, one=partial(one.run, count), two=partial(two.run, count))
    yield Figure("two emulated devices against one", seconds["one"] / seconds["two"], at_least=1.9)

    with Sleeper(NAP_S, 2 * NAP_S) as uneven:
        uneven.run(count)
        share = 100 * uneven.states()[1]["jobs"] / count
    yield Figure("share of a device at half the speed", share, "%", at_least=30, at_most=37)


def compress(acc, pairs):
    for outcome in acc.convert_many(pairs):
        yield outcome.error


def pin(client, cores):
    """Give each worker, with all its threads, a core of its own."""

    def take(core):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})

    for worker, core in zip(client.nthreads(), cores, strict=False):
        client.run(take, core, workers=[worker])


@benchmark
def two_workers(bench):
    try:
        from tests.cluster.servers import cluster_of
        from vppacc import cluster
    except ModuleNotFoundError as error:
        raise Unavailable(f"needs {error.name}") from None
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise Unavailable("needs two cores")

    words = [np.random.default_rng(seed).bytes(seed % 9 + 2) for seed in range(2000)]
    picks = np.random.default_rng(0).zipf(1.3, bench.size(700_000, toy=100)) % len(words)
    source = bench.folder / "source"
    source.write_bytes(b"".join(words[pick] for pick in picks))
    outputs = bench.folder / "outputs"
    pairs = [(source, outputs / f"{number}.lz4") for number in range(bench.size(200, toy=2))]

    def empty_outputs():
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()

    def run(client):
        summary = cluster.run(client, partial(lz4.Compressor, "cpu"), compress, pairs)
        assert summary.done == len(pairs), summary

    with contextlib.ExitStack() as stack:
        one = stack.enter_context(cluster_of(1, bench.folder / "one"))
        two = one if bench.toy else stack.enter_context(cluster_of(2, bench.folder / "two"))
        pin(one, cores)
        pin(two, cores)
        seconds = bench.race(3, empty_outputs, one=partial(run, one), two=partial(run, two))
    megabytes = len(pairs) * source.stat().st_size / 1e6
    speeds = f"{megabytes / seconds['two']:,.0f} against {megabytes / seconds['one']:,.0f} MB/s"
    ratio = seconds["one"] / seconds["two"]
    yield Figure("two one-core workers against one", ratio, at_least=1.6, detail=speeds)

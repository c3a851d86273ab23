"""The cache under mixed sizes, what a leak check costs, and how little of a batch crosses."""

import importlib.util
import math
import random
from typing import NamedTuple
from unittest import mock

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, Unavailable, benchmark


class Churn(NamedTuple):
    served: float
    """The share of the requests that the cache served."""
    wasted: float
    """The most that rounding added to any request, as a share of it."""
    mean_waste: float


def churn(device, count, largest, alive=1, seed=0):
    """Allocate sizes that are spread evenly in their logarithm, each displacing a random buffer."""
    chance, buffers = random.Random(seed), [None] * alive
    hits, asked, given, wasted = device.memory_stats().cache_hits, 0, 0, 0
    for _ in range(count):
        size = round(math.exp(chance.uniform(math.log(256), math.log(largest))))
        place = chance.randrange(alive)
        buffers[place] = None
        buffers[place] = device.allocate(size)
        capacity = buffers[place]._allocation.owner.capacity
        asked, given, wasted = asked + size, given + capacity, max(wasted, capacity / size - 1)
    return Churn((device.memory_stats().cache_hits - hits) / count, wasted, given / asked - 1)


def cache_figures(bench, spec):
    """Each size's first blocks are misses in any cache, so many live buffers need a warm one."""
    count, largest = bench.size((10_000, 16 << 20), toy=(100, 4096))
    device = vpp.Device(vpp.get_device(spec)._backend)
    single = churn(device, count, largest)
    device.trim()
    cold, warm = (churn(device, count, largest, alive=64, seed=seed) for seed in (1, 2))
    device.trim()
    for load, seen, target in [
        ("one at a time, from empty", single, 99),
        ("64 alive, from empty", cold, None),
        (f"64 alive, the next {count:,}", warm, 99),
    ]:
        yield Figure(f"served from the cache, {load}", 100 * seen.served, "%", at_least=target)
    detail = f"{single.mean_waste:.1%} of all bytes; sizes of 256 to {largest:,} bytes"
    yield Figure("most added by rounding", 100 * single.wasted, "%", at_most=25, detail=detail)


@benchmark
def memory_cache(bench):
    yield from cache_figures(bench, "cpu")


@benchmark(gpu=True)
def memory_cache_on_gpu(bench):
    yield from cache_figures(bench, "cuda")


@benchmark
def allocation_cost(bench):
    device, count = vpp.get_device("cpu"), bench.size(10_000, toy=10)

    def plain():
        for _ in range(count):
            device.allocate(4096)

    seconds = bench.race(plain=plain, checked=vpp.leak_check()(plain))
    yield Figure("allocate and drop", seconds["plain"] / count * 1e6, "us")
    yield Figure("the same under a leak check", seconds["checked"] / count * 1e6, "us")


def bytes_copied(device, work):
    """What `work` returns, and how many bytes the device copied for it."""
    with mock.patch.object(device._backend, "copy", wraps=device._backend.copy) as copy:
        return work(), sum(call.args[2] for call in copy.call_args_list)


@benchmark
def arrow_read(bench):
    if not importlib.util.find_spec("pyarrow"):
        raise Unavailable("needs pyarrow")
    import pyarrow as pa

    from vppacc import arrow

    rows = bench.size(1_250_000, toy=100)
    batch = pa.record_batch({f"column {n}": np.arange(rows) for n in range(10)})
    buffer = arrow.write_batch(batch, "emu")
    _, moved = bytes_copied(buffer.device, lambda: arrow.read_batch(buffer))
    detail = f"a batch of {buffer.nbytes / 1e6:.0f} MB"
    yield Figure("moved to the host", moved / 1024, "KiB", at_most=64, detail=detail)

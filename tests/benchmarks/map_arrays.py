"""`map` over ordinary NumPy arrays: each goes to the GPU, and a new array of its size returns."""

from functools import partial

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import benchmark
from tests.benchmarks.peers import BareLink, Threads, download, upload
from tests.benchmarks.sweep import RING, checked_speeds, ring_of_batches, same_batches, sweep


class Invert(vpp.VPP_ACC):
    def kernel(self, batch):
        return ~batch


def last_of_each(results):
    """Keep the latest result for each batch of the ring, and let the earlier ones go."""
    kept = [None] * RING
    for index, result in enumerate(results):
        kept[index % RING] = result
    return kept


def by_map(acc, batches, count):
    return last_of_each(acc.map(batches[index % RING] for index in range(count)))


def by_threads(threads, batches, count):
    """Like ours, a result is the caller's to keep. CuPy's pinned pool gives it without a copy."""
    import cupy
    import cupyx

    kept = [None] * RING

    def step(worker, index):
        np.copyto(worker.pinned, batches[index % RING])
        upload(worker.source, worker.pinned, worker.stream)
        cupy.invert(worker.source, out=worker.target)
        result = cupyx.empty_pinned(worker.target.shape, np.uint8)
        download(result, worker.target, worker.stream)
        worker.stream.synchronize()
        kept[index % RING] = result

    threads.share(count, step)
    return kept


def by_plain_loop(batches, count):
    import cupy

    return last_of_each((~cupy.asarray(batches[index % RING])).get() for index in range(count))


def race(bench, nbytes):
    bare, batches = BareLink(nbytes, both_ways=True), ring_of_batches(nbytes)
    check = partial(same_batches, expected=[~batch for batch in batches])
    with Invert("cuda") as acc, Threads(nbytes, staged=True) as threads:
        return checked_speeds(
            bench,
            nbytes,
            ours=(partial(by_map, acc, batches), check),
            bare_link=(bare.move, bare.check),
            threads=(partial(by_threads, threads, batches), check),
            plain_loop=(partial(by_plain_loop, batches), check),
        )


@benchmark(gpu=True)
def map_arrays(bench):
    yield from sweep(bench, race)

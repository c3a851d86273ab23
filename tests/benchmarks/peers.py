"""Hand-written CuPy that several of the races across the link are measured against."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.benchmarks.sweep import RING, ring_of_batches, same_batches

THREADS = 8


def upload(target, source, stream):
    target.data.copy_from_host_async(source.ctypes.data, source.nbytes, stream)


def download(target, source, stream):
    source.data.copy_to_host_async(target.ctypes.data, source.nbytes, stream)


class BareLink:
    """The link's limit: pinned copies with no kernel and nothing to wait for."""

    def __init__(self, nbytes, *, both_ways):
        import cupy
        import cupyx

        self.up, self.down = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self.inputs = ring_of_batches(nbytes, cupyx.empty_pinned)
        self.landed = [cupy.zeros(nbytes, np.uint8) for _ in range(RING)]
        self.loaded = [cupy.asarray(batch) for batch in self.inputs if both_ways]
        self.outputs = [cupyx.zeros_pinned(nbytes, np.uint8) for _ in range(RING)]
        cupy.cuda.Device().synchronize()

    def move(self, count):
        for index in range(count):
            turn = index % RING
            upload(self.landed[turn], self.inputs[turn], self.up)
            if self.loaded:
                download(self.outputs[turn], self.loaded[turn], self.down)
        self.up.synchronize()
        self.down.synchronize()

    def check(self, _):
        """It wipes both sides too, so that the next turn has to fill them again."""
        downloaded = not self.loaded or same_batches(self.outputs, self.inputs)
        for landed, output in zip(self.landed, self.outputs, strict=True):
            landed.get(out=output)
        uploaded = same_batches(self.outputs, self.inputs)
        for landed, output in zip(self.landed, self.outputs, strict=True):
            landed.fill(0)
            landed.get(out=output)  # The link wipes the host's side faster than the host can.
        return uploaded and downloaded


class Worker:
    """What a hand-written thread owns, so that it shares nothing and reuses its memory."""

    def __init__(self, nbytes, staged):
        import cupy
        import cupyx

        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.pinned = cupyx.empty_pinned(nbytes, np.uint8) if staged else None
        with self.stream:
            self.source, self.target = (cupy.empty(nbytes, np.uint8) for _ in range(2))


class Threads(ThreadPoolExecutor):
    """Eight threads that stay between turns. With `staged`, each has a pinned buffer to fill."""

    def __init__(self, nbytes, *, staged):
        super().__init__(THREADS)
        self.workers = [Worker(nbytes, staged) for _ in range(THREADS)]

    def share(self, count, step):
        """Call `step(worker, index)` for each index, with the worker's stream current.

        Each takes every eighth index, so no queue is needed and no two share a batch of the ring.
        """

        def work(first, worker):
            with worker.stream:
                for index in range(first, count, THREADS):
                    step(worker, index)

        list(self.map(work, range(THREADS), self.workers))

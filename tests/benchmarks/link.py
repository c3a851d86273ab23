"""Pinned batches to the GPU, through a copy kernel, and back: how much of the link is used."""

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import benchmark
from tests.benchmarks.peers import BareLink, Threads, download, upload
from tests.benchmarks.sweep import MIB, RING, checked_speeds, same_batches, sweep

SLOTS = 4  # device buffers each way, for the three-stream loop


class PassThrough(vpp.VPP_ACC):
    def kernel(self, src, dst):
        dst[...] = src


class Course:
    """The contenders. Each moves `count` batches, and returns what came back of the ring."""

    def __init__(self, inputs, acc, threads):
        import cupy
        import cupyx

        self.cupy, self.inputs, self.acc, self.workers = cupy, inputs, acc, threads
        self.outputs = [cupyx.zeros_like_pinned(batch) for batch in inputs]
        self.slots = [tuple(cupy.empty((2, inputs[0].nbytes), np.uint8)) for _ in range(SLOTS)]
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self.events = [
            [cupy.cuda.Event(disable_timing=True) for _ in range(3)] for _ in range(SLOTS)
        ]
        self.pools = [acc.create_bufpool(way) for way in (vpp.input, vpp.output)]

    def ours(self, count):
        acc, (src, dst) = self.acc, self.pools

        def send(index):
            turn = index % RING
            acc.compute(acc.user_buf(src, self.inputs[turn]), acc.user_buf(dst, self.outputs[turn]))

        acc.send_each(range(count), send)
        acc.receive_all()
        acc.join()
        return self.outputs

    def threads(self, count):
        def step(worker, index):
            upload(worker.source, self.inputs[index % RING], worker.stream)
            worker.target[...] = worker.source
            download(self.outputs[index % RING], worker.target, worker.stream)
            worker.stream.synchronize()

        self.workers.share(count, step)
        return self.outputs

    def three_streams(self, count):
        """One thread that allocates nothing, and waits only to reuse a slot."""
        up, work, down = self.streams
        with work:
            for index in range(count):
                source, target = self.slots[index % SLOTS]
                uploaded, computed, downloaded = self.events[index % SLOTS]
                downloaded.synchronize()
                upload(source, self.inputs[index % RING], up)
                uploaded.record(up)
                work.wait_event(uploaded)
                target[...] = source
                computed.record(work)
                down.wait_event(computed)
                download(self.outputs[index % RING], target, down)
                downloaded.record(down)
        down.synchronize()
        return self.outputs

    def plain_loop(self, count):
        results = [None] * RING
        for index in range(count):
            results[index % RING] = self.cupy.asarray(self.inputs[index % RING]).copy().get()
        return results

    def check(self, results):
        """It wipes the results too, so that the next contender has to fill them again."""
        right = same_batches(results, self.inputs)
        list(self.workers.map(lambda result: result.fill(0), results))
        return right


def race(bench, nbytes):
    bare = BareLink(nbytes, both_ways=True)
    with PassThrough("cuda") as acc, Threads(nbytes, staged=False) as threads:
        course = Course(bare.inputs, acc, threads)
        moves = [course.ours, course.threads, course.three_streams, course.plain_loop]
        contenders = {move.__name__: (move, course.check) for move in moves}
        return checked_speeds(bench, nbytes, bare_link=(bare.move, bare.check), **contenders)


def targets(nbytes):
    of_link = {"bare_link": 0.9} if nbytes >= 4 * MIB else {}
    of_loops = {"three_streams": 0.95, "plain_loop": 2} if nbytes == 16 * MIB else {}
    return of_link | of_loops


@benchmark(gpu=True)
def link(bench):
    yield from sweep(bench, race, targets)

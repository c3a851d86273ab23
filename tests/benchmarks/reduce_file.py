"""A file in the page cache, summed on the GPU batch by batch: only the sums come back."""

import os
from functools import partial

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import benchmark
from tests.benchmarks.peers import BareLink, Threads, upload
from tests.benchmarks.sweep import KIB, MIB, checked_speeds, sweep


def total(batch):
    """Summed as 64-bit words, since CuPy's fast reduction takes no narrower integer."""
    return batch.view(np.uint64).sum()


class Total(vpp.VPP_ACC):
    kernel = staticmethod(total)


class Course:
    """The contenders. Each returns the sums of `count` batches, going round the file as needed."""

    def __init__(self, path, words, nbytes, acc, threads):
        self.path, self.nbytes, self.acc, self.workers = path, nbytes, acc, threads
        self.sums = words.reshape(-1, nbytes // words.itemsize).sum(axis=1).tolist()
        self.pool = acc.create_bufpool(vpp.input, vpp.h2c)

    def offset(self, index):
        return index % len(self.sums) * self.nbytes

    def ours(self, count):
        acc, sums = self.acc, [None] * count

        def send(index):
            batch = acc.file_buf(self.pool, self.path, self.nbytes, self.offset(index))
            acc.set_handle((index, acc.compute(batch)))

        def receive():
            index, job = acc.get_handle()
            sums[index] = job.result().item()

        acc.send_each(range(count), send)
        acc.receive_all(receive)
        acc.join()
        return sums

    def threads(self, count):
        sums = [None] * count

        def step(worker, index):
            os.preadv(file.fileno(), [worker.pinned], self.offset(index))
            upload(worker.source, worker.pinned, worker.stream)
            sums[index] = total(worker.source).item()

        with self.path.open("rb") as file:
            self.workers.share(count, step)
        return sums

    def plain_loop(self, count):
        import cupy

        sums = []
        with self.path.open("rb") as file:
            for index in range(count):
                file.seek(self.offset(index))
                sums.append(total(cupy.asarray(np.fromfile(file, np.uint8, self.nbytes))).item())
        return sums

    def check(self, sums):
        return sums and all(s == self.sums[i % len(self.sums)] for i, s in enumerate(sums))


def race(path, words, bench, nbytes):
    bare = BareLink(nbytes, both_ways=False)
    with Total("cuda") as acc, Threads(nbytes, staged=True) as threads:
        course = Course(path, words, nbytes, acc, threads)
        moves = [course.ours, course.threads, course.plain_loop]
        contenders = {move.__name__: (move, course.check) for move in moves}
        return checked_speeds(bench, nbytes, bare_link=(bare.move, bare.check), **contenders)


@benchmark(gpu=True)
def reduce_file(bench):
    path, size = bench.folder / "words", bench.size(1024 * MIB, toy=32 * KIB)
    words = np.random.default_rng(0).integers(1 << 64, size=size // 8, dtype=np.uint64)
    with path.open("wb") as file:
        words.tofile(file)
        os.fsync(file.fileno())  # or its write-back would disturb the first contenders
    yield from sweep(bench, partial(race, path, words))

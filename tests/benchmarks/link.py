"""Pinned batches to the GPU, through a copy kernel, and back: how much of the link is used."""

import itertools

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, benchmark

RING = 16  # distinct batches; more than any contender has in flight
SLOTS = 4  # device buffers each way, for the loops that manage their own


class PassThrough(vpp.VPP_ACC):
    def kernel(self, src, dst):
        dst[...] = src


class Course:
    """The contenders. Each moves `count` batches, and returns what came back of the ring."""

    def __init__(self, nbytes, count, acc):
        import cupy
        import cupyx

        self.cupy, self.nbytes, self.acc = cupy, nbytes, acc
        self.turns = [index % RING for index in range(count)]
        self.inputs = [cupyx.empty_pinned(nbytes, np.uint8) for _ in range(RING)]
        self.outputs = [cupyx.empty_pinned(nbytes, np.uint8) for _ in range(RING)]
        for seed, batch in enumerate(self.inputs):
            batch[:] = np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)
        self.loaded = [cupy.asarray(batch) for batch in self.inputs]
        self.landed = [cupy.empty(nbytes, np.uint8) for _ in range(RING)]
        self.processed = [cupy.empty(nbytes, np.uint8) for _ in range(SLOTS)]
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self.events = [
            [cupy.cuda.Event(disable_timing=True) for _ in range(3)] for _ in range(SLOTS)
        ]
        self.pools = [acc.create_bufpool(way) for way in (vpp.input, vpp.output)]
        cupy.cuda.Device().synchronize()

    def ours(self):
        acc, (src, dst) = self.acc, self.pools

        def send(turn):
            acc.compute(acc.user_buf(src, self.inputs[turn]), acc.user_buf(dst, self.outputs[turn]))

        acc.send_each(self.turns, send)
        acc.receive_all()
        acc.join()
        return self.outputs

    def bare_copies(self):
        """The link's limit: both ways at once, with no kernel and nothing to wait for."""
        up, _, down = self.streams
        for turn in self.turns:
            self._upload(self.landed[turn], self.inputs[turn], up)
            self._download(self.outputs[turn], self.loaded[turn], down)
        up.synchronize()
        down.synchronize()
        return itertools.chain(self.outputs, map(self.cupy.asnumpy, self.landed))

    def three_streams(self):
        """One thread that allocates nothing, and waits only to reuse a slot."""
        up, work, down = self.streams
        with work:
            for index, turn in enumerate(self.turns):
                slot = index % SLOTS
                uploaded, computed, downloaded = self.events[slot]
                downloaded.synchronize()
                self._upload(self.landed[slot], self.inputs[turn], up)
                uploaded.record(up)
                work.wait_event(uploaded)
                self.processed[slot][...] = self.landed[slot]
                computed.record(work)
                down.wait_event(computed)
                self._download(self.outputs[turn], self.processed[slot], down)
                downloaded.record(down)
        down.synchronize()
        return self.outputs

    def plain_loop(self):
        results = [None] * RING
        for turn in self.turns:
            results[turn] = self.cupy.asarray(self.inputs[turn]).copy().get()
        return results

    def check(self, results):
        """Then wipe the outputs, so that the next contender has to fill them again."""
        matches = list(map(np.array_equal, results, itertools.cycle(self.inputs)))
        assert len(matches) >= RING and all(matches), "a batch came back wrong"
        for output in self.outputs:
            output.fill(0)

    def _upload(self, target, source, stream):
        target.data.copy_from_host_async(source.ctypes.data, self.nbytes, stream)

    def _download(self, target, source, stream):
        source.data.copy_to_host_async(target.ctypes.data, self.nbytes, stream)


@benchmark(gpu=True)
def link(bench):
    nbytes, count = bench.size((16 << 20, 512), toy=(4096, RING + SLOTS))
    unchecked = []

    def check():
        while unchecked:
            course.check(unchecked.pop())

    with PassThrough("cuda") as acc:
        course = Course(nbytes, count, acc)
        contenders = [course.ours, course.bare_copies, course.three_streams, course.plain_loop]
        turns = {move.__name__: lambda move=move: unchecked.append(move()) for move in contenders}
        seconds = bench.race(rounds=3, before=check, **turns)
        check()

    speeds = {name: nbytes * count / taken / 1e9 for name, taken in seconds.items()}
    yield Figure("pass-through, each way", speeds["ours"], "GB/s")
    for name, peer, target in [
        ("bare_copies", "bare two-way memcpyAsync", 0.9),
        ("three_streams", "a three-stream CuPy loop", 0.95),
        ("plain_loop", "the plain asarray/get loop", 2),
    ]:
        ratio, detail = speeds["ours"] / speeds[name], f"{speeds[name]:.1f} GB/s"
        yield Figure(f"speed against {peer}", ratio, at_least=target, detail=detail)

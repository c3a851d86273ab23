"""Feeding a training loop with `prefetch`."""

import time
from collections import deque
from functools import partial
from unittest import mock

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, Unavailable, benchmark

STEP_S = 0.005
# A step's length in uploads, and the speed that `prefetch` is to have against the plain loop.
STEPS = {0.25: 1, 1: 1.5, 4: 1}


def train(batches):
    for _ in batches:
        time.sleep(STEP_S)


@benchmark
def prefetch_overlap(bench):
    batches = [np.zeros(1000, np.float32)] * bench.size(200, toy=3)
    backend = vpp.get_device("emu")._backend
    quick_copy, free_at = backend.copy, 0.0

    def slow_copy(target, source, nbytes, stream):
        """As on a real link, a copy begins when it is queued or when the last one ends."""
        nonlocal free_at
        end = free_at = max(free_at, time.perf_counter()) + STEP_S
        stream._work.append(lambda: time.sleep(max(0, end - time.perf_counter())))
        quick_copy(target, source, nbytes, stream)

    def uploaded_in_turn():
        return (vpp.get_device("emu").upload(batch) for batch in batches)

    with mock.patch.object(backend, "copy", slow_copy):
        seconds = bench.race(
            3,
            ours=lambda: train(vpp.prefetch(batches, "emu")),
            in_turn=lambda: train(uploaded_in_turn()),
            steps=lambda: train(batches),
        )
    what = "with a link and a step of 5 ms each on emu, time against the steps alone"
    yield Figure(what, seconds["ours"] / seconds["steps"], at_most=1.05)
    yield Figure("the same without prefetch", seconds["in_turn"] / seconds["steps"])


def added_cost(bench, what, batch):
    batches = [batch] * bench.size(50_000, toy=5)
    seconds = bench.race(
        ours=lambda: deque(vpp.prefetch(batches, "cpu"), maxlen=0),
        bare=lambda: deque(batches, maxlen=0),
    )
    added = (seconds["ours"] - seconds["bare"]) / len(batches) * 1e6
    return Figure(f"what prefetch adds to {what}, on cpu", added, "µs", at_most=20)


def import_torch():
    try:
        import torch
    except ImportError:
        raise Unavailable("needs PyTorch") from None
    return torch


@benchmark
def small_prefetch(bench):
    yield added_cost(bench, "an array of 64 bytes", np.zeros(64, np.uint8))
    torch = import_torch()
    yield added_cost(bench, "a list of two tensors of 32 bytes", [torch.zeros(8), torch.zeros(8)])


class Trainer:
    """A loop whose step reads its batch and then keeps the GPU busy for a set time."""

    def __init__(self, torch, device):
        self.torch, self.device = torch, device
        self.on_gpu = device == "cuda"

    def seconds_on_gpu(self, work):
        if not self.on_gpu:
            return 1.0
        for _ in range(2):
            self.torch.cuda.synchronize()
            start = time.perf_counter()
            work()
            self.torch.cuda.synchronize()
        return time.perf_counter() - start

    def cycles_of_an_upload(self, batch):
        upload_s = self.seconds_on_gpu(lambda: batch.to(self.device, non_blocking=True))
        return 10**8 * upload_s / self.seconds_on_gpu(lambda: self.torch.cuda._sleep(10**8))

    def epoch(self, batches, cycles, expected):
        total = self.torch.zeros((), dtype=self.torch.int64, device=self.device)
        for batch in batches:
            if self.on_gpu:
                self.torch.cuda._sleep(int(cycles))
            total += batch.flatten()[-1].long()
        assert total.item() == expected, "a step saw the wrong batch"

    def speed_against_plain(self, bench, loader, cycles):
        def plain():
            return (batch.to(self.device, non_blocking=True) for batch in loader)

        expected = sum(int(batch.flatten()[-1]) for batch in loader)
        seconds = bench.race(
            3,
            ours=lambda: self.epoch(vpp.prefetch(loader, self.device), cycles, expected),
            plain=lambda: self.epoch(plain(), cycles, expected),
        )
        return seconds["plain"] / seconds["ours"]


@benchmark(gpu=True)
def against_data_loader(bench):
    """Without a card, the toy run is on `cpu`, since PyTorch cannot see the stand-in."""
    torch = import_torch()
    if not (bench.toy or torch.cuda.is_available()):
        raise Unavailable("needs a CUDA build of PyTorch")
    trainer = Trainer(torch, "cuda" if torch.cuda.is_available() else "cpu")
    loader = partial(torch.utils.data.DataLoader, pin_memory=trainer.on_gpu)
    rows, side = bench.size((256, 224), toy=(2, 2))
    shape, count = (rows, 3, side, side), bench.size(48, toy=4)

    # Batches that are pinned already cost the loader nothing, so the link and the step decide.
    ring = [torch.full(shape, float(n), pin_memory=trainer.on_gpu) for n in range(4)]
    ready, upload = (
        loader(ring * (count // 4), batch_size=None),
        trainer.cycles_of_an_upload(ring[0]),
    )
    for uploads, target in STEPS.items():
        speed = trainer.speed_against_plain(bench, ready, uploads * upload)
        what = f"speed against .to(non_blocking=True), with a step as long as {uploads} uploads"
        yield Figure(what, speed, at_least=target)

    images = [torch.full(shape[1:], n, dtype=torch.uint8) for n in range(7)]
    samples = [images[index % 7] for index in range(rows * count)]
    workers = bench.size({"num_workers": 4, "persistent_workers": True}, toy={})
    speed = trainer.speed_against_plain(bench, loader(samples, rows, **workers), upload)
    yield Figure("the same where four workers stack the batches", speed, at_least=1)

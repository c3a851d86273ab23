"""What a trace costs: on the file filter, and on iterations that do nothing."""

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, benchmark
from vppacc.filters.file_filter import FileFilter


class Idle(vpp.VPP_ACC):
    def kernel(self, src, dst):
        pass


def race_traced(bench, work, rounds):
    def remove_outputs():
        for path in bench.folder.glob("out.*"):
            path.unlink()

    def traced():
        with vpp.trace(bench.folder / "out.json"):
            work()

    return bench.race(rounds=rounds, before=remove_outputs, plain=work, traced=traced)


@benchmark
def traced_filter(bench):
    source, target = bench.folder / "in.bin", bench.folder / "out.bin"
    count = bench.size(64 << 20, toy=1 << 10)
    np.random.default_rng(0).integers(2, size=count, dtype=np.int32).tofile(source)
    with FileFilter("cpu") as acc:
        seconds = race_traced(bench, lambda: acc.filter(source, target), rounds=61)
    added = 100 * (seconds["traced"] / seconds["plain"] - 1)
    detail = f"{count * 4 / seconds['plain'] / 1e9:.2f} GB/s untraced"
    yield Figure("time that a trace adds", added, "%", at_most=5, detail=detail)


@benchmark
def traced_empty_iteration(bench):
    count = bench.size(10_000, toy=10)
    with Idle("cpu", depth=8) as acc:
        pools = [acc.create_bufpool(direction) for direction in (vpp.input, vpp.output)]

        def work():
            acc.send_each(
                range(count), lambda _: acc.compute(*(acc.alloc_buf(p, 64) for p in pools))
            )
            acc.receive_all(lambda: None)
            acc.join()

        seconds = race_traced(bench, work, rounds=5)
    detail = f"{seconds['plain'] / count * 1e6:.0f} us untraced"
    yield Figure("time with a trace", seconds["traced"] / seconds["plain"], detail=detail)

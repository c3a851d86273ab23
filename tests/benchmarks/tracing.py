"""What a trace costs: on the file filter, and on iterations that do nothing."""

from functools import partial

import vppacc as vpp
from tests.benchmarks.file_filter import digits_file
from tests.benchmarks.harness import Figure, benchmark
from tests.benchmarks.overhead import DEPTH, Idle, run_empty_iterations
from vppacc.filters.file_filter import FileFilter


def race_traced(bench, work, rounds, before=None):
    def traced():
        with vpp.trace(bench.folder / "trace.json"):
            work()

    return bench.race(rounds, before, plain=work, traced=traced)


@benchmark
def traced_filter(bench):
    """The job of `filter_command`, without the start-up that would dilute the cost."""
    source, target = digits_file(bench), bench.folder / "target"
    with FileFilter("cpu") as acc:
        work, clear = partial(acc.filter, source, target), partial(bench.clear_for_output, target)
        seconds = race_traced(bench, work, 21, clear)
    added = 100 * (seconds["traced"] / seconds["plain"] - 1)
    detail = f"{seconds['plain']:.3f} s untraced"
    yield Figure("time that a trace adds", added, "%", at_most=5, detail=detail)


@benchmark
def traced_empty_iteration(bench):
    count = bench.size(10_000, toy=10)
    with Idle("cpu", depth=DEPTH) as acc:
        seconds = race_traced(bench, partial(run_empty_iterations, acc, count), 5)
    detail = f"{seconds['plain'] / count * 1e6:.0f} us untraced"
    yield Figure("time with a trace", seconds["traced"] / seconds["plain"], detail=detail)

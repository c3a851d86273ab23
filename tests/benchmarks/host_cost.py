"""What the `cuda` back end costs the host: the floor that Python sets under any GPU's figure."""

import json

from tests.benchmarks.harness import Figure, Unavailable, benchmark, require
from tests.support import STAND_IN, run_python

CASES = {
    "small": ("an iteration with 64 bytes in and out", 5),
    "large": ("an iteration with 1 MiB in and out", None),
    "map": ("an item of map that returns its small array", None),
    "frames": ("a block of detector frames", 2),
    "calls": ("that block's read and CUDA calls with nothing between them", None),
}
KINDS_OF_CALL = {
    "timed": "calls of 2 µs",
    "free": "free calls",
    "unmodelled": "calls left to the stand-in, whose time inflates ours",
}


def describe_calls(calls, count):
    for kind, title in KINDS_OF_CALL.items():
        if (total := sum(calls[kind].values()) / count) >= 0.05:
            each = {name: round(made / count, 1) for name, made in calls[kind].items()}
            names = ", ".join(f"{made:g} {name}" for name, made in each.items() if made)
            yield f"{total:.1f} {title}: {names}"


def modelled(bench, comparison, peer_name):
    if not STAND_IN:
        raise Unavailable("needs the GPU stand-in")
    child = ["-m", "tests.benchmarks._host_model", bench.folder, bench.size("full", "toy")]
    measured = json.loads(run_python(*child, comparison, stand_in=False, timeout=600).stdout)
    for case, found in measured.items():
        what, target = CASES[case]
        count, seconds, calls = (found[key] for key in ("count", "seconds", "calls"))
        assert calls["timed"].get("memcpyAsync"), "the back end's copies go round the model"
        ours, peer = (seconds[name] / count * 1e6 for name in ("ours", "peer"))
        detail = [f"{ours:.0f} against {peer:.0f} µs of the host", *describe_calls(calls, count)]
        yield Figure(
            f"in a model with no GPU, the host's cost of {what}, against {peer_name}",
            ours / peer,
            at_most=target,
            detail="; ".join(detail),
        )


@benchmark
def host_cost(bench):
    """Timed in a model with no GPU, in which each copy, launch, record and wait is 2 µs of C."""
    yield from modelled(bench, "against_three_streams", "a three-stream loop")


@benchmark
def block_cost(bench):
    """In the same model: finding, reading and decoding a block, whose kernel does nothing."""
    require("h5py"), require("hdf5plugin")
    yield from modelled(bench, "against_empty_items", "an empty item of map")

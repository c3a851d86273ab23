"""What the races across the link share: their batch sizes, checked turns, and figures."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.benchmarks.harness import Figure

KIB, MIB = 1 << 10, 1 << 20
SIZES = [64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
RING = 16  # distinct batches; more than any contender has in flight
PEERS = {
    "bare_link": "bare memcpyAsync",
    "threads": "eight hand-written threads",
    "three_streams": "a three-stream CuPy loop",
    "plain_loop": "a plain CuPy loop",
}


def sweep(bench, race, targets=lambda nbytes: {}):
    """The figures at each size. `race(bench, nbytes)` gives each contender's speed.

    `targets(nbytes)` gives the least ratio to each peer, beside that to the threads.
    """
    import cupy

    for nbytes in bench.size(SIZES, toy=[KIB, 4 * KIB]):
        speeds = race(bench, nbytes)
        gc.collect()  # CuPy's pools would otherwise keep gigabytes that no later size can use.
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

        size = f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
        least = {"threads": 0.95} | targets(nbytes)
        ours = speeds.pop("ours")
        yield Figure(f"batches of {size}", ours, "GB/s")
        for name, speed in speeds.items():
            what, detail = f"batches of {size}, against {PEERS[name]}", f"{speed:.2f} GB/s"
            yield Figure(what, ours / speed, at_least=least.get(name), detail=detail)


def checked_speeds(bench, nbytes, **contenders):
    """Each contender's GB/s of input. A contender is a pair of functions.

    `move(count)` takes that many batches through, and `check` is given what it returned, after
    every turn and off the clock.
    """
    count = bench.size(min(1024, 4096 * MIB // nbytes), toy=RING + 4)
    # The plain loop is far slower and has no pipeline to fill, so a shorter turn is fair to it.
    counts = dict.fromkeys(contenders, count) | {"plain_loop": max(RING, count // 8)}
    unchecked = []

    def turn(name, move, check):
        return lambda: unchecked.append((name, check, move(counts[name])))

    def check_last_turn():
        while unchecked:
            name, check, results = unchecked.pop()
            assert check(results), f"{name} gave a wrong result with batches of {nbytes:,} bytes"

    turns = {name: turn(name, *pair) for name, pair in contenders.items()}
    seconds = bench.race(rounds=3, before=check_last_turn, **turns)
    check_last_turn()
    return {name: nbytes * counts[name] / taken / 1e9 for name, taken in seconds.items()}


def ring_of_batches(nbytes, empty=np.empty):
    """Random bytes, which differ from batch to batch at every place."""
    noise = np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8)
    return [np.bitwise_xor(noise, key, out=empty(nbytes, np.uint8)) for key in range(RING)]


def same_batches(found, expected):
    """Compared on several threads, or the checks would take longer than the race."""
    with ThreadPoolExecutor(8) as pool:
        return len(found) == len(expected) and all(pool.map(np.array_equal, found, expected))

"""Kills a resumable job again and again, and checks what it leaves: `python -m ... FOLDER MODE`.

Each try is a fork, since starting Python would take far longer than the job.
"""

import itertools
import os
import random
import shutil
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import zarr  # noqa: F401, so that each fork finds it imported

import vppacc as vpp
from tests.arrays import kit
from vppacc import arrays
from vppacc._files import atomic_folder

TILE, SHARD, OUTS = (8, 8), (16, 16), ("smooth.zarr", "mask.zarr")
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}


class Logged(vpp.VPP_ACC):
    def kernel(self, block, position):
        with open("calls", "a") as log:
            log.write(" ".join(str((axis.start + 1) // 8) for axis in position) + "\n")
        total = block.copy()
        total[1:] += block[:-1]
        total[:, :-1] += block[:, 1:]
        return total, total > 5


def job(resume=True):
    with Logged("cpu") as acc:
        options = {"halo": 1, "with_position": True, "overwrite": True, "resume": resume}
        arrays.map_blocks(acc, "in.zarr", OUTS, TILE, **options)


def forked(function):
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return bool(status)


def contents():
    return [kit.files_in(Path(out)) for out in OUTS]


def finished_shards():
    def in_draft(out):
        names = kit.files_in(Path(f"{out}.unfinished/array/c"))
        return {tuple(map(int, name.split("/"))) for name in names if "." not in name}

    return set.intersection(*map(in_draft, OUTS))


def shards_of_calls():
    lines = Path("calls").read_text().splitlines()
    return {tuple(int(number) // 2 for number in line.split()) for line in lines}


class Trial:
    def __init__(self, shape):
        items = kit.values(shape, "u2", noise=0)
        was_killed(forked(lambda: kit.write_zarr("in.zarr", items, (4, 8), shards=SHARD)))
        began = time.perf_counter()
        was_killed(forked(lambda: job(resume=False)))
        self.seconds, self.expected = time.perf_counter() - began, contents()
        self.start_over()

    def start_over(self):
        for out in OUTS:
            shutil.rmtree(out)
            os.mkdir(out)
            Path(out, "zarr.json").write_text("older")
        self.old = contents()

    def attempt(self, start, may_lack_name=False):
        """Returns whether the job was killed."""
        finished = finished_shards() if contents() == self.old else set()
        Path("calls").write_text("")
        killed = was_killed(start())
        assert not shards_of_calls() & finished, "a finished block was done again"
        for out, found, old, new in zip(OUTS, contents(), self.old, self.expected, strict=True):
            set_aside = kit.files_in(Path(f"{out}.unfinished/old")) if may_lack_name else None
            assert found == new or (killed and old in (found, set_aside))
        if not killed:
            assert sorted(os.listdir()) == sorted(["calls", "in.zarr", *OUTS])
            self.start_over()
        return killed


def at_random(count):
    trial, moments, kills = Trial((100, 90)), random.Random(0), 0

    def start():
        pid = forked(job)
        time.sleep(moments.uniform(0, trial.seconds * moments.choice([0.2, 0.4, 1])))
        os.kill(pid, signal.SIGKILL)
        return pid

    while kills < count:
        kills += trial.attempt(start)
    assert not trial.attempt(lambda: forked(job))
    return kills


def at_each_change(can_exchange):
    """Before each call that changes a folder, some of which are microseconds apart."""
    trial = Trial((16, 16))
    if not can_exchange:
        atomic_folder._exchange = lambda *_: False

    def dying_at(number):
        changes = itertools.count()

        def count(event, _):
            if event in _CHANGES and next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        job()

    kills = 0
    while trial.attempt(partial(forked, partial(dying_at, kills)), not can_exchange):
        assert not trial.attempt(partial(forked, job))
        kills += 1
    return kills


if __name__ == "__main__":
    folder, mode = sys.argv[1:]
    os.chdir(folder)
    print(at_random(int(mode)) if mode.isdigit() else at_each_change(mode == "exchange"))

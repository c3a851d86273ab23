"""Brief work wakes on one core, and the user's code never notices."""

import itertools
import os
import threading
import time

import pytest

from tests.runtime.kit import Caller, run
from vppacc._runtime import shared_core
from vppacc._runtime.shared_core import SharedCore

CORES = os.sched_getaffinity(0)
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def cores():
    return frozenset(os.sched_getaffinity(0))


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def warmed_up():
    core = SharedCore(on_gpu=False)
    core.lead(100)
    return core


def test_it_starts_after_brief_iterations_survives_one_slow_moment_and_ends_with_long_work():
    core = SharedCore(on_gpu=False)
    core.lead(8)
    assert core.sleep_as_guest(cores) == CORES
    core.lead(100)
    core.note_long_work(2 * core.brief_s)
    assert len(core.sleep_as_guest(cores)) == 1
    for index in range(101, 110):
        core.note_long_work(2 * core.brief_s)
        core.lead(index)
    assert core.sleep_as_guest(cores) == cores() == CORES


def test_a_thread_is_a_batch_thread_only_until_the_work_is_long():
    def policies():
        core = warmed_up()
        first = core.sleep(lambda: os.sched_getscheduler(0))
        core.note_long_work(1)
        return first, core.sleep(lambda: os.sched_getscheduler(0))

    assert on_a_thread(policies) == (os.SCHED_BATCH, os.SCHED_OTHER)


def test_a_thread_keeps_the_cores_and_the_policy_that_its_user_chose():
    def sleep_elsewhere():
        others = CORES - core.sleep_as_guest(cores)
        os.sched_setaffinity(0, others)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return core.sleep(cores) == others, os.sched_getscheduler(0)

    core = warmed_up()
    assert on_a_thread(sleep_elsewhere) == (True, os.SCHED_IDLE)


def test_a_variable_turns_it_off(monkeypatch):
    monkeypatch.setenv("VPPACC_NO_AFFINITY", "1")
    assert warmed_up().sleep_as_guest(cores) == CORES


def test_plain_submits_are_never_woken_behind_their_caller(monkeypatch):
    """That caller goes on working, so it would keep them from its core."""
    monkeypatch.setattr(shared_core, "_BRIEF_ON_HOST_S", 10)
    all_sent = threading.Event()
    with Caller(ncu=1, depth=2) as acc:
        acc.submit(all_sent.wait)
        futures = [acc.submit(os.sched_getscheduler, 0) for _ in range(300)]
        all_sent.set()
        assert {future.result() for future in futures} == {os.SCHED_OTHER}


def test_bodies_kernels_and_the_caller_of_map_have_all_of_their_cores(monkeypatch):
    monkeypatch.setattr(shared_core, "_BRIEF_ON_HOST_S", 10)
    seen, asleep = set(), set()

    def look():
        seen.add(cores())
        time.sleep(0.0002)
        ours = (t for t in threading.enumerate() if t.name in ("vppacc-send", "vppacc-submit"))
        asleep.update(len(os.sched_getaffinity(thread.native_id)) for thread in ours)

    with Caller(ncu=1, depth=2) as acc:
        for _ in acc.map(itertools.repeat(look, 100)):
            seen.add(cores())
        assert 1 in asleep
        run(
            acc,
            range(100),
            lambda _: (seen.add(cores()), acc.compute(int)),
            lambda: seen.add(cores()),
        )
    assert seen == {cores()} == {frozenset(CORES)}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER

"""`cluster.run`, on two workers of two threads each inside this process."""

import itertools
import operator
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import vppacc as vpp

distributed = pytest.importorskip("distributed")

from tests.cluster.servers import PATIENCE_S, cluster_in_process, wait_until  # noqa: E402
from vppacc import cluster  # noqa: E402


@pytest.fixture(scope="module")
def client():
    with cluster_in_process(workers=2, threads=2) as client:
        yield client


class Square(vpp.VPP_ACC):
    def kernel(self, number):
        if number < 0:
            raise ValueError(f"{number} is negative")
        return number * number


def full_form(acc, numbers):
    """Gives nothing until all is done, and leaves the run unjoined if it raises."""
    jobs = []
    acc.send_each(numbers, lambda number: jobs.append(acc.compute(number)))
    acc.receive_all()
    wait_until(lambda: len(jobs) == len(numbers) or any(j.done() and j.exception() for j in jobs))
    results = [job.result() for job in jobs]
    acc.join()
    return results


def results_of(client, work, items, accelerator=Square, **options):
    outcomes = []
    summary = cluster.run(client, accelerator, work, items, on_outcome=outcomes.append, **options)
    results = {each.item: each.result for each in outcomes if not (each.error or each.skipped)}
    assert len(outcomes) == summary.done + summary.skipped + len(summary.failures)
    assert len(results) == summary.done
    return results, summary


@pytest.mark.parametrize("work", [vpp.VPP_ACC.map, full_form])
def test_each_item_gets_its_result_and_bad_ones_fail_alone(client, work):
    numbers = [-n if n in (1, 17, 18, 59) else n for n in range(60)]
    results, summary = results_of(client, work, numbers, items_per_task=20)
    assert results == {n: n * n for n in numbers if n >= 0}
    assert sorted(failure.item for failure in summary.failures) == [-59, -18, -17, -1]
    assert str(summary).startswith("56 done, 0 skipped, 4 failed\n")
    assert "\n-17: ValueError('-17 is negative')" in str(summary)
    assert "in kernel" in summary.failures[0].error.__notes__[-1]


def test_no_items(client):
    assert str(cluster.run(client, Square, Square.map, [])) == "0 done, 0 skipped, 0 failed"


def test_a_result_that_is_an_exception_fails_its_item(client):
    def work(acc, numbers):
        return [KeyError(n) if n == 3 else n for n in numbers]

    _, summary = results_of(client, work, range(6))
    assert [(each.item, type(each.error)) for each in summary.failures] == [(3, KeyError)]


def test_a_failure_in_a_run_that_work_left_unjoined_is_not_missed(client):
    def work(acc, numbers):
        acc.send_each(numbers, acc.compute)
        acc.receive_all()

    results, summary = results_of(client, work, [1, 2, -3, 4], items_per_task=4)
    assert results == {1: None, 2: None, 4: None}
    assert [failure.item for failure in summary.failures] == [-3]


def test_an_error_after_the_last_result_casts_doubt_on_all(client):
    def work(acc, numbers):
        yield from numbers
        if 1 in numbers:
            raise OSError("the disk is full")

    results, summary = results_of(client, work, range(4), items_per_task=4)
    assert (set(results), [failure.item for failure in summary.failures]) == ({0, 2, 3}, [1])


def test_an_error_that_cannot_be_pickled_still_arrives(client):
    def work(acc, items):
        raise LookupError("no luck", threading.Lock())

    [failure] = cluster.run(client, Square, work, ["a"]).failures
    assert "LookupError('no luck'" in str(failure.error)


class Watched(Square):
    made = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.busy = threading.Lock()
        self.closed = False
        self.tasks = 0
        self.made.append(self)

    def close(self):
        super().close()
        self.closed = True


def test_a_worker_has_one_accelerator_for_one_task_at_a_time_until_the_end(client, monkeypatch):
    # By name, so that the workers see this very class.
    monkeypatch.setattr(vpp, "watched", Watched, raising=False)
    monkeypatch.setattr(Watched, "made", [])

    def work(acc, numbers):
        assert acc.busy.acquire(blocking=False)
        time.sleep(0.01)
        acc.tasks += 1
        acc.busy.release()

    summary = cluster.run(client, lambda: vpp.watched(), work, range(20), items_per_task=1)
    assert summary.done == sum(acc.tasks for acc in Watched.made) == 20
    assert [acc.closed for acc in Watched.made] == [True, True]


def test_quick_items_share_tasks_and_are_taken_lazily(client):
    items = iter(range(40_000))
    ahead, sizes = [], set()

    def note(outcome):
        ahead.append(40_000 - operator.length_hint(items) - len(ahead))
        sizes.add(outcome.result)

    def task_size(acc, items):
        return [len(items)] * len(items)

    assert cluster.run(client, Square, task_size, items, on_outcome=note).done == 40_000
    assert max(sizes) == 1024
    assert max(ahead) <= 2 * 4 * 1024 + 1


def test_a_few_items_are_spread_over_the_workers(client):
    def where(acc, items):
        time.sleep(0.05)
        return [distributed.get_worker().address] * len(items)

    results, _ = results_of(client, where, range(4))
    assert len(set(results.values())) == 2


def test_what_is_finished_can_be_skipped(client):
    results, summary = results_of(client, Square.map, range(10), skip=lambda n: n < 7)
    assert (results, summary.skipped) == ({7: 49, 8: 64, 9: 81}, 7)


def test_paths_are_made_absolute_and_other_items_arrive_as_they_are(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("out")
    items = [(Path("a"), "b"), (len, "not a call")]
    results, _ = results_of(client, lambda acc, items: [(i, folder) for i in items], items)
    assert results == {
        items[0]: ((tmp_path / "a", "b"), tmp_path / "out"),
        items[1]: (items[1], tmp_path / "out"),
    }


def test_arrays_may_be_items(client):
    class Total(vpp.VPP_ACC):
        def kernel(self, x):
            return x.sum()

    totals = []
    arrays = (np.arange(n) for n in range(5))
    cluster.run(client, Total, Total.map, arrays, on_outcome=lambda o: totals.append(o.result))
    assert sorted(totals) == [0, 0, 1, 3, 6]


def test_an_accelerator_that_fails_to_start_is_tried_again(client, tmp_path):
    def second_time_lucky():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise vpp.OutOfMemory("not yet")
        return Square()

    assert results_of(client, Square.map, [3], second_time_lucky)[0] == {3: 9}


@pytest.mark.parametrize(
    ("accelerator", "work", "error", "message"),
    [
        (lambda: Square("abacus"), Square.map, ValueError, "no device 'abacus'"),
        (Square, lambda acc, items: [], vpp.UsageError, "too few"),
        (Square, lambda acc, items: itertools.count(), vpp.UsageError, "too many"),
        (Square, lambda acc, items: [threading.Lock()], TypeError, "pickle"),
    ],
)
def test_what_is_no_items_fault_ends_the_run(client, accelerator, work, error, message):
    with pytest.raises(error, match=message):
        cluster.run(client, accelerator, work, [1])


def test_a_lost_gpu_on_a_worker_that_nobody_can_restart_ends_the_run(client):
    def lost():
        raise vpp.DeviceError("cuda:0 has lost its context. A new process is needed.")

    with pytest.raises(vpp.DeviceError, match="no nanny"):
        cluster.run(client, lost, Square.map, [1])


def test_an_interrupt_stops_the_workers(client, tmp_path):
    def work(acc, numbers):
        for number in numbers:
            if number >= 1000:
                (tmp_path / str(number)).touch()
                time.sleep(PATIENCE_S / 1000)
            yield number

    def interrupt(outcome):
        wait_until(lambda: any(tmp_path.iterdir()))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cluster.run(client, Square, work, range(2000), on_outcome=interrupt, items_per_task=1000)
    assert cluster.run(client, Square, Square.map, range(8)).done == 8
    assert len(list(tmp_path.iterdir())) < 500


def test_bad_arguments(client):
    with pytest.raises(TypeError, match="one string"):
        cluster.run(client, Square, Square.map, "a.bin")
    with pytest.raises(ValueError, match="items_per_task"):
        cluster.run(client, Square, Square.map, [1], items_per_task=0)

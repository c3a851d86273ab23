"""State that goes from one batch to the next: `SEQUENTIAL` and `reset_states`."""

import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, filled, numbers, pools, run

BATCHES = [numbers(3, start) for start in range(40)]
TOTALS = np.cumsum(BATCHES, axis=0).tolist()


class RunningSum(vpp.VPP_ACC):
    SEQUENTIAL = True

    def setup(self):
        return self.xp.zeros(3, np.int32)

    def kernel(self, batch, out=None):
        time.sleep(0.0002)  # lets a second unit, if there were one, take the next job
        self.state += batch
        if out is None:
            return self.state
        out[...] = self.state
        return None


def test_a_running_sum_is_right_by_map_and_by_submit(device):
    with RunningSum(device) as acc:
        assert [total.tolist() for total in acc.map(BATCHES)] == TOTALS
        acc.reset_states()
        futures = [acc.submit(batch) for batch in BATCHES]
        assert [future.result().tolist() for future in futures] == TOTALS
        assert [state.tolist() for state in acc.states()] == TOTALS[-1:]


def test_jobs_keep_their_order_when_a_later_input_is_ready_first(device, tmp_path):
    (path := tmp_path / "ones").write_bytes(np.ones(1 << 20, np.int32).tobytes())
    with RunningSum(device) as acc:
        src, dst = pools(acc)

        def send(index):
            batch = filled(acc, src, [5, 5, 5]) if index % 2 else acc.file_buf(src, path)[:3]
            acc.compute(batch, acc.alloc_buf(dst, 3))

        assert run(acc, range(6), send, lambda: acc.get_buf(dst)[0]) == [1, 6, 7, 12, 13, 18]


def test_later_batches_are_sent_while_a_job_runs(device):
    third_is_sent = threading.Event()

    class Waiting(RunningSum):
        def kernel(self, batch):
            return third_is_sent.wait(PATIENCE_S)

    def source():
        yield from BATCHES[:3]
        third_is_sent.set()

    with Waiting(device) as acc:
        assert list(acc.map(source())) == [True] * 3


def test_several_units_or_devices_are_refused(monkeypatch):
    class WithUnits(RunningSum):
        NCU = 2

    monkeypatch.setenv("VPPACC_DEVICE", "emu:0,emu:1")
    for make in (
        lambda: RunningSum("cpu", ncu=2),
        lambda: RunningSum(["cpu", "emu"], ncu=1),
        lambda: WithUnits("cpu"),
        RunningSum,
    ):
        with pytest.raises(ValueError, match=r"is SEQUENTIAL.* on 2 (compute units|devices)"):
            make()
    with WithUnits("cpu", ncu=1) as acc:
        assert acc.states()[0].tolist() == [0, 0, 0]


def test_a_reset_waits_for_the_calls_and_sets_every_unit_up_anew(device):
    class Counting(RunningSum):
        SEQUENTIAL = False

    with Counting(device, ncu=3) as acc:
        acc.reset_states()  # before any unit has a state
        before = acc.states()
        futures = [acc.submit(batch) for batch in BATCHES]
        acc.reset_states()
        assert all(future.done() for future in futures)
        assert [state.tolist() for state in acc.states()] == [[0, 0, 0]] * 3
        assert np.sum([state.tolist() for state in before], 0).tolist() == TOTALS[-1]


def test_a_reset_is_refused_in_a_run_in_a_kernel_and_after_close():
    class Resetting(vpp.VPP_ACC):
        def kernel(self):
            self.reset_states()

    with Resetting() as acc:
        with pytest.raises(vpp.UsageError, match="wait for itself"):
            acc.submit().result()
        acc.send_each([], print)
        with pytest.raises(vpp.UsageError, match="Join the run"):
            acc.reset_states()
        acc.receive_all()
    with pytest.raises(vpp.UsageError, match="closed"):
        acc.reset_states()


def test_a_reset_takes_no_state_from_another_threads_job():
    with RunningSum() as acc:
        totals = []
        other = threading.Thread(target=lambda: totals.extend(acc.map([numbers(3, 1)] * 200)))
        other.start()
        while other.is_alive():
            acc.reset_states()
    assert len(totals) == 200


def test_the_property_check_gives_a_sequential_class_one_unit():
    testing = pytest.importorskip("vppacc.testing")

    class Stateless(RunningSum):
        def kernel(self, batch):
            return len(self.devices), batch

    testing.check(Stateless, lambda x: (1, x), testing.batches(), devices="cpu", max_examples=3)

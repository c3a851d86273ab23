"""Any fault at any point, mixed with cancels, timeouts, new runs and `close`."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import vppacc as vpp
from tests import faults
from tests.faults import Copier, Planted, Schedule, Trial

INDEX = st.integers(0, 7)
SCHEDULES = st.builds(
    Schedule,
    sizes=st.lists(st.sampled_from(faults.SIZES), max_size=7).map(tuple),
    faults=st.frozensets(
        st.tuples(st.sampled_from(faults.BODY_SITES + faults.SYSTEM_SITES), INDEX), max_size=3
    ),
    cancel_at=st.none() | st.none() | st.tuples(st.sampled_from(faults.BODY_SITES), INDEX),
    cancel_from_outside=st.sampled_from([False, False, False, True]),
    time_out_first=st.booleans(),
    in_order=st.booleans(),
    jobs=st.integers(1, 2),
    custom_sync=st.booleans(),
    mode=st.sampled_from([vpp.h2c, vpp.p2p]),
)
SHAPES = st.fixed_dictionaries(
    {
        "ncu": st.integers(1, 3),
        "depth": st.integers(1, 5),
        "memory_limit": st.sampled_from([None, 150_000]),
    }
)


class Faults(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = vpp.get_device(device)
        self.folder = tempfile.TemporaryDirectory()
        self.threads = faults.our_threads()
        self.memory = faults.bytes_in_use([self.device])
        self.acc = None

    @initialize(shape=SHAPES)
    def open(self, shape):
        self.acc = Copier(self.device, **shape)

    @rule(schedule=SCHEDULES)
    def run(self, schedule):
        Trial(self.acc, schedule, Path(self.folder.name)).run_and_check()

    @rule(
        shape=SHAPES, sizes=st.lists(st.sampled_from(faults.SIZES), max_size=5), fail=st.booleans()
    )
    def close_in_mid_run(self, shape, sizes, fail):
        trial = Trial(self.acc, Schedule(tuple(sizes)), Path(self.folder.name))
        self.acc.send_each(range(len(sizes)), trial.send)
        self.acc.receive_all(trial.receive)
        if fail:
            with pytest.raises(Planted), self.acc:
                raise Planted
        else:
            self.acc.close()
            assert trial.received == list(range(len(sizes)))
        trial.check_file()
        self.check_nothing_is_left()
        self.open(shape)

    def check_nothing_is_left(self):
        assert faults.our_threads() <= self.threads
        assert faults.bytes_in_use([self.device]) <= self.memory

    def teardown(self):
        if self.acc:
            self.acc.close()
        self.folder.cleanup()
        self.check_nothing_is_left()


def test_any_fault_gives_its_exception_a_prefix_and_no_leak(device):
    examples = 8 if device == "cuda" else 25
    run_state_machine_as_test(
        lambda: Faults(device), settings=settings(max_examples=examples, stateful_step_count=10)
    )


@pytest.mark.parametrize("site", faults.BODY_SITES + faults.SYSTEM_SITES)
def test_each_site_fails_at_each_point_and_the_next_run_is_whole(device, site, tmp_path):
    sizes = (300, 70_000, 0, 5000)
    with Copier(device, ncu=2, depth=3) as acc:
        for index in range(4):
            Trial(acc, Schedule(sizes, frozenset({(site, index)})), tmp_path).run_and_check()
        trial = Trial(acc, Schedule(sizes), tmp_path)
        trial.run_and_check()
    assert trial.received == [0, 1, 2, 3]

"""Ctrl-C at every point where Python could deliver it, in the calls that work on their caller."""

import itertools
import sys

import numpy as np
import pytest

from tests import faults
from tests.runtime.kit import Caller, copy, identity, pools

INTERRUPTED = ("vppacc/_runtime/", "vppacc/_backends/emu.py")


class Interrupter:
    """Signal handlers run when a function starts, and when a built-in one has returned."""

    def __init__(self, nth):
        self.points = itertools.count(-nth)

    def __call__(self, frame, event, _):
        is_ours = any(part in frame.f_code.co_filename for part in INTERRUPTED)
        if is_ours and event in ("call", "c_return") and not next(self.points):
            raise KeyboardInterrupt


def submitting(acc):
    acc.submit(identity, 0).result()
    return lambda: acc.submit(identity, np.zeros(3)).result()


def mapping(acc):
    results = acc.map(itertools.repeat(identity), itertools.repeat(np.zeros(3)))
    next(results)
    return lambda: next(results)


def receiving(acc):
    src, dst = pools(acc)
    acc.send_while(lambda: bool(acc.compute(copy, acc.alloc_buf(src, 3), acc.alloc_buf(dst, 3))))
    return lambda: acc.receive_one_in_order(lambda: acc.get_buf(dst))


@pytest.mark.parametrize("spec", ["cpu", "emu"])
@pytest.mark.parametrize("prepare", [submitting, mapping, receiving])
def test_an_interrupt_at_any_point_leaves_the_with_block(spec, prepare):
    before = faults.our_threads()
    for nth in itertools.count():
        try:
            with Caller(spec, ncu=1, depth=2) as acc:
                step = prepare(acc)
                sys.setprofile(Interrupter(nth))
                try:
                    step()
                finally:
                    sys.setprofile(None)
                acc.cancel()
        except KeyboardInterrupt:
            assert faults.our_threads() <= before
        else:
            break
    assert nth > 15


def test_submit_works_on_after_an_interrupt_at_any_point(device):
    with Caller(device, ncu=1, depth=1, memory_limit=24) as acc:
        step = submitting(acc)
        for nth in range(150):
            sys.setprofile(Interrupter(nth))
            try:
                step()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert acc.submit(identity, np.full(3, nth)).result().tolist() == [nth] * 3


def test_dropping_a_result_runs_no_python_that_could_swallow_an_interrupt(device):
    functions = []
    with Caller(device) as acc:
        result = acc.submit(identity, np.zeros(100_000)).result()
    sys.setprofile(lambda frame, event, _: event == "call" and functions.append(frame.f_code))
    del result
    sys.setprofile(None)
    assert not functions

"""Results that store themselves."""

import itertools
import json
import threading
import time

import numpy as np
import pytest

import vppacc as vpp
from tests import faults
from tests.runtime.kit import GLANCE_S, PATIENCE_S, Caller, identity, numbers, run_once


class Keep(vpp.Storable):
    def __init__(self, on_store=int, on_pack=identity, nbytes=None):
        self.on_store, self.on_pack, self.nbytes = on_store, on_pack, nbytes
        self.stored = []

    def pack(self, result, acc):
        assert acc.stream  # which only a unit has
        return self.on_pack(result)

    def store(self, data):
        self.on_store()
        self.stored.append(data)
        return threading.current_thread().name


def failing(*_):
    raise OSError("the disk is full")


def test_it_packs_on_the_device_and_stores_on_a_writers_thread(acc):
    def pack(result):
        assert type(result) is acc.xp.ndarray
        return {"head": result[:2], "count": len(result)}

    keep = Keep(on_pack=pack)
    assert "writer" in acc.submit(keep, identity, numbers(1000)).result()
    [data] = keep.stored
    assert (type(data["head"]), data["head"].tolist(), data["count"]) == (np.ndarray, [0, 1], 1000)
    assert acc.stats().bytes_to_host == (0 if acc.device.unified_memory else 8)


def test_stores_keep_the_order_of_their_calls(device):
    later_has_run, keep = threading.Event(), Keep()
    kernels = [lambda: later_has_run.wait(PATIENCE_S) and 0, lambda: later_has_run.set() or 1]
    with Caller(device, ncu=2) as acc:
        list(acc.map(kernels, itertools.repeat(keep)))
    assert keep.stored == [0, 1]


class OnHost(Keep):
    def __init__(self, on_host, **options):
        super().__init__(**options)
        self.pack_on_host_with = on_host

    def pack_on_host(self, data):
        return self.pack_on_host_with(data)


def test_calls_pack_on_the_host_at_once_and_are_still_stored_in_order(acc):
    if vpp.get_device("cpu").processors < 2:
        pytest.skip("needs two cores")
    later_is_packed = threading.Event()

    def pack(data):
        assert later_is_packed.wait(PATIENCE_S) if len(data) == 100 else not later_is_packed.set()
        return data[: len(data) // 10].copy()

    keep = OnHost(pack)
    list(acc.map([identity] * 2, [numbers(100), numbers(200)], [keep] * 2))
    assert [*map(len, keep.stored)] == [10, 20] and acc.stats().bytes_written == 120


def test_a_failure_there_ends_only_its_own_call(acc):
    keeps = OnHost(failing), OnHost(identity)
    first, second = (acc.submit(identity, numbers(10), keep) for keep in keeps)
    with pytest.raises(OSError, match="disk is full"):
        first.result()
    assert second.result() and [len(keep.stored) for keep in keeps] == [0, 1]


def test_it_shows_in_the_stats_and_in_a_trace(acc, tmp_path):
    with vpp.trace(tmp_path / "trace.json"):
        list(acc.map([identity] * 4, [numbers(1000)] * 4, [Keep(lambda: time.sleep(0.01))] * 4))
    stats = acc.stats()
    assert stats.bytes_written == 16_000 and stats.stages["write"].seconds >= 0.04
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["name"].startswith("write") for event in events) == 4


@pytest.mark.parametrize(("nbytes", "at_once"), [(4000, 2), (None, 1)])
def test_results_that_wait_to_be_stored_count_against_the_limit(device, nbytes, at_once):
    ran, may_store = threading.Semaphore(0), threading.Event()
    keep = Keep(lambda: may_store.wait(PATIENCE_S), nbytes=nbytes)
    with Caller(device, memory_limit=10_000, depth=8) as acc:
        futures = [acc.submit(lambda: ran.release() or numbers(1000), keep) for _ in range(6)]
        assert all(ran.acquire(timeout=PATIENCE_S) for _ in range(at_once))
        assert not ran.acquire(timeout=GLANCE_S) and not futures[0].done()
        may_store.set()
    assert len(keep.stored) == 6 and acc.stats().peak_bytes == 4000 * at_once


@pytest.mark.parametrize("nbytes", [None, 10, 10_004])
def test_a_result_that_can_never_fit_is_refused(device, nbytes):
    keep = Keep(nbytes=nbytes)
    with Caller(device, memory_limit=10_000) as acc:
        with pytest.raises(vpp.OutOfMemory, match="10,004 more bytes"):
            acc.submit(numbers, 2501, keep).result()
        assert acc.submit(len, numbers(2500)).result() == 2500
    assert not keep.stored


@pytest.mark.parametrize("step", ["kernel", "on_pack", "on_store"])
def test_a_failure_touches_only_its_own_call(device, step):
    before, keep = faults.our_threads(), Keep()
    with Caller(device) as acc:
        bad = (failing, keep) if step == "kernel" else (int, Keep(**{step: failing}))
        futures = [acc.submit(int, "1", keep), acc.submit(*bad), acc.submit(int, "3", keep)]
    assert [type(future.exception()) for future in futures] == [type(None), OSError, type(None)]
    assert keep.stored == [1, 3] and faults.our_threads() <= before


def test_a_cancelled_call_stores_nothing(device):
    may_end, keep = threading.Event(), Keep()
    with Caller(device, ncu=1, depth=3) as acc:
        acc.submit(may_end.wait, PATIENCE_S, keep)
        futures = [acc.submit(int, n, keep) for n in range(5)]
        time.sleep(GLANCE_S)  # some are then in line, and the others wait for a place
        assert all(future.cancel() for future in futures[:4])
        may_end.set()
    assert keep.stored == [True, 4]


@pytest.mark.parametrize("how", ["map", "submit"])
def test_nor_does_one_whose_accelerator_is_left_by_an_error(device, how):
    ran, keep = threading.Semaphore(0), Keep(lambda: time.sleep(10 * GLANCE_S))
    with pytest.raises(KeyError), Caller(device, depth=6) as acc:
        calls = [ran.release] * 6, [keep] * 6
        taken = acc.map(*calls) if how == "map" else map(acc.submit, *calls)
        assert next(taken) if how == "map" else list(taken)
        assert all(ran.acquire(timeout=PATIENCE_S) for _ in range(6))
        raise KeyError
    assert len(keep.stored) < 6


def test_bytes_count_as_arrays_do(acc):
    acc.submit(lambda: [bytes(100), bytearray(20), numbers(1)], Keep()).result()
    assert acc.stats().bytes_written == 124


def test_in_any_other_place_it_is_refused(acc):
    keep = Keep()
    for call in [
        lambda: acc.submit(int, keep, keep),
        lambda: acc.submit(int, [keep]),
        lambda: acc.submit(int, out=keep),
        lambda: acc.submit(Keep).result(),
        lambda: run_once(acc, lambda: acc.compute(int, keep)),
    ]:
        with pytest.raises(TypeError, match="Storable"):
            call()

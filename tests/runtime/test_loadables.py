"""Arguments that load themselves."""

import dataclasses
import itertools
import json
import threading

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, Caller, copy, identity, numbers, pools, run


@dataclasses.dataclass
class Ramp(vpp.Loadable):
    count: int
    start: int = 0
    on_load: object = int
    on_unpack: object = int
    unpacked_nbytes: int = 0

    @property
    def nbytes(self):
        return 4 * self.count

    def load(self, memory):
        self.on_load()
        memory.view(np.int32)[:] = numbers(self.count, self.start)
        return self.nbytes  # as `readinto` would

    def unpack(self, data, acc):
        self.on_unpack()
        assert isinstance(data, acc.xp.ndarray)
        return data.view(np.int32)


class Text(vpp.Loadable):
    def __init__(self, text):
        self.text, self.nbytes = text, len(text)

    def load(self, memory):
        assert memory.ctypes.data % 256 == 0 or not self.text
        memory.data[:] = self.text


def failing():
    raise OSError("the disk is gone")


@pytest.mark.parametrize("count", [0, 3, 300_000])
def test_it_is_an_argument_of_every_form(acc, count):
    expected = numbers(count, 5).tolist()
    ramp = Ramp(count, 5)
    assert acc.submit(identity, ramp).result().tolist() == expected
    nested = next(acc.map([identity], value={"a": [numbers(2), ramp, Text(b"ab")]}))
    assert [x.tolist() for x in nested["a"]] == [[0, 1], expected, [97, 98]]
    [(fetched,)] = vpp.prefetch([(ramp,)], acc.device)
    assert (type(fetched), fetched.tolist()) == (acc.xp.ndarray, expected)
    [dst] = pools(acc, vpp.output)

    def send(_):
        acc.compute(copy, ramp, acc.alloc_buf(dst, count))
        acc.compute(len, ramp)

    assert run(acc, range(3), send, lambda: acc.get_buf(dst).tolist()) == [expected] * 3


def test_loads_run_at_once_on_readers_and_unpacking_on_the_jobs_stream(acc):
    together, loaders, streams = threading.Barrier(3), set(), []

    def on_load():
        loaders.add(threading.current_thread().name)
        together.wait(PATIENCE_S)

    ramps = [Ramp(2, n, on_load, lambda: streams.append(acc.stream)) for n in range(3)]
    assert [x[0] for x in acc.map(itertools.repeat(identity), ramps)] == [0, 1, 2]
    assert len(streams) == 3 and all("reader" in name for name in loaders)


def test_it_shows_in_the_stats_and_in_a_trace(acc, tmp_path):
    with vpp.trace(tmp_path / "trace.json"):
        list(acc.map(itertools.repeat(len), [Ramp(1000)] * 4))
    stats = acc.stats()
    assert stats.bytes_read == 16_000
    assert stats.bytes_to_device == (0 if acc.device.unified_memory else 16_000)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["name"].startswith("read") for event in events) == 4


def test_it_counts_against_the_memory_limit(device):
    with Caller(device, memory_limit=10_000, depth=8) as acc:
        ramps = [Ramp(500, unpacked_nbytes=2500)] * 20
        assert list(acc.map(itertools.repeat(len), ramps)) == [500] * 20
        assert 4500 <= acc.stats().peak_bytes <= 9000
        for too_large in (Ramp(2501, 0, failing), Ramp(1, 0, failing, unpacked_nbytes=10_000)):
            with pytest.raises(vpp.OutOfMemory, match="memory_limit"):
                acc.submit(len, too_large).result()
            with pytest.raises(vpp.OutOfMemory, match="memory_limit"):
                run(acc, [too_large], lambda ramp: acc.compute(len, ramp))


def test_what_it_unpacks_counts_only_for_as_many_as_run_at_once(device):
    last_is_loading = threading.Event()
    ramps = [Ramp(25, unpacked_nbytes=nbytes) for nbytes in (1000, 3000, 1000, 2000)]
    ramps.append(Ramp(25, 0, last_is_loading.set, unpacked_nbytes=1000))
    with Caller(device, ncu=2, depth=8, memory_limit=5500) as acc:
        futures = [acc.submit(lambda _: last_is_loading.wait(PATIENCE_S), ramp) for ramp in ramps]
        assert all(future.result() for future in futures)
    assert acc.stats().peak_bytes == 5 * 100 + 3000 + 2000


def test_it_learns_where_it_goes_before_its_size_is_read(device):
    class Fitting(Ramp):
        def note_destination(self, devices, memory_limit):
            seen.append(list(devices))
            self.count = (memory_limit or 40) // 8

    for limit, count in (None, 5), (800, 100):
        seen = []
        with Caller(device, memory_limit=limit) as acc:
            assert acc.submit(len, Fitting(0)).result() == count
            assert seen == [acc.devices]


@dataclasses.dataclass
class Cache:
    nbytes: int

    def give_way(self):
        self.nbytes = 0


class Dropping(vpp.Storable):
    def store(self, data):
        return len(data)


def sharing(cache, count=250):
    ramp = Ramp(count)
    ramp.shared_cache = cache
    return ramp


def test_a_shared_cache_counts_once_and_while_it_is_alive(device):
    with Caller(device, memory_limit=10_000, depth=8) as acc:
        for _ in range(2):
            cache = Cache(8500)
            assert list(acc.map([len] * 20, [sharing(cache)] * 20)) == [250] * 20
            assert (cache.nbytes, acc.stats().peak_bytes) == (8500, 9500)
            cache.give_way = failing
            del cache


NEEDS = {
    "its own call": lambda acc, cache: acc.submit(len, sharing(cache, 1000)).result(),
    "another call": lambda acc, _: acc.submit(len, numbers(1000)).result(),
    "a result": lambda acc, _: acc.submit(lambda: acc.xp.ones(1000, "i4"), Dropping()).result(),
    "a table": lambda acc, _: len(acc.resident_buf(numbers(1000))),
    "another cache": lambda acc, _: acc.submit(len, sharing(Cache(5000), 1000)).result(),
}


@pytest.mark.parametrize("need", NEEDS)
def test_a_shared_cache_gives_way_to_what_would_not_fit(device, need):
    with Caller(device, memory_limit=10_000) as acc:
        acc.submit(len, sharing(cache := Cache(8000))).result()
        assert cache.nbytes == 8000
        assert NEEDS[need](acc, cache) == 1000
        assert (cache.nbytes, acc.stats().peak_bytes) == (0, 9000)


def test_a_shared_cache_that_does_not_fit_beside_its_call_gives_way_at_once(device):
    with Caller(device, memory_limit=10_000) as acc:
        assert acc.submit(len, sharing(cache := Cache(9001))).result() == 250
        assert (cache.nbytes, acc.stats().peak_bytes) == (0, 1000)


def test_its_advice_ends_the_refusal():
    ramp = Ramp(2501)
    ramp.out_of_memory_advice = "Take a shorter ramp."
    with Caller(memory_limit=10_000) as acc, pytest.raises(vpp.OutOfMemory, match=r"ramp\.$"):
        acc.submit(len, ramp).result()


def test_each_call_may_get_one_of_its_own(acc):
    class Growing(Ramp):
        def for_one_call(self):
            self.count += 1
            return Ramp(self.count)

    growing, jobs = Growing(0), []
    assert list(acc.map([len] * 2, [growing] * 2)) == [1, 2]
    run(acc, [growing] * 2, lambda ramp: jobs.append(acc.compute(len, ramp)))
    assert [job.result() for job in jobs] == [3, 4]


@pytest.mark.parametrize(("step", "stage"), [("on_load", "read"), ("on_unpack", "kernel")])
def test_it_fails_as_any_stage_does(acc, step, stage):
    ramps = [Ramp(2), Ramp(2, **{step: failing}), Ramp(2)]
    futures = [acc.submit(len, ramp) for ramp in ramps]
    assert [type(future.exception()) for future in futures] == [type(None), OSError, type(None)]
    fetched = vpp.prefetch(ramps, acc.device)
    assert len(next(fetched)) == 2
    with pytest.raises(OSError, match="disk is gone"):
        next(fetched)
    received = []
    acc.send_each(ramps, lambda ramp: acc.compute(len, ramp))
    acc.receive_all(lambda: received.append(True))
    with pytest.raises(OSError, match=f"in the {stage} stage of iteration 1"):
        acc.join()
    assert received == [True]


@pytest.mark.parametrize(("count", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_size_is_refused_at_the_call(count, error):
    with Caller() as acc, pytest.raises(error, match=r"Ramp\.nbytes"):
        acc.submit(len, Ramp(count))


def test_an_object_that_only_looks_like_one_arrives_as_itself():
    class Lookalike:
        nbytes, load = 4, failing

    with Caller() as acc:
        assert type(acc.submit(identity, Lookalike()).result()) is Lookalike


def test_it_is_loaded_into_pinned_memory_and_not_copied_on_the_host(gpu):
    with Caller("cuda") as acc, gpu.record() as log:
        array = acc.submit(vpp.on_device, Ramp(100_000)).result()
    assert [op.kind for op in log.operations if op.nbytes] == ["upload", "device copy"]
    assert not log.pageable_copies and array[-1] == 99_999

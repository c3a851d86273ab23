"""One accelerator on two devices: emulated ones, GPUs, and one of each kind."""

import string
import threading
import time
from collections import Counter

import numpy as np
import pytest

import vppacc as vpp
from tests import faults
from tests.runtime.kit import PATIENCE_S
from tests.support import ROOT, run_python


@pytest.fixture(params=["emu:0,emu:1", "cuda:0,cuda:1", "cpu,cuda:0", "cuda:0,emu:0", "emu:0,cpu"])
def pair(request):
    names = request.param.split(",")
    gpus = {device.name for device in vpp.devices() if device.kind == "cuda"}
    if missing := {name for name in names if name.startswith("cuda")} - gpus:
        pytest.skip(f"needs {', '.join(missing)}")
    return names


def through_a_run(acc, arrays, *extra):
    """What the kernel returns for each array, by the full form."""
    pool = acc.create_bufpool(vpp.input, dtype=np.int32)
    results = []
    acc.send_each(arrays, lambda x: acc.set_handle(acc.compute(acc.user_buf(pool, x), *extra)))
    acc.receive_all(lambda: results.append(acc.get_handle().result()))
    acc.join()
    return results


def through_map(acc, arrays, *extra):
    return list(acc.map(arrays, *([each] * len(arrays) for each in extra)))


@pytest.fixture(params=[through_a_run, through_map])
def through(request):
    return request.param


def numbered(count, size=64):
    return [np.full(size, number, np.int32) for number in range(count)]


class Add(vpp.VPP_ACC):
    def kernel(self, x, addend=1):
        if self.device.kind == "cuda":
            assert x.device.id == self.xp.cuda.Device().id == self.device.index
        assert isinstance(x, self.xp.ndarray)
        return self.device.name, x + addend


def test_results_keep_their_order_although_one_device_lags(pair, through):
    class Lagging(Add):
        def kernel(self, x):
            time.sleep(0.003 * (self.device is self.devices[0]))
            return super().kernel(x)

    arrays = numbered(30)
    with Lagging(pair) as acc:
        names, results = zip(*through(acc, arrays), strict=True)
    assert set(names) == set(pair)
    np.testing.assert_array_equal(results, np.add(arrays, 1))


def test_devices_work_at_the_same_time(pair, through):
    both = threading.Barrier(2, timeout=PATIENCE_S)

    class Meeting(Add):
        def kernel(self, x):
            both.wait()
            return super().kernel(x)

    with Meeting(pair, ncu=1) as acc:
        assert [name for name, _ in through(acc, numbered(2))] == pair


class Stuck(vpp.VPP_ACC):
    """Its first device finishes nothing until `free` is set."""

    def __init__(self, devices):
        super().__init__(devices, ncu=1)
        self.free = threading.Event()

    def kernel(self):
        if self.device is self.devices[0]:
            assert self.free.wait(PATIENCE_S)
        return self.device.name


def test_iterations_go_to_the_least_busy_device(pair):
    jobs = []

    def send(number):
        jobs.append(acc.compute())
        if number:
            jobs[-1].result(PATIENCE_S)
            while faults.threads_asleep_in("end"):  # a job gives its result just before it ends
                pass
        if number == 10:
            acc.free.set()

    with Stuck(pair) as acc:
        acc.send_each(range(11), send)
        acc.receive_all_asap()
    assert [job.result() for job in jobs] == [pair[0]] + [pair[1]] * 10


def test_calls_go_to_the_least_busy_device(pair):
    with Stuck(pair) as acc:
        stuck = acc.submit()
        others = [acc.submit().result(PATIENCE_S) for _ in range(10)]
        acc.free.set()
    assert [stuck.result(), *others] == [pair[0]] + [pair[1]] * 10


def test_the_jobs_of_an_iteration_share_a_device(pair):
    def send(x):
        buffer = acc.user_buf(pool, x)
        jobs.append([acc.compute(buffer) for _ in range(3)])

    jobs = []
    with Add(pair) as acc:
        pool = acc.create_bufpool(vpp.input, dtype=np.int32)
        acc.send_each(numbered(8), send)
        acc.receive_all()
    assert [len({job.result()[0] for job in group}) for group in jobs] == [1] * 8


def test_each_unit_has_its_state_on_its_own_device(pair, through):
    class Total(vpp.VPP_ACC):
        def setup(self):
            return self.device.name, self.xp.zeros(64, np.int32)

        def kernel(self, x):
            name, total = self.state
            assert name == self.device.name
            total += x

    with Total(pair, ncu=2) as acc:
        through(acc, numbered(20))
        names, totals = zip(*acc.states(), strict=True)
    assert names == (pair[0], pair[0], pair[1], pair[1])
    assert np.sum([total.tolist() for total in totals], axis=0).tolist() == [sum(range(20))] * 64


def test_a_resident_buffer_is_uploaded_once_to_each_device(pair, through):
    table, arrays = np.arange(64, dtype=np.int32), numbered(12)
    with Add(pair) as acc:
        resident = acc.resident_buf(table)
        copies = sum(not device.unified_memory for device in acc.devices)
        assert acc.stats().bytes_to_device == copies * table.nbytes
        names, results = zip(*through(acc, arrays, resident), strict=True)
        assert acc.stats().bytes_to_device == sum(name != "cpu" for name in names) * table.nbytes
    assert set(names) == set(pair)
    np.testing.assert_array_equal(results, np.add(arrays, table))


def test_memory_limit_holds_for_each_device_not_for_their_sum(pair, through):
    both = threading.Barrier(2, timeout=PATIENCE_S)
    arrays = numbered(10)

    class Meeting(Add):
        def kernel(self, x, first):
            if next(first, False):
                both.wait()
            return super().kernel(x)

    with Meeting(pair, memory_limit=arrays[0].nbytes) as acc:
        assert len(through(acc, arrays, iter([True, True]))) == 10
        assert acc.stats().peak_bytes == arrays[0].nbytes
        with pytest.raises(vpp.OutOfMemory, match="memory_limit"):
            through(acc, numbered(1, size=65), iter([]))


def test_a_resident_buffer_counts_against_the_limit_of_each_device(pair):
    with Add(pair, memory_limit=256) as acc:
        acc.resident_buf(np.zeros(256, np.uint8))
        for _ in pair:
            with pytest.raises(vpp.OutOfMemory, match="resident buffers 256"):
                through_a_run(acc, numbered(1))


def test_files_are_appended_in_send_order(pair, tmp_path):
    class Copy(vpp.VPP_ACC):
        def kernel(self, src, dst):
            dst[...] = src

    def send(offset):
        src = acc.file_buf(inputs, source, 1000, offset)
        dst = acc.alloc_buf(outputs, 1000)
        acc.custom_sync_outputs(lambda: acc.sync_output_to_file(dst, target, append=True))
        acc.compute(src, dst)

    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(np.random.default_rng(0).bytes(20_000))
    with Copy(pair) as acc:
        inputs, outputs = (acc.create_bufpool(way, vpp.h2c) for way in (vpp.input, vpp.output))
        acc.send_each(range(0, 20_000, 1000), send)
        acc.receive_all()
    assert target.read_bytes() == source.read_bytes()


def test_a_failure_on_one_device_ends_the_run_and_the_next_one_works(pair, through):
    class Picky(Add):
        broken = True

        def kernel(self, x):
            if self.broken and self.device is self.devices[1]:
                raise KeyError("second")
            return super().kernel(x)

    with Picky(pair) as acc:
        with pytest.raises(KeyError, match="second"):
            through(acc, numbered(20))
        acc.broken = False
        assert [result[0] for _, result in through(acc, numbered(20))] == list(range(1, 21))


def test_a_device_array_draws_its_call_to_its_own_gpu(gpu):
    import cupy

    with cupy.cuda.Device(1):
        x = cupy.ones(64, np.int32)
    with Add("cuda:all") as acc:
        assert [device.name for device in acc.devices] == ["cuda:0", "cuda:1"]
        assert [name for name, _ in acc.map([x] * 4)] == ["cuda:1"] * 4


def test_the_environment_may_name_several_devices(monkeypatch):
    monkeypatch.setenv("VPPACC_DEVICE", "emu:0, emu:1")
    with Add() as acc:
        assert [device.name for device in acc.devices] == ["emu:0", "emu:1"]


@pytest.mark.parametrize(("spec", "why"), [([], "empty"), (["emu", "emu:0"], "twice")])
def test_a_bad_list_is_refused(spec, why):
    with pytest.raises(ValueError, match=why):
        Add(spec)


@pytest.mark.parametrize("spec", ["emu:0,emu:1", "cuda:all"])
def test_the_example_counts_letters(spec, tmp_path):
    if spec == "cuda:all":
        pytest.importorskip("cupy")
    texts = ["", *(f"Sphinx of black quartz, judge my vow {n}\n" * n for n in range(1, 6))]
    for number, text in enumerate(texts):
        (tmp_path / str(number)).write_text(text)
    done = run_python(ROOT / "examples/multi_card.py", "--device", spec, *tmp_path.iterdir())
    counts = Counter("".join(texts).lower())
    expected = [f"{letter} {counts[letter]}" for letter in string.ascii_lowercase]
    assert done.stdout.splitlines()[:26] == expected

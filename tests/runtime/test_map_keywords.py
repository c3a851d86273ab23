"""The keywords of `map`, which go to every call."""

import threading

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, Caller, identity, numbers


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


class Lookup(vpp.VPP_ACC):
    def kernel(self, /, index, table, **others):
        return table[index], self.device.name, others


def test_every_call_gets_them_as_they_were_at_the_map(device):
    table, raw = numbers(5), bytearray(1)
    with Lookup(device) as acc:
        results = acc.map(range(5), table=table, self="any name", nested={"a": [table[:1], raw]})
        table[:], raw[0] = -1, 1
        for index, (value, _, others) in enumerate(results):
            assert (value, others["self"], others["nested"]["a"][0][0]) == (index, "any name", 0)
    assert (index, others["nested"]["a"][1]) == (4, b"\0")


@pytest.mark.parametrize("devices", ["emu", "emu:0,emu:1", "cpu,emu"])
def test_an_array_is_uploaded_once_for_each_device(devices):
    with Lookup(devices) as acc:
        results = list(acc.map(range(50), table=numbers(1000)))
        assert [value for value, *_ in results] == list(range(50))
        assert acc.stats().bytes_to_device == 4000 * devices.count("emu")


def test_so_is_one_that_is_repeated_by_position():
    with Lookup("emu") as acc:
        results = acc.map(range(50), vpp.repeat(table := numbers(1000)))
        table[:] = -1
        assert [value for value, *_ in results] == list(range(50))
        assert acc.stats().bytes_to_device == 4000


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"]])
def test_a_device_array_ties_no_call_to_its_device(gpu, devices):
    with Lookup(devices) as acc:
        results = list(acc.map(range(20), table=acc.xp.asarray(numbers(20))))
        assert [value for value, *_ in results] == list(range(20))
        assert sorted({name for _, name, _ in results}) == devices
        assert len(devices) > 1 or not acc.stats().bytes_to_device


def test_they_count_against_the_limit_only_while_their_map_lives(device):
    with Lookup(device, memory_limit=6000) as acc:
        for _ in range(3):
            assert len(list(acc.map(range(3), table=numbers(1000)))) == 3
            acc.map(range(3), table=numbers(1000))  # one that never starts
            next(acc.map(range(3), table=numbers(1000)))  # and one that is left early
        alive = acc.map(range(3), table=numbers(1000))
        with pytest.raises(vpp.OutOfMemory, match="resident buffers 4,000"):
            acc.map(range(3), table=numbers(1000))
        assert next(alive)[0] == 0 and acc.stats().peak_bytes == 4000


def test_they_wait_for_the_room_that_earlier_calls_hold(device):
    began, may_end = threading.Event(), threading.Event()
    with Caller(device, memory_limit=6000) as acc:
        acc.submit(lambda _: began.set() or may_end.wait(PATIENCE_S), numbers(1000))
        assert began.wait(PATIENCE_S)
        threading.Timer(0.05, may_end.set).start()
        assert list(acc.map([lambda x: len(x)], x=numbers(1000))) == [1000]


def test_an_array_that_no_device_holds_stays_on_the_host(acc):
    names = np.array(["a", None])
    results = acc.map([lambda names: (type(names), names.tolist())], names=names)
    names[0] = "b"
    assert list(results) == [(np.ndarray, ["a", None])]


def double_in_place(table):
    if isinstance(table, np.ndarray):
        np.multiply.at(
            table, [0, 1, 2], np.int32(2)
        )  # which, like PyTorch, ignores the read-only flag
    else:
        table *= 2
    return table


@pytest.mark.parametrize("where", ["host", "device"])
def test_a_kernels_write_to_an_array_reaches_no_later_job(device, where):
    with Caller(device, ncu=1) as acc:
        table = numbers(3) if where == "host" else acc.device.upload(numbers(3))
        kernels = [lambda nested: double_in_place(nested["table"])] * 4
        results = acc.map(kernels, nested={"table": table})
        if device == "emu":
            with pytest.raises(vpp.UsageError, match="changed its argument 'nested'"):
                next(results)
        else:
            assert [result.tolist() for result in results] == [[0, 2, 4]] * 4
        assert acc.submit(identity, table).result().tolist() == [0, 1, 2]


def test_nor_does_its_write_to_a_list_or_a_byte_buffer(acc):
    def spoil(log, raw):
        log.append(len(log))
        raw[0] += 1
        return log, raw[0]

    assert list(acc.map([spoil] * 3, log=[], raw=bytearray(1))) == [([0], 1)] * 3


@pytest.mark.parametrize("dtype", ["u2", "u1,f4", "V3"])
def test_a_jobs_copy_may_have_any_dtype_that_can_be_uploaded(acc, dtype):
    table = np.frombuffer(bytes(range(60)), dtype)
    [result] = acc.map([lambda table: table], table=table)
    assert (result.dtype, result.tobytes()) == (table.dtype, table.tobytes())


def test_a_resident_buffer_is_never_copied(acc):
    resident = acc.resident_buf(numbers(3))
    where = acc.submit(address, resident).result()
    assert set(acc.map([address] * 5, array=resident)) == {where}


@pytest.mark.parametrize("on_device", [False, True])
def test_a_dropped_maps_array_lasts_until_its_running_jobs_have_their_copies(gpu, on_device):
    began, may_end, seen = threading.Event(), threading.Event(), []

    def wait_and_read(table):
        began.set()
        may_end.wait(PATIENCE_S)
        seen.append(table.get().tolist())

    with Caller("cuda") as acc:
        place = acc.xp.asarray if on_device else np.asarray
        results = acc.map([lambda table: None, wait_and_read], table=place(numbers(3)))
        next(results)
        assert began.wait(PATIENCE_S)
        del results
        acc.map([], table=place(-numbers(3)))  # it would be given the same memory
        may_end.set()
    assert (seen, gpu.take_problems()) == ([[0, 1, 2]], [])

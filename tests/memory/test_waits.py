"""Waits that nothing else would miss. `make mutants` takes them out one by one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import address, contents, numbers, on_cuda, second
from tests.runtime.kit import Caller, identity, unseen

ROUNDS = range(20)  # emu runs some copies early, which hides a missing wait


def queue_copy(target, source, stream):
    """Past the buffers' own bookkeeping, whose polls let the work go on."""
    stream._backend.copy(address(target), address(source), target.nbytes, stream)
    return stream.record()


def test_elapsed_time_waits_for_the_events_of_two_streams(dev):
    source, targets = dev.allocate_pinned(64), [dev.allocate(64), dev.allocate(64)]
    streams = dev.create_stream(), dev.create_stream()
    for _ in ROUNDS:
        start, end = map(queue_copy, targets, [source] * 2, streams)
        assert np.isfinite(end.elapsed_since(start))


def test_a_device_waits_for_all_of_its_streams(dev):
    source, middle, landing = dev.allocate_pinned(9), dev.allocate(9), dev.allocate_pinned(9)
    sent, seen, stream = source.array, landing.array, dev.create_stream()
    for value in ROUNDS:
        sent[:] = value
        queue_copy(middle, source, stream)
        queue_copy(landing, middle, stream)
        dev.synchronize()
        assert set(seen) == {value}


@on_cuda
def test_a_copy_whose_event_is_refused_is_not_left_running(gpu, dev):
    source, target, stream = dev.allocate_pinned(9), dev.allocate(9), dev.create_stream()
    gpu.fail("eventRecord")
    with gpu.record() as log, pytest.raises(vpp.DeviceError):
        target.copy_from(source, stream=stream)
    assert not unseen(log)


@on_cuda
def test_a_fault_that_a_query_returns_is_raised(dev, monkeypatch):
    from cupy.cuda import runtime

    def fault(_):
        raise runtime.CUDARuntimeError(999)

    event = dev.create_stream().record()
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "eventQuery", lambda _: 999)
        patch.setattr(runtime, "eventSynchronize", fault)
        with pytest.raises(vpp.DeviceError):
            _ = event.done


@on_cuda
def test_a_blocking_copy_follows_pytorchs_current_stream(gpu, dev, monkeypatch):
    """A double of PyTorch, which cannot see the stand-in."""
    theirs, source = dev.create_stream(), dev.allocate_pinned(50, np.int32)
    source.array[:] = numbers(50)
    buffer = dev.allocate(50, np.int32)
    queue_copy(buffer, source, theirs)
    current = SimpleNamespace(cuda_stream=theirs.ptr)
    cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda _: current)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert contents(buffer) == list(range(50))


@on_cuda
def test_an_export_waits_for_a_copy_on_another_devices_stream(gpu, dev):
    other = second(dev)
    source, buffer = other.upload(numbers(50)), dev.allocate(50, np.int32)
    with gpu.record() as log:
        buffer.copy_from(source, stream=other.create_stream())
        buffer.export_ipc()
    assert not unseen(log)


def test_a_job_follows_the_copy_that_fills_its_argument(dev):
    stream, source = dev.create_stream(), dev.allocate_pinned(50, np.int32)
    with Caller(dev) as acc:
        for value in ROUNDS:
            source.array[:] = value
            result = acc.submit(identity, dev.upload(source, stream=stream)).result()
            assert result.tolist() == [value] * 50


def test_a_blocking_copy_has_ended_when_it_returns(dev):
    buffer, landing = dev.allocate(50, np.int32), dev.allocate_pinned(50, np.int32)
    seen = landing.array
    for value in ROUNDS:
        buffer.copy_from(np.full(50, value, np.int32))
        buffer.copy_to(landing)
        assert seen.tolist() == [value] * 50


@on_cuda
def test_close_waits_for_the_buffers_copies(gpu, dev):
    source, stream = dev.allocate_pinned(9), dev.create_stream()
    with gpu.record() as log, dev.allocate(9) as buffer:
        end = buffer.copy_from(source, stream=stream)
    assert any(call.args == (end._handle,) for call in log.calls if call.name == "eventSynchronize")

"""What happens when a buffer's last reference goes."""

import gc
import sys

import numpy as np
import pytest

import vppacc as vpp
from tests.memory import peer
from tests.memory.kit import address, contents, in_use, numbers, on_cuda, spawned, xp_of


def python_run_by_dropping(held):
    """The Python functions that run as the list is emptied. One could swallow a Ctrl-C."""
    functions = []
    gc.disable()  # a collection would run other tests' finalisers
    sys.setprofile(lambda frame, event, _: event == "call" and functions.append(frame.f_code))
    held.clear()
    sys.setprofile(None)
    gc.enable()
    return functions


USES = {
    "unused": lambda xp, buffer: None,
    "slice": lambda xp, buffer: buffer[1:].view(np.uint8),
    "copied": lambda xp, buffer: buffer.copy_from(numbers(4)),
    "ptr": lambda xp, buffer: buffer.ptr,
    "array": lambda xp, buffer: buffer.array[1:],
    "asarray": lambda xp, buffer: xp.asarray(buffer),
    "dlpack": lambda xp, buffer: xp.from_dlpack(buffer),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("pinned", [False, True], ids=["device", "pinned"])
def test_dropping_a_buffer_runs_no_python_that_could_swallow_an_interrupt(dev, pinned, use):
    held = [(dev.allocate_pinned if pinned else dev.allocate)(4, np.int32)]
    held.append(use(np if pinned else xp_of(dev), held[0]))
    assert not python_run_by_dropping(held)
    assert in_use(dev, pinned) == 0


def test_dropping_an_exported_buffer_runs_no_python_and_makes_its_handle_stale(dev):
    held = [dev.allocate(4)]
    handle = held[0].export_ipc()
    assert not python_run_by_dropping(held)
    with pytest.raises(vpp.IpcError, match="stale"):
        dev.open_ipc(handle)
    assert in_use(dev) == 0


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_dropping_opened_host_memory_runs_no_python_and_unmaps_it(dev):
    with spawned() as there:
        held = [dev.open_ipc(there(peer.export, dev.name, numbers(4)))]
        page = f"{address(held[0]) & -4096:x}-"
        assert not python_run_by_dropping(held)
        with open("/proc/self/maps") as maps:
            assert not [line for line in maps if line.startswith(page) and "vppacc" in line]


def test_an_exported_buffer_that_the_collector_frees_is_held_while_it_is_open(dev):
    cycle = [dev.upload(numbers(4))]
    opened = dev.open_ipc(cycle[0].export_ipc())
    cycle.append(cycle)
    del cycle
    gc.collect()
    dev.upload(-numbers(4))
    assert contents(opened) == [0, 1, 2, 3]
    opened.close()
    assert in_use(dev) == 0


@on_cuda
def test_an_exposed_buffer_that_the_collector_frees_is_held_until_its_kernels_have_run(dev):
    cycle = [dev.upload(numbers(4))]
    with dev.create_stream() as stream:
        result = cycle[0].array + 1
    cycle.append(cycle)
    del cycle
    gc.collect()
    dev.upload(-numbers(4))
    stream.synchronize()
    assert result.tolist() == [1, 2, 3, 4]


def test_an_owner_that_keeps_its_own_exposed_buffer_is_collected(dev):
    memory = dev.allocate(4)
    owner = [memory]
    owner.append(dev.foreign_buffer(address(memory), 4, owner))
    assert owner[1].ptr == address(memory)
    del owner, memory
    for _ in range(2):  # on a GPU, the first collection hands the owner to the device's holds
        gc.collect()
        dev.synchronize()
    assert in_use(dev) == 0

"""What the other process does in the tests of IPC."""

import os

import vppacc as vpp

held = []


def open_handle(handle):
    return vpp.get_device(handle.device).open_ipc(handle)


def read(*handles):
    """Open them all at once."""
    buffers = [open_handle(handle) for handle in handles]
    return [buffer.to_numpy() for buffer in buffers]


def increment(handle):
    """Leaves the kernel queued: closing must wait for it."""
    with open_handle(handle) as buffer:
        buffer.array[...] += 1


def hold(handle):
    held.append(open_handle(handle)[:])
    return os.getpid()


def release():
    return held.pop().to_numpy()


def export(device, data):
    held.append(vpp.get_device(device).upload(data))
    return held[-1].export_ipc()


def pass_on(handle):
    hold(handle)
    return held[-1][1:].export_ipc()

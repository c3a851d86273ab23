"""What the runtime's tests share. They use few kernels, since each takes a while to compile."""

import math

import numpy as np

import vppacc as vpp

PATIENCE_S = 30
"""For what must happen. Only a failing test waits this long."""
GLANCE_S = 0.03
"""For what must not happen."""


class Caller(vpp.VPP_ACC):
    """Its kernel is whatever function comes first among the arguments."""

    def kernel(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)


def increment(src, dst):
    np.add(src, 1, out=dst)  # NumPy hands CuPy's arrays on to CuPy


def copy(src, dst):
    dst[...] = src


def identity(value):
    return value


def nothing(*args):
    pass


def numbers(count, start=0):
    return np.arange(start, start + count, dtype=np.int32)


def pools(acc, *directions, **options):
    """Pools of int32: one for each direction given, else an input and an output."""
    directions = directions or (vpp.input, vpp.output)
    return [acc.create_bufpool(direction, dtype=np.int32, **options) for direction in directions]


def filled(acc, pool, values):
    buffer = acc.alloc_buf(pool, np.shape(values))
    buffer[...] = values
    return buffer


def run(acc, items, send, receive=nothing):
    """A whole run. Returns what the receive body returned, in order."""
    received = []
    acc.send_each(items, send)
    acc.receive_all(lambda: received.append(receive()))
    acc.join()
    return received


def run_once(acc, send, receive=nothing):
    """A run of one iteration, which gets a job if `send` gives it none."""

    def send_with_a_job(_):
        send()
        acc.compute(nothing)

    [result] = run(acc, [None], send_with_a_job, receive)
    return result


def unseen(log):
    """The stand-in's copies and kernels that the host has not waited for."""
    work = [op for op in log.operations if op.kind not in ("record", "wait")]
    assert work
    return [op for op in work if op.seen_at == math.inf]


def pinned_array(count):
    import cupyx

    return cupyx.empty_pinned(count, np.int32)

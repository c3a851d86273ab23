"""A later iteration never gets memory that the user still holds."""

import itertools
import types

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import on_cuda
from tests.runtime.kit import Caller, filled, nothing, pinned_array, pools, run

pytestmark = on_cuda

ALIASES = {
    "slice": lambda xp, x: x[:4],
    "as_strided": lambda xp, x: xp.lib.stride_tricks.as_strided(x, (4,), (4,)),
    "pointer": lambda xp, x: xp.ndarray(4, x.dtype, x.data),
    "memory": lambda xp, x: xp.ndarray(4, x.dtype, xp.cuda.MemoryPointer(x.data.mem, 0)),
    "dlpack": lambda xp, x: xp.from_dlpack(x),
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_a_result_that_aliases_an_argument_keeps_its_values(acc, alias):
    def kernel(x):
        return types.SimpleNamespace(on_device=alias(acc.xp, x))

    def send(values):
        futures.append(acc.compute(kernel, filled(acc, pool, values)))

    [pool], futures = pools(acc, vpp.input), []
    batches = [np.full(16, index, np.int32) for index in range(24)]
    results = list(acc.map(itertools.repeat(kernel), batches))
    run(acc, batches, send)
    results += [future.result() for future in futures]
    assert [result.on_device.get()[0] for result in results] == [*range(24)] * 2


def test_a_borrowed_device_array_that_was_written_to_a_file_stays_the_callers(device, tmp_path):
    def send(first):
        buffer = acc.user_buf(pool, on_device[0] if first else on_host)
        acc.custom_sync_outputs(lambda: acc.sync_output_to_file(buffer, tmp_path / "out"))
        acc.compute(nothing, buffer)

    with Caller(device, depth=1) as acc:
        [pool] = pools(acc, vpp.bidirectional)
        on_device, on_host = acc.xp.asarray(np.ones((2, 2048), np.int32)), pinned_array(2048)
        on_host[:] = 9
        run(acc, [True, False], send)
    assert (on_device.get() == 1).all()

"""Upload, kernel and download on three streams, with each dependency removed in turn."""

from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np
import pytest
from cupy.cuda import Event, Stream, runtime

N, BATCHES, SLOTS = 1000, 6, 2
DOUBLE = cupy.RawKernel(
    """extern "C" __global__ void twice(const float* a, float* out, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) out[i] = 2 * a[i];
    }""",
    "twice",
)
Compute = Callable[[Any, Any], None]


def raw_kernel(a: Any, out: Any) -> None:
    DOUBLE((4,), (256,), (a, out, np.int32(N)))


def assignment(a: Any, out: Any) -> None:
    out[:] = a * 2


def ufunc(a: Any, out: Any) -> None:
    cupy.add(a, a, out=out)


def pipeline_is_right(compute: Compute, omit: str = "") -> bool:
    """Double-buffered, with all four slots carved out of one allocation."""
    source, result = cupyx.zeros_pinned((2, BATCHES, N), np.float32)
    source[:] = np.arange(BATCHES * N).reshape(BATCHES, N)
    size = 2 * SLOTS * N * 4
    ptr = runtime.malloc(size)
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr, size, owner=None), 0)
    inputs, outputs = cupy.ndarray((2, SLOTS, N), np.float32, memory)
    up, work, down = (Stream(non_blocking=True) for _ in range(3))
    uploaded, computed, downloaded = ([Event() for _ in range(SLOTS)] for _ in range(3))

    def wait(name: str, stream: Stream, event: Event) -> None:
        if name != omit:
            stream.wait_event(event)

    for batch in range(BATCHES):
        s = batch % SLOTS
        wait("input free", up, computed[s])
        runtime.memcpyAsync(
            inputs[s].data.ptr, source[batch].ctypes.data, N * 4, runtime.memcpyHostToDevice, up.ptr
        )
        uploaded[s].record(up)
        wait("input ready", work, uploaded[s])
        wait("output free", work, downloaded[s])
        with work:
            compute(inputs[s], outputs[s])
        computed[s].record(work)
        wait("output ready", down, computed[s])
        outputs[s].get(stream=down, out=result[batch], blocking=False)
        downloaded[s].record(down)
    down.synchronize()
    right = np.array_equal(result, source * 2)
    runtime.free(ptr)
    return right


@pytest.mark.parametrize("compute", [raw_kernel, assignment, ufunc])
class TestPipeline:
    def test_all_waits_give_right_data_and_no_race(self, compute: Compute) -> None:
        assert pipeline_is_right(compute)

    @pytest.mark.parametrize("omit", ["input ready", "output ready", "output free"])
    def test_missing_wait_gives_wrong_data_and_a_race(
        self, compute: Compute, omit: str, gpu
    ) -> None:
        assert not pipeline_is_right(compute, omit)
        assert any("race" in problem for problem in gpu.take_problems())

    def test_early_input_reuse_is_caught_only_as_a_race(self, compute: Compute, gpu) -> None:
        assert pipeline_is_right(compute, "input free")
        assert any("race" in problem for problem in gpu.take_problems())

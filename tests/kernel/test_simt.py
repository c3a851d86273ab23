"""The same source means the same on every device."""

import functools
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vppacc as vpp

WARP, BLOCK, INTRINSICS = (
    vpp.Kernel(Path(__file__).with_name(f"{name}.cu").read_text(), name)
    for name in ("warp", "block", "intrinsics")
)
INDEX, SCAN, SPIN, COUNT, VOTE, TICKET = range(6)
FULL = 0xFFFFFFFF
words = st.integers(0, FULL)
small_values = st.lists(st.integers(-3, 3), min_size=32, max_size=32)


def ints(size, value=0):
    return np.full(size, value, np.int32)


def bits(lanes):
    return sum(1 << lane for lane in lanes)


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("n", [0, 1, 5, 12, 31])
def test_shuffles(bench, n, width):
    t = np.arange(64, dtype=np.int32)
    first = t & -width
    sources = [
        first + n % width,
        np.where(t - n >= first, t - n, t),
        np.where(t + n < first + width, t + n, t),
        np.where(t ^ n < first + width, t ^ n, t),
    ]
    for op, source in enumerate(sources):
        _, out = bench.run(WARP, 1, 64, op, FULL, n, width, t * 3, ints(64))
        assert out.tolist() == (source * 3).tolist(), op


@settings(max_examples=12)
@given(mask=st.integers(1, FULL), x=small_values)
@example(mask=FULL, x=[3] * 32)
def test_votes_matches_and_reductions_see_only_their_mask(bench, mask, x):
    lanes = [lane for lane in range(32) if mask >> lane & 1]
    values = [x[lane] for lane in lanes]
    expected = {
        4: lambda me: bits(lane for lane in lanes if x[lane] > 0),
        5: lambda me: max(values) > 2,
        6: lambda me: min(values) > -3,
        7: lambda me: bits(lane for lane in lanes if x[lane] == x[me]),
        8: lambda me: mask if len(set(values)) == 1 else 0,
        9: lambda me: sum(values),
        10: lambda me: min(values),
        11: lambda me: max(value & FULL for value in values),
        12: lambda me: functools.reduce(operator.and_, values),
        13: lambda me: functools.reduce(operator.or_, values),
        14: lambda me: functools.reduce(operator.xor, values),
        15: lambda me: bits(lane for lane in lanes if x[lane] == x[me] and lane & 1),
    }
    for op, result in expected.items():
        _, out = bench.run(WARP, 1, 32, op, mask, 0, 32, np.int32(x), ints(32))
        assert out.view(np.uint32)[lanes].tolist() == [result(me) & FULL for me in lanes], op


def test_activemask_is_the_lanes_on_the_same_branch():
    out = ints(40)
    WARP(1, 40, (16, FULL, 0, 32, np.arange(40, dtype=np.int32) % 2, out))
    assert out.view(np.uint32).tolist() == [0xAAAAAAAA] * 32 + [0xFFFFFFAA, 0xAA] * 4


def test_threads_are_numbered_in_three_dimensions(bench):
    (out,) = bench.run(BLOCK, (2, 3, 2), (4, 2, 8), INDEX, None, ints(768), None)
    assert out.tolist() == list(range(768))


@pytest.mark.parametrize("threads", [1, 33, 1024])
def test_a_scan_with_shared_memory_that_looks_back_at_earlier_blocks(bench, threads):
    x = np.random.default_rng(0).integers(0, 100, 5 * threads, np.int32)
    _, out, _ = bench.run(BLOCK, 5, threads, SCAN, x, 0 * x, ints(5, -1), shared_mem=4 * threads)
    assert out.tolist() == np.cumsum(x).tolist()


def test_spinning_threads_let_the_others_run(bench):
    (out,) = bench.run(BLOCK, 1, 128, SPIN, None, ints(96), None)
    assert set(out) == {7}


def test_atomics(bench):
    x = np.random.default_rng(1).integers(-1000, 1000, 250, np.int32)
    _, out = bench.run(BLOCK, 5, 50, COUNT, x, ints(10), None)
    xor = np.bitwise_xor.reduce(x)
    assert out[:7].tolist() == [x.sum(), x.min(), x[:50].max(), xor, 50, 50, 500]
    assert out.view(np.float32)[7] == 125
    assert out.view(np.uint64)[4] == 250 << 32


def test_barriers_count_votes(bench):
    _, out = bench.run(BLOCK, 1, 70, VOTE, np.arange(70, dtype=np.int32) % 10, ints(210), None)
    assert out.tolist() == [63, 1, 0] * 70


@settings(max_examples=25)
@given(a=words, b=words, c=words, x=st.floats(-(2.0**34), 2.0**34, width=32))
@example(a=0, b=0xFF00, c=32, x=2.5)
def test_intrinsics(bench, a, b, c, x):
    args = np.uint32([a, b, c, 0]), np.zeros(18, np.uint32), x, np.zeros(4, np.float32)
    _, out, floats = bench.run(INTRINSICS, 1, 1, *args)
    both, ones = b << 32 | a, [bit for bit in range(32) if a >> bit & 1]
    octets = both.to_bytes(8, "little")
    expected = [
        len(ones),
        32 - a.bit_length(),
        ones[0] + 1 if a else 0,
        int(f"{a:032b}"[::-1], 2),
        a * b >> 32,
        sum(octets[c >> 4 * i & 7] << 8 * i for i in range(4)),
        both << c % 32 >> 32,
        both >> c % 32,
        both << min(c % 64, 32) >> 32,
        both >> min(c % 64, 32),
        sum(0xFF << 8 * i for i in range(4) if octets[i] == octets[4 + i]),
        ones[0] + 33 if a else 0,
        min(a, b),
        abs(a - b) + c,
        (a & 0xFFFFFF) * (b & 0xFFFFFF),
        ones[1] if len(ones) > 1 else -1,
        max(-(2**31), min(round(x), 2**31 - 1)),
        max(0, min(int(x), FULL)),
    ]
    assert out.tolist() == [value & FULL for value in expected]
    exact = [abs(x) ** 0.5, np.exp(x / 1e10), min(max(x, 0), 1), (1 + x * x) ** -0.5]
    assert floats.tolist() == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize(("order", "step"), [("", 1), ("descending", -1)])
def test_blocks_run_in_index_order_and_threads_in_the_order_asked_for(monkeypatch, order, step):
    monkeypatch.setenv("VPPACC_THREAD_ORDER", order)
    kernel = vpp.Kernel(BLOCK.source, BLOCK.name)
    tickets, sums = ints((24, 70)), ints(140)
    kernel((2, 3, 4), 70, (TICKET, None, ints(1), tickets))
    assert tickets[:, ::step].ravel().tolist() == list(range(24 * 70))
    kernel(2, 70, (SCAN, ints(140, 1), sums, ints(2, -1)), 280)
    assert sums.tolist() == list(range(1, 141))


def test_launches_on_several_threads_share_nothing_but_their_arguments():
    total = ints(1)

    def scan(seed):
        x = np.random.default_rng(seed).integers(0, 100, 200 * 256, np.int32)
        out = 0 * x
        BLOCK(200, 256, (SCAN, x, out, ints(200, -1)), 1024)
        BLOCK(100_000, 1, (TICKET, None, total, ints(100_000)))
        return np.array_equal(out, np.cumsum(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(scan, range(8)))
    assert total[0] == 800_000


FAULTY = vpp.Kernel(
    """__global__ void faulty(int op, volatile int* flags) {
      if (op == 0 && threadIdx.x < 16) __syncwarp();
      if (op == 1) __syncwarp(0xFFFF);
      if (op == 2 && threadIdx.x == 40 && blockIdx.x == 1) __trap();
      assert(op != 3);
      if (op == 4) for (flags[0] = 1; !flags[1];) {}
      __syncthreads();
      atomicAdd((int*)flags + 2, 1);
    }""",
    "faulty",
)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (0, r"thread \(0, 0, 0\): deadlock"),
        (1, r"thread \((16|48), 0, 0\): .* leaves its own lane out"),
        (2, r"block \(1, 0, 0\), thread \(40, 0, 0\): it called __trap"),
        (3, "faulty.cu:5: assertion failed: op != 3"),
    ],
)
def test_a_fault_ends_only_its_launch(op, message):
    with pytest.raises(vpp.DeviceError, match=message):
        FAULTY(2, 64, (op, ints(3)))
    flags = ints(3)
    FAULTY(2, 64, (-1, flags))
    assert flags[2] == 128


def test_python_runs_while_a_kernel_does():
    flags = ints(3)
    launch = threading.Thread(target=FAULTY, args=(1, 1, (4, flags)), daemon=True)
    FAULTY.compile()
    launch.start()
    while not flags[0]:
        launch.join(0.001)
    flags[1] = 1
    launch.join()
    assert flags[2] == 1


def test_a_kernel_runs_on_its_jobs_device_on_several_units(device):
    class Scan(vpp.VPP_ACC):
        def kernel(self, x):
            sums, published = self.xp.empty_like(x), self.xp.array(ints(4, -1))
            BLOCK(4, 64, (SCAN, x, sums, published), shared_mem=256)
            return sums

    batches = np.random.default_rng(2).integers(0, 100, (8, 256), np.int32)
    with Scan(device, ncu=3) as acc:
        assert np.array_equal(list(acc.map(batches)), batches.cumsum(axis=1))

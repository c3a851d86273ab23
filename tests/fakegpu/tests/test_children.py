import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from cupy.cuda import runtime

from tests.fakegpu.tests.rig import address, copy, device_bytes, new_stream, pinned_bytes
from tests.support import run_python, take_child_problems

RACE = """
import cupy
a, streams = cupy.empty(8), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
for stream in streams:
    a.data.memset_async(0, 8, stream)
"""
FORK_FIRST = """
import os
import cupy
readable, writable = os.pipe()
if not os.fork():
    os.read(readable, 1)
    os._exit(int(cupy.array([2]).get()[0]))
ours = cupy.array([1])
ours.get()
os.write(writable, b"!")
assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
print(ours.get()[0])
"""
IMPORTER = """
import ctypes, sys
import cupy
from tests.fakegpu.tests.rig import SIZE, launch, new_stream
ptr = cupy.cuda.runtime.ipcOpenMemHandle(bytes.fromhex(sys.argv[1]))
a = cupy.ndarray(SIZE, "u1", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr, SIZE, None), 0))
launch(a[8:], a, stream := new_stream(), threads=8)
print(a.get(stream)[8], flush=True)
ctypes.string_at(ptr, 1)
"""


def test_a_child_with_a_race_fails():
    done = run_python("-c", RACE, check=False)
    assert done.returncode == 70 and "race: memset" in done.stderr
    assert len(take_child_problems()) == 1


def test_a_race_in_a_spawned_worker_reaches_the_test(gpu_in_children):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(exec, RACE + "cupy.cuda.Device().synchronize()", {}).result()
        [problem] = take_child_problems()
    assert "race: memset" in problem


def test_a_child_that_needs_no_gpu_imports_nothing_for_it():
    assert run_python("-c", "import sys; print('numpy' in sys.modules)").stdout == "False\n"


def test_ipc_memory_is_shared_and_closed_to_the_host():
    host, a, stream = pinned_bytes(), device_bytes(), new_stream()
    host[:8] = 7
    copy(a, host, stream)
    stream.synchronize()
    done = run_python("-c", IMPORTER, runtime.ipcGetMemHandle(address(a)).hex(), check=False)
    assert (done.stdout, done.returncode) == ("7\n", -11), done.stderr
    assert a.get(stream)[:17].tolist() == [7] * 16 + [0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_cuda_does_not_survive_fork():
    runtime.deviceSynchronize()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        status = pool.submit(eval, "__import__('cupy').cuda.runtime.streamQuery(0)")
        assert status.result() == 3


def test_a_fork_before_first_use_gives_each_process_its_own_memory():
    assert run_python("-c", FORK_FIRST).stdout == "1\n"

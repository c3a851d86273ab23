"""What only a whole process shows: exit, signals, fork, and a GPU whose context is lost."""

import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import HAS_CUPY, REAL_GPU, child_env, run_python

PRELUDE = """
import itertools, os, sys, threading, time
import numpy as np
import vppacc as vpp

class Apply(vpp.VPP_ACC):
    def kernel(self, function=int, *args):
        return function(*args)

forever = threading.Event().wait
"""
needs_cupy = pytest.mark.skipif(not HAS_CUPY, reason="needs CuPy")


def program(text):
    return PRELUDE + textwrap.dedent(text)


def run(text, **options):
    return run_python("-c", program(text), **{"stand_in": False} | options)


@pytest.mark.parametrize(
    ("send", "ending", "status"),
    [
        ("acc.compute()", "pass", 0),
        ("acc.compute()", "raise KeyError", 1),
        ("os.read(os.pipe()[0], 1)", "pass", 0),
    ],
)
def test_a_program_that_does_not_join_exits_with_a_warning(send, ending, status):
    done = run(
        f"""
        acc = Apply()
        acc.send_each(itertools.count(), lambda _: {send})
        acc.receive_all()
        {ending}
        """,
        check=False,
    )
    assert done.returncode == status
    assert "without joining the run of Apply" in done.stderr


def test_the_warning_at_exit_names_an_unseen_failure():
    done = run("""
        acc = Apply()
        acc.send_each([0], lambda _: {}["lost"])
        acc.receive_all()
        while any(thread.name == "vppacc-send" for thread in threading.enumerate()):
            time.sleep(0.001)
    """)
    assert "It had failed with KeyError('lost')" in done.stderr


def test_a_program_that_does_not_close_exits_quietly():
    assert run("assert list(Apply().map([int] * 3)) == [0] * 3").stderr == ""


def test_nor_does_one_that_has_received_a_whole_run_without_joining_it():
    done = run("""
        acc = Apply()
        acc.send_each(range(3), lambda _: acc.compute())
        while acc.receive_one_in_order(int):
            pass
    """)
    assert done.stderr == ""


WAITS = {
    "join, with the sender waiting for a place": """
        acc.send_each(itertools.count(), lambda _: acc.compute())
        acc.receive_all(lambda: (ready(), forever()))
        acc.join()
    """,
    "receive_one": """
        acc.send_each([0], lambda _: (ready(), forever()))
        acc.receive_one_in_order(int)
    """,
    "a future": """
        futures = [acc.submit(time.sleep, 0.05) for _ in range(10_000)]
        ready()
        futures[-1].result()
    """,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    text = "ready = lambda: print(flush=True)\nwith Apply() as acc:" + WAITS[wait]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", program(text)],
        env=child_env(stand_in=False),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        text=True,
        **pipes,
    ) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=30)[1]
        finally:
            child.kill()
    assert child.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors and "without joining" not in errors


IN_A_FORK = """
def in_a_fork(action):
    if not (pid := os.fork()):
        try:
            print(action())
        except vpp.Error as error:
            print(type(error).__name__, error)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def use(device):
    with Apply(device) as acc:
        return acc.submit(len, np.zeros(3)).result()
"""


def test_a_fork_may_make_its_own_accelerator_but_not_use_its_parents():
    done = run(
        IN_A_FORK
        + """
with Apply() as acc:
    acc.submit().result()
    in_a_fork(lambda: use("cpu"))
    in_a_fork(acc.submit)
"""
    )
    own, inherited = done.stdout.splitlines()
    assert own == "3"
    assert inherited.startswith("UsageError") and "'spawn'" in inherited


@needs_cupy
def test_a_fork_can_use_the_gpu_only_if_its_parent_has_not():
    action = 'in_a_fork(lambda: use("cuda"))\n'
    done = run(IN_A_FORK + action + 'use("cuda")\n' + action, stand_in=True)
    before, after = done.stdout.splitlines()
    assert before == "3"
    assert after.startswith("DeviceError") and "'spawn'" in after


LOSE_THE_CONTEXT = """
import concurrent.futures
source = 'extern "C" __global__ void overrun(char* p) { p[1ll << 33] = 1; }'
overrun = vpp.Kernel(source, "overrun")
futures = []

def send(index):
    faulty = lambda buffer: overrun(1, 1, (buffer,))
    futures.append(acc.compute(faulty if index == 2 else len, acc.alloc_buf(pool, 64)))

def report(action):
    try:
        action()
    except vpp.DeviceError as error:
        print(error)

with Apply("cuda", ncu=1) as acc:
    pool = acc.create_bufpool(vpp.output)
    for _ in range(2):
        acc.send_each(itertools.count(), send)
        acc.receive_all()
        report(acc.join)
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    for future in [acc.submit(len, np.zeros(9)) for _ in range(20)]:
        report(future.result)
assert Apply("cpu").submit().result() == 0
"""


@needs_cupy
@pytest.mark.parametrize("_", [pytest.param("", marks=[pytest.mark.real_gpu] * REAL_GPU)])
def test_after_a_faulting_kernel_all_work_fails_and_none_hangs(_):
    messages = run(LOSE_THE_CONTEXT, stand_in=True).stdout.splitlines()
    print("A faulting kernel gave:", messages[0])
    assert len(messages) == 22
    assert all("A new process is needed" in message for message in messages)

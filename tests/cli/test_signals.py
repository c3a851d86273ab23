"""A signal ends a command quietly and cleanly, wherever it lands and whatever is blocked."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.cli.kit import job_for
from tests.support import child_env
from vppacc._cli import main

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
PATIENCE_S = 60

# The command, on a file system where a temporary file has a name, after a test's own lines.
PROGRAM = """
import atexit, os, signal, sys, time
import vppacc as vpp
from vppacc._cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.O_TMPFILE = os.O_DIRECTORY  # which cannot be opened for writing

def before(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (action(), real(*args, **options))[1])

def stop(number=signal.SIGTERM):
    signal.raise_signal(number)

{}
sys.exit(main())
"""


@pytest.fixture
def start():
    """Start the command, with its output in the folder `out`, where the file `old` is."""
    children = []
    os.mkdir("out")
    Path("out/old").write_bytes(b"old")

    def start(*arguments, lines="", device="cpu", **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", PROGRAM.format(lines), *arguments]
        env = child_env(device, stand_in=False, **variables)
        children.append(subprocess.Popen(command, env=env, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def assert_dies(child, number=signal.SIGTERM, leaving=b"old"):
    assert (child.wait(PATIENCE_S), child.stderr.read()) == (-number, b"")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"old": leaving}


@pytest.mark.parametrize("number", SIGNALS)
def test_during_numpys_import(start, number):
    lines = f"""
def on_import(event, args):
    if event == "import" and args[0] == "datetime":  # by NumPy's C code
        stop({number})
sys.addaudithook(on_import)
"""
    assert_dies(start("filter", "-", "-fo", "out/old", lines=lines), number)


def test_in_a_finaliser(job, start):
    lines = """
class Finalised:
    def __del__(self):
        stop()
before(vpp.VPP_ACC, "create_bufpool", Finalised)
"""
    assert_dies(start(job.command, "in", "-fo", "out/old", lines=lines))


def test_more_signals_during_the_clean_up_change_nothing(job, start):
    lines = """
before(vpp.VPP_ACC, "send_while", stop)
for owner, name in (vpp.VPP_ACC, "join"), (vpp.VPP_ACC, "close"), (os, "unlink"):
    before(owner, name, lambda: stop(signal.SIGINT))
"""
    assert_dies(start(job.command, "in", "-fo", "out/old", "--trace", "trace", lines=lines))
    assert "traceEvents" in json.loads(Path("trace").read_text())


def test_while_the_file_gets_its_name(job, start):
    child = start(job.command, "in", "-qfo", "out/old", lines='before(os, "replace", stop)')
    assert_dies(child, leaving=job.result)


def test_while_python_exits(job, start):
    lines = "atexit.register(stop, signal.SIGINT)"
    child = start(job.command, "in", "-qfo", "out/old", lines=lines)
    assert_dies(child, signal.SIGINT, leaving=job.result)


@pytest.mark.parametrize("command", ["filter", "compress"])
def test_an_input_that_ends_with_the_signal_is_not_taken_for_whole(command, start):
    lines = 'vpp.VPP_ACC.cancel = lambda _: None\nbefore(vpp.VPP_ACC, "send_while", stop)'
    child = start(command, "-", "-fo", "out/old", lines=lines)
    child.stdin.close()
    assert_dies(child)


def test_just_before_a_run_the_job_still_unwinds(start):
    lines = """
before(vpp.VPP_ACC, "send_while", lambda: (stop(), time.sleep(0.05)))
before(vpp.VPP_ACC, "close", lambda: print("closed", flush=True))
vpp._cli.signals._PATIENCE_S = 600
"""
    with open("in", "wb") as endless:
        endless.truncate(1 << 40)
    child = start("filter", "in", "-fo", "out/old", lines=lines)
    assert_dies(child)
    assert b"closed" in child.stdout.read()


def test_between_two_runs_no_further_file_is_begun(start):
    Path("out/old").rename("out/a")
    lines = "from vppacc._cli import messages\nmessages.report = lambda _: stop()"
    child = start("compress", "missing", "out/a", "missing", lines=lines)
    assert (child.wait(PATIENCE_S), os.listdir("out")) == (-signal.SIGTERM, ["a"])


@pytest.mark.parametrize("command", ["filter", "compress"])
@pytest.mark.parametrize("files", [["pipe", "-fo", "out/old"], ["in", "-o", "pipe"]], ids=str)
def test_while_nobody_opens_a_named_pipe(command, files, start):
    os.mkfifo("pipe")
    Path("in").touch()
    child = start(command, *files, "--trace", "trace")
    wait_until(Path("trace").exists)
    time.sleep(0.2)
    child.terminate()
    assert_dies(child)
    assert "traceEvents" in json.loads(Path("trace").read_text())


def test_while_nobody_reads_the_output(start):
    job = job_for("filter", np.ones(1 << 20, np.int32))
    Path("in").write_bytes(job.source)
    child = start("filter", "in", "-o", "-")
    assert select.select([child.stdout], [], [], PATIENCE_S)[0]
    child.terminate()
    assert_dies(child)


def test_a_job_that_cannot_unwind_leaves_no_temporary_file(start):
    lines = 'before(vpp.VPP_ACC, "send_while", lambda: (stop(), time.sleep(600)))'
    assert_dies(start("compress", "-fo", "out/old", lines=lines))


@pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/children"), reason="needs Linux's lists of children"
)
def test_a_compiler_is_stopped_and_its_files_are_removed(start, tmp_path):
    Path("in").write_bytes(bytes(8))
    Path("slow").write_text(f"sleep 600 & echo $! > {tmp_path}/pid; wait")
    os.mkdir("scratch")
    child = start(
        *["filter", "in", "-fo", "out/old"],
        CXX=f"sh {tmp_path}/slow",
        TMPDIR=str(tmp_path / "scratch"),
        VPPACC_CACHE_DIR="cache",
    )
    wait_until(Path("pid").exists)
    child.terminate()
    assert_dies(child)
    assert not os.listdir("scratch")


def test_bench(start):
    child = start("bench", "--seconds", "600", "--sizes", "16K")
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    assert_dies(child, signal.SIGINT)


def test_a_cluster_without_workers_is_told_to_forget_the_job(start):
    pytest.importorskip("distributed")
    from tests.cluster.servers import cluster_in_process

    lines = """
vpp._cli.signals._PATIENCE_S = 600
"""
    with cluster_in_process(0) as client:
        scheduler = client.cluster.scheduler
        child = start("compress", "-q", "out/old", "--scheduler", scheduler.address, lines=lines)
        wait_until(lambda: scheduler.tasks)
        child.terminate()
        assert_dies(child)
        wait_until(lambda: not scheduler.tasks)


def test_an_ignored_signal_stays_ignored(job, start):
    lines = """
signal.signal(signal.SIGHUP, signal.SIG_IGN)
before(vpp.VPP_ACC, "send_while", lambda: stop(signal.SIGHUP))
"""
    assert start(job.command, "in", "-fo", "out/old", lines=lines).wait(PATIENCE_S) == 0
    assert Path("out/old").read_bytes() == job.result


@pytest.mark.parametrize(("source", "status"), [("in", 0), ("missing", 1)])
def test_a_caller_gets_its_handlers_back(job, source, status):
    def state():
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        return [*map(signal.getsignal, SIGNALS)], wakeup, signal.pthread_sigmask(0, [])

    before = state()
    assert main([job.command, source, "-qo", "result"]) == status
    assert state() == before

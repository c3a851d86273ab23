"""Nothing waits for a silent server once its reply is no longer wanted.

The server answers only after the test, and the clients' timeouts are longer than a test may take.
"""

import signal
import subprocess
import sys
import threading

import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.remote.servers import PATIENCE_S
from tests.arrays.remote.ways import ITEMS, LAYOUTS, need_fsspec, noise, open_remote, write
from tests.support import child_env, run_python
from vppacc import arrays
from vppacc._threads import sharing
from vppacc._threads.context import here

PATIENT = {"client_options": {"read_timeout": "1h"}}
PROGRAM = f"""
import os, sys
import numpy as np
from tests.arrays.kit import Apply
from vppacc import arrays
import zarr
def open_remote(url=sys.argv[1], way=sys.argv[2]):
    if way == "fsspec":
        return arrays.open(zarr.open_array(url, mode="r"))
    return arrays.open(url, storage_options={PATIENT})
array = open_remote()
"""


def fall_silent(server, is_held=lambda request: request.is_for_chunks):
    """Returns an event for the first request that is held."""

    def hold(request):
        if is_held(request):
            has_come.set()
            server.has_ended.wait()

    has_come, server.meddle = threading.Event(), hold
    return has_come


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_error_in_a_with_block(server, layout):
    write(server, layout)
    array, has_come = arrays.open(f"{server.url}/a", storage_options=PATIENT), fall_silent(server)
    with pytest.raises(KeyError), kit.Bytes("cpu") as acc:
        futures = [acc.submit(block) for block in array.iter_blocks(2)]
        assert has_come.wait(PATIENCE_S)
        raise KeyError
    assert all(future.cancelled() for future in futures)


def test_a_cancelled_run(server):
    class Idle(vpp.VPP_ACC):
        def kernel(self, block):
            raise AssertionError

    write(server, "chunks", noise((4, 4 << 20)), (1, 4 << 20), compressors=None)
    array = arrays.open(f"{server.url}/a", storage_options=PATIENT)
    has_come = fall_silent(server, lambda request: request.path.endswith("3/0"))
    with Idle("cpu") as acc:
        acc.send_each([array[:]], acc.compute)
        assert has_come.wait(PATIENCE_S)
        acc.cancel()
        acc.join()


def test_a_readers_helpers_know_that_its_block_is_unwanted(monkeypatch):
    monkeypatch.setattr(sharing, "_CORES", 2)
    both, answers = threading.Barrier(2, timeout=PATIENCE_S), []

    def ask(item):
        both.wait()
        answers.append(here.is_unwanted())

    monkeypatch.setattr(here, "is_unwanted", lambda: True)
    sharing.share_out(ask, iter("ab"), 2)
    assert answers == [True, True]


def test_a_cancelled_block_leaves_its_index_to_the_others(cpu, server):
    write(server, shards=(16, 12))
    array, may_answer = open_remote(server), threading.Event()
    arrivals = threading.Semaphore(0)
    server.meddle = lambda request: (arrivals.release(), may_answer.wait(PATIENCE_S), None)[-1]
    first = cpu.submit(array[:4, :6])
    assert arrivals.acquire(timeout=PATIENCE_S)
    second = cpu.submit(array[4:8])
    assert arrivals.acquire(timeout=PATIENCE_S) and first.cancel()
    threading.Timer(0.2, may_answer.set).start()
    kit.assert_same(kit.as_array(second.result()), ITEMS[4:8])


def child_with(server, way, lines):
    if way == "fsspec":
        need_fsspec()
    command = [sys.executable, "-c", PROGRAM + lines, f"{server.url}/a", way]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=child_env("cpu", stand_in=False), **pipes)


def last_words_of(child):
    try:
        return child.communicate(timeout=PATIENCE_S)[1]
    finally:
        child.kill()


@pytest.mark.parametrize("way", ["URL", "fsspec"])
def test_ctrl_c_in_map_blocks(server, way):
    write(server, "shards")
    has_come = fall_silent(server)
    job = "arrays.map_blocks(acc, array, np.empty(array.shape), 2, function=abs)"
    child = child_with(server, way, f"with Apply() as acc: {job}")
    assert has_come.wait(PATIENCE_S)
    child.send_signal(signal.SIGINT)
    words = last_words_of(child)
    assert words.startswith("Traceback") and words.endswith("KeyboardInterrupt\n"), words


@pytest.mark.parametrize("way", ["URL", "fsspec"])
def test_a_program_ends_while_its_loop_reads_ahead(server, way):
    write(server, "shards")
    fall_silent(server, lambda request: "c/1/" in request.path)
    child = child_with(
        server, way, "next(results := Apply().map(array.iter_blocks(4), function=abs))"
    )
    assert (last_words_of(child), child.returncode) == ("", 0)


@pytest.mark.parametrize("way", ["URL", "fsspec"])
def test_a_forked_child_reads_or_is_told_why_not(server, way):
    if way == "fsspec":
        need_fsspec()
    write(server, "shards")
    lines = """
def report(open_array):
    try:
        with Apply() as acc:
            print(acc.submit(open_array()[:4], len).result(), flush=True)
    except Exception as error:
        print(error, flush=True)
report(lambda: array)
if not os.fork():
    report(lambda: array), report(open_remote), os._exit(0)
os.wait()
report(lambda: array)
"""
    done = run_python("-c", PROGRAM + lines, f"{server.url}/a", way, stand_in=False)
    before, inherited, reopened, after = done.stdout.splitlines()
    assert before == after == "4" and "forked" in inherited
    assert reopened == "4" if way == "fsspec" else "'spawn'" in reopened

"""`VPPACC_TRACE`, and traces that meet forks, children and signals."""

import signal
import textwrap

import pytest

import vppacc as vpp
from tests.runtime.kit import Caller
from tests.support import run_python
from tests.trace_kit import Timeline

PRELUDE = """
import multiprocessing, os, signal, time
import vppacc as vpp

class Job(vpp.VPP_ACC):
    def kernel(self):
        pass

def work(jobs):
    with Job() as acc:
        for _ in range(jobs):
            acc.submit().result()

def in_child(method, jobs):
    child = multiprocessing.get_context(method).Process(target=work, args=(jobs,))
    child.start()
    child.join()
    assert child.exitcode == 0

if __name__ == "__main__":
"""


def run_script(folder, body, check=True, **env):
    script = folder / "script.py"
    script.write_text(PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
    return run_python(script, device="cpu", stand_in=False, env=env, cwd=folder, check=check)


def jobs_by_file(folder):
    return {path.name: len(Timeline(path).spans("kernel")) for path in folder.glob("*.json")}


def test_the_variable_traces_each_process_to_its_own_file(tmp_path):
    body = """
    in_child("fork", 2)
    work(1)
    in_child("fork", 3)
    in_child("spawn", 4)
    work(5)
    raise RuntimeError
    """
    done = run_script(tmp_path, body, check=False, VPPACC_TRACE="run.json")
    assert done.stderr.endswith("RuntimeError\n")
    jobs = jobs_by_file(tmp_path)
    assert jobs.pop("run.json") == 6
    assert sorted(jobs.values()) == [2, 3, 4]
    assert all(name.split(".")[1].isdigit() for name in jobs)


def test_a_process_whose_path_is_taken_writes_beside_it(tmp_path):
    with vpp.trace(tmp_path / "run.json"):
        run_script(tmp_path, "work(2)", VPPACC_TRACE="run.json")
    jobs = jobs_by_file(tmp_path)
    assert (jobs.pop("run.json"), *jobs.values()) == (0, 2)


def test_a_bad_path_in_the_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("VPPACC_TRACE", str(tmp_path / "missing" / "run.json"))
    monkeypatch.setenv("_VPPACC_TRACE_OWNER", "")
    for _ in range(2):
        with pytest.raises(FileNotFoundError) as caught:
            Caller()
        assert "VPPACC_TRACE" in caught.value.__notes__[0]


def test_a_fork_leaves_its_parents_trace_alone_and_ctrl_c_completes_it(tmp_path):
    body = """
    with vpp.trace("run.json"):
        work(1)
        if not os.fork():
            work(10)
            raise SystemExit
        assert os.wait()[1] == 0
        work(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
    """
    assert run_script(tmp_path, body, check=False).returncode == -signal.SIGINT
    assert jobs_by_file(tmp_path) == {"run.json": 3}


def test_a_killed_process_leaves_a_trace_that_opens(tmp_path):
    body = """
    work(3)
    while open("run.json").read().count('"name":"kernel"') < 3:
        time.sleep(0.02)
    signal.raise_signal(signal.SIGKILL)
    """
    done = run_script(tmp_path, body, check=False, VPPACC_TRACE="run.json")
    assert done.returncode == -signal.SIGKILL
    assert jobs_by_file(tmp_path) == {"run.json": 3}

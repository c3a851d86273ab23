"""The ranges that a profiler gets, through the real `nvtx` package."""

import os
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests.support import run_python
from tests.trace_kit import STAGES

SCRIPT = """
import contextlib, sys
from tests.trace_kit import Copier, copy_file

with Copier("emu") as acc:
    copy_file(acc, ".", iterations=3)
    with contextlib.suppress(TypeError):
        acc.submit("too few arguments").result()
print("nvtx" in sys.modules, file=sys.stderr)
"""


def test_each_stage_of_each_iteration_is_a_range(tmp_path):
    pytest.importorskip("nvtx")
    tool, source = tmp_path / "tool.so", Path(__file__).with_name("nvtx_tool.c")
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", tool, source], check=True)
    env = {"NVTX_INJECTION64_PATH": str(tool)}
    done = run_python("-c", SCRIPT, stand_in=False, env=env, cwd=tmp_path)

    stacks, ended = defaultdict(list), Counter()
    for thread, domain, call, *details in map(str.split, done.stdout.splitlines()):
        assert domain == "vppacc"
        if call == "push":
            stacks[thread].append((details[0], int(details[1])))
        else:
            ended[stacks[thread].pop()] += 1
    assert not any(stacks.values())
    expected = Counter((stage, index) for stage in STAGES for index in range(3))
    the_sender_finding_no_more, the_failed_call = ("send", 3), ("kernel", 0)
    assert ended == expected + Counter([the_sender_finding_no_more, the_failed_call])


def test_without_a_profiler_nvtx_is_not_even_imported(tmp_path):
    env = {"NVTX_INJECTION64_PATH": ""}
    assert run_python("-c", SCRIPT, stand_in=False, env=env, cwd=tmp_path).stderr == "False\n"

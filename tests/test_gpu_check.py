"""The check for a real GPU gets few tries, so its frame is tested without one."""

import io
import os

import pytest

from tests import gpu_check
from tests.support import REAL_GPU, ROOT, run_python


def test_the_limits_add_up_to_under_eight_minutes():
    assert gpu_check.TOTAL_S < 475


@pytest.mark.skipif(REAL_GPU, reason="there is a GPU")
def test_with_no_gpu_it_says_so_and_writes_no_report(tmp_path):
    done = run_python("-m", "tests.gpu_check", tmp_path / "report", stand_in=False, check=False)
    assert (done.returncode, "no GPU" in done.stderr) == (1, True)
    assert not (tmp_path / "report").exists()


def test_a_report_has_each_commands_verdict_and_output_even_if_it_is_stopped():
    scripts = {
        "good": "echo one",
        "bad": "echo two >&2; exit 3",
        "slow": "echo three; exec sleep 99",
    }
    commands = [gpu_check.Command(k, ["sh", "-c", v], dict(os.environ)) for k, v in scripts.items()]
    text = io.StringIO()
    report = gpu_check.Report(text)
    report.run(1, *commands)
    assert not report.passed
    assert text.getvalue().strip().split("\n\n") == [
        "== good: passed\none",
        "== bad: FAILED, exit status 3\ntwo",
        "== slow: FAILED, stopped after 1 s\nthree",
    ]


def test_each_example_is_given_files_that_the_check_makes():
    examples = (ROOT / "examples").glob("*.py")
    words = {word for example in examples for word in gpu_check.documented_arguments(example)}
    inputs = {word for word in words if word[0].isupper() and not word.startswith("OUTPUT")}
    assert inputs == {"FILE", "INPUT", "INPUT.lz4", "INPUT.h5", "INPUT.npy"}

"""A few trials of each scenario of the soak of real signals."""

from tests.support import run_python


def test_real_signals_leave_no_hang_no_cut_file_and_no_lost_signal():
    done = run_python("-m", "tests.soak_signals", "--trials=54", stand_in=False, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-2].split()[:2] == ["all", "54"]

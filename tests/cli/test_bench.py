"""`vppacc bench`."""

import re

import pytest

import vppacc as vpp
from tests.runtime.kit import unseen
from vppacc._cli import bench, main

ROW = re.compile(r"^ +(\d+[KMG]?) +([\d,.]+) +([\d.]+) +(\d+)%$", re.MULTILINE)


@pytest.fixture(autouse=True)
def _short_copies(monkeypatch):
    monkeypatch.setattr(bench, "_LONG_COPY", 64 << 10)


def run_bench(device, sizes="4097,64kib,1M"):
    return main(["bench", "--device", device, "--sizes", sizes, "--seconds", "0"])


def test_it_says_what_it_measures_and_gives_a_row_for_each_size(device, capsys):
    assert run_bench(device) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(device)
    assert [row[0] for row in ROW.findall(printed)] == ["4097", "64K", "1M"]
    assert ("There is no link" in printed) == (device == "cpu")
    assert ("emulated link" in printed) == (device == "emu")
    assert ("both at once, each way" in printed) == (device != "cpu")


def test_a_share_is_of_the_link_used_both_ways(monkeypatch, capsys):
    monkeypatch.setattr(bench._Course, "bare_speed", lambda _, up, down: 6e9 / (up + down))
    monkeypatch.setattr(bench._Course, "pipeline_speed", lambda _, size: 1.5e9)
    run_bench("emu", "3000")
    assert ROW.findall(capsys.readouterr().out) == [("3000", "2.0", "1.50", "50")]


def test_each_device_is_measured(capsys):
    run_bench("emu:0,emu:1", "1K")
    assert re.findall(r"^emu:\d", capsys.readouterr().out, re.MULTILINE) == ["emu:0", "emu:1"]


def test_a_gpu_moves_the_bytes_that_are_counted_from_pinned_memory(gpu):
    with gpu.record() as log:
        run_bench("cuda", "3000")
    assert not log.pageable_copies
    for copies in (log.uploads, log.downloads):
        assert sum(copy.nbytes == 3000 for copy in copies) == 2 * bench._DEPTH


def test_a_pipeline_that_loses_data_gives_no_figure(monkeypatch, capsys):
    monkeypatch.setattr(bench._PassThrough, "kernel", lambda *_: None)
    assert run_bench("cpu") == 1
    printed = capsys.readouterr()
    assert "came back changed" in printed.err and not ROW.findall(printed.out)


@pytest.mark.parametrize(
    "option", ["--sizes=0", "--sizes=1M,", "--sizes=1.5M", "--seconds=nan", "--seconds=-1"]
)
def test_a_bad_option_is_a_usage_error(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", option])
    assert " is not a " in capsys.readouterr().err


def test_a_size_beyond_the_memory_is_refused(capsys):
    assert run_bench("cpu", "100000G") == 1
    assert "Use smaller" in capsys.readouterr().err


def test_the_clock_waits_for_every_copy_and_few_are_queued_at_once(gpu):
    course = bench._Course(vpp.get_device("cuda"), 0, seconds=0)
    with gpu.record() as log:
        course.bare_speed(up=True, down=True)
    assert not unseen(log)
    assert log.counts["eventSynchronize"] == 2 * (bench._DEPTH + 2)

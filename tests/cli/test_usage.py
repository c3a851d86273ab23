"""Options, names and messages."""

import json
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import vppacc as vpp
from tests.cli.kit import ITEMS, job_for, only_line, run
from tests.support import HAS_CUPY, leave_free, run_python
from vppacc._cli import main, options

ODD_NAMES = {
    "two words": "two words",
    "new\nline": r"new\nline",
    os.fsdecode(b"\xff\xfe"): r"\xff\xfe",
    "\x1b]0;title\x07\x9b": r"\x1b]0;title\x07\x9b",
    "données": "données",
    "-dash": "-dash",
}


@pytest.mark.parametrize(("name", "shown"), ODD_NAMES.items(), ids=map(ascii, ODD_NAMES))
def test_an_odd_name_works_and_is_shown_safely(job, name, shown, capsys):
    arguments = [
        job.command,
        "-q",
        f"--output={name}.out",
        f"--trace={name}.json",
        "-f",
        "--",
        name,
    ]
    assert main(arguments) == 1
    assert only_line(capsys) == f"{shown}: No such file or directory"
    os.rename("in", name)
    assert main(arguments) == 0
    assert Path(f"{name}.out").read_bytes() == job.result
    assert capsys.readouterr() == ("", "")


def test_files_may_come_between_options():
    pytest.importorskip("lz4")
    for name in "ab":
        Path(name).write_text(name * 4)
    assert main(["filter", "a", "-o", "out", "b", "--drop", "-1", "a"]) == 0
    assert Path("out").read_text() == "aaaabbbbaaaa"
    assert main(["compress", "a", "-q", "b"]) == 0
    assert os.path.exists("a.lz4") and os.path.exists("b.lz4")


def test_a_filter_sits_in_a_pipeline():
    job = job_for("filter", np.tile(ITEMS, 2500))
    Path("in").write_bytes(job.source)
    status, output, errors = run("filter", "-", "in", "-o", "-", data=job.source)
    assert (status, output) == (0, job.result * 2)
    assert re.fullmatch(rb"kept 2,250,000 of 2,500,000 items, [\d,]+ MB/s on cpu\n", errors)


def test_a_terminal_gets_no_binary_unasked(capsys, monkeypatch):
    Path("in").write_bytes(b"text")
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "w") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert main(["filter", "in", "-o", "-"]) == 1
        assert only_line(capsys).startswith("standard output is a terminal")
        assert main(["filter", "in", "-fo", "-"]) == 0
        assert shown.read(4) == b"text"


@pytest.mark.parametrize(
    ("dtype", "text", "dropped"),
    [
        ("int32", "-1", -1),
        ("int32", "-1e3", -1000),
        ("uint8", "0xFF", 255),
        ("uint8", "010", 10),
        ("uint64", "18446744073709551615", 2**64 - 1),
        ("int64", "9007199254740993.0", 2**53 + 1),
        ("float32", "-inf", -np.inf),
        ("float32", "NaN", np.nan),
        (">f4", "-.1", -0.1),
    ],
)
def test_the_value_to_drop_is_read_as_typed(dtype, text, dropped):
    np.array([1, dropped, 2], dtype).tofile("in")
    assert main(["filter", "in", "-o", "out", "--dtype", dtype, "--drop", text]) == 0
    assert np.fromfile("out", dtype).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "required: COMMAND"),
        ("fliter in", "invalid choice: 'fliter'"),
        ("filter in", "required: -o"),
        ("filter -o out", "required: FILE"),
        ("filter in -o out --dtype int33", "'int33' is not a NumPy type"),
        ("filter in -o out --drop none", "'none' is not a number"),
        ("filter in -o out --drop snan", "'snan' is not a number"),
        ("filter in -o out --mode dma", "neither h2c nor p2p"),
        ("filter in -o out --dev=cpu", "unrecognized arguments: --dev=cpu"),
        ("compress in -c -o out", "not allowed with"),
        ("devices \x1b[2J", r"unrecognized arguments: \x1b[2J"),
    ],
)
@pytest.mark.installed
def test_a_mistake_in_the_arguments_is_one_line_and_status_2(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert complaint in only_line(capsys)


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--dtype=complex64", "Items of complex64 cannot be filtered"),
        ("--drop=1e999999999", "No int32 is 1E+999999999"),
        ("--device=gpu", "There is no device 'gpu'"),
        ("--device=emu,emu:0", "A device is listed twice"),
        ("--trace=absent/trace", "absent/trace: No such file"),
    ],
)
def test_what_cannot_be_done_is_one_line_and_status_1(option, complaint, capsys):
    ITEMS.tofile("in")
    assert main(["filter", "in", "-o", "out", option]) == 1
    assert only_line(capsys).startswith(complaint)
    assert os.listdir() == ["in"]


def test_memory_that_the_card_lacks_is_one_line(job, gpu, capsys):
    Path("in").write_bytes(job_for(job.command, np.tile(ITEMS, 1000)).source)
    leave_free(vpp.get_device("cuda"), gpu, 1 << 20)
    assert main([job.command, "in", "-o", "out", "--device=cuda"]) == 1
    assert "cuda:0" in only_line(capsys)
    assert os.listdir() == ["in"]


def test_a_thread_that_cannot_be_had_is_one_line(job, capsys, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert main([job.command, "in", "-o", "out"]) == 1
    assert only_line(capsys).startswith("A thread cannot be started")
    assert os.listdir() == ["in"]


@pytest.mark.parametrize("command", ["", "filter", "compress", "decompress", "devices", "bench"])
@pytest.mark.installed
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    printed = capsys.readouterr().out
    assert printed.startswith(f"usage: vppacc {command}")
    assert ("--device" if command else "--version") in printed


def test_stats_and_a_trace_show_the_stages(job, capsys):
    assert main([job.command, "in", "-qo", "out", "--stats", "--trace", "trace"]) == 0
    printed = capsys.readouterr()
    assert not printed.out and "slowest stage: " in printed.err
    events = json.loads(Path("trace").read_text())["traceEvents"]
    assert {"send", "kernel", "write"} <= {event["name"] for event in events}


@pytest.mark.parametrize(
    ("spec", "used"),
    [("emu:0, emu:1", "emu:0,emu:1"), ("cpu,emu", "cpu,emu:0"), ("cuda:all", "cuda")],
)
def test_a_filter_spreads_over_several_devices(spec, used, capsys):
    if used == "cuda" and not HAS_CUPY:
        pytest.skip("needs CuPy")
    names = [str(number) for number in range(6)]
    for name in names:
        (ITEMS * int(name)).tofile(name)
    # A file of /proc is a batch of its own, and so ends the one before it.
    sources = [each for name in names for each in (name, "/proc/version")]
    assert main(["filter", *sources, "-o", "out", "--dtype=u1", "--device", spec]) == 0
    expected = b"".join(Path(name).read_bytes() for name in sources).replace(b"\0", b"")
    assert Path("out").read_bytes() == expected
    assert f" on {used}" in capsys.readouterr().err


def test_only_a_large_job_starts_a_gpu_unasked(monkeypatch):
    with open("large", "wb") as file:
        file.truncate(1 << 30)
    assert options.choose_device(None, ["large"]) is None  # VPPACC_DEVICE decides
    monkeypatch.delenv("VPPACC_DEVICE")
    assert options.choose_device(None, ["large", "absent"]) == "cpu"
    assert options.choose_device(None, ["large", "large"]) == "auto"
    assert options.choose_device("cuda", []) == "cuda"


def test_devices_lists_what_is_there(capsys):
    assert main(["devices"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "not usable" not in line]
    assert [line.split()[0] for line in lines] == [device.name for device in vpp.devices()]
    assert all(line.endswith(" GiB free") for line in lines)
    assert all("compute capability" in line for line in lines if line.startswith("cuda"))
    assert main(["devices", "--device", "emu:1,cpu"]) == 0
    assert re.findall(r"^\S+", capsys.readouterr().out, re.MULTILINE) == ["emu:1", "cpu"]


def test_devices_says_why_there_is_no_gpu():
    script = """
import sys
sys.modules["cupy"] = None
from vppacc._cli import main
print(main(["devices"]), main(["devices", "--device", "cuda"]))
"""
    done = run_python("-c", script, stand_in=False)
    *_, reason, statuses = done.stdout.splitlines()
    assert reason.startswith("cuda    not usable: ") and "CuPy" in reason
    assert statuses == "0 1"
    assert done.stderr == f"vppacc: {reason.partition(': ')[2]}\n"

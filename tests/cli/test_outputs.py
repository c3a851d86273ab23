"""The commands never destroy data, whatever they are told and however they end."""

import errno
import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.cli.kit import folder_contents, job_for, only_line, run, start
from vppacc._cli import main


def refusal(capture, *arguments):
    """The complaint of a command that must fail and leave the folder as it was."""
    before = folder_contents()
    assert main(arguments) == 1
    assert folder_contents() == before
    return only_line(capture)


@pytest.mark.parametrize("old", [b"old", b""])
@pytest.mark.parametrize("name", ["out", "link"])
def test_only_force_replaces_an_output(job, old, name, capsys):
    Path("out").write_bytes(old)
    os.symlink("out", "link")
    complaint = refusal(capsys, job.command, "in", "-o", name)
    assert complaint == f"{name}: The file exists. Pass -f to replace it"
    assert main([job.command, "in", "-o", name, "-f"]) == 0
    assert folder_contents() == {"in": job.source, "out": job.result, "link": job.result}


@pytest.mark.parametrize("force", [[], ["-f"]])
def test_an_input_is_no_output_under_any_name(job, force, capsys):
    os.link("in", "hard")
    os.symlink("in", "soft")
    os.symlink(".", "here")
    with open("in", "ab") as file:
        descriptor = f"/proc/self/fd/{file.fileno()}"
        for name in ["in", "./in", os.path.abspath("in"), "hard", "soft", "here/in", descriptor]:
            for source, target in ("in", name), (name, "in"):
                complaint = refusal(capsys, job.command, source, "-o", target, *force)
                assert complaint.startswith(f"{source}: This input is also the output")


def test_an_input_is_no_output_through_a_redirection(job, capsys, monkeypatch):
    with open("in") as reading, open("in", "a") as appending, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", reading)
        patch.setattr(sys, "stdout", appending)
        for source, target in ("-", "in"), ("in", "-"), ("-", "-"):
            assert "also the output" in refusal(capsys, job.command, source, "-o", target, "-f")


def test_any_of_several_inputs_is_protected(capsys):
    pytest.importorskip("lz4")
    for name in ("a", "a.lz4"):
        Path(name).write_bytes(b"data")
    assert "also the output" in refusal(capsys, "filter", "-f", "a", "a.lz4", "-o", "a.lz4")
    assert main(["compress", "-f", "a", "a.lz4"]) == 1
    assert Path("a.lz4").read_bytes() == b"data"


@pytest.mark.parametrize("output", ["old", "new"])
def test_a_full_disk_leaves_the_old_output_and_no_other_file(job, output, capsys, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("old").write_bytes(b"old")
    monkeypatch.setattr(os, "pwrite", full)
    complaint = refusal(capsys, job.command, "in", "-f", "-o", output)
    assert complaint == f"{output}: No space left on device"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "No such file"), (".", "Is a directory"), ("odd", "3 bytes are not a whole")],
)
def test_a_bad_file_late_in_a_filter_leaves_the_old_output(name, cause, capsys):
    np.ones(3 << 19, np.int32).tofile("in")
    Path("odd").write_bytes(b"odd")
    Path("old").write_bytes(b"old")
    assert refusal(capsys, "filter", "in", name, "-fo", "old").startswith(f"{name}: {cause}")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("filter", "SIGINT"),
        ("filter", "SIGTERM"),
        ("filter", "SIGKILL"),
        ("compress", "SIGTERM"),
        ("decompress", "SIGHUP"),
        ("decompress", "SIGKILL"),
    ],
)
def test_a_signal_ends_it_quietly_and_leaves_the_old_output(command, name):
    number = signal.Signals[name]
    job = job_for(command, np.random.default_rng(0).integers(1 << 31, size=5 << 19, dtype="i4"))
    Path("old").write_bytes(b"old")
    heed = None if name == "SIGKILL" else lambda: signal.signal(number, signal.SIG_DFL)
    with start(command, "-", "-f", "-o", "old", preexec_fn=heed) as process:
        process.stdin.write(job.source[:-4])  # returns once most of it has been read
        process.stdin.flush()
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", -number)
    assert Path("old").read_bytes() == b"old"
    assert name == "SIGKILL" or os.listdir() == ["old"]


def test_a_filter_that_outgrows_its_quota_says_so():
    np.ones(1 << 19, np.int32).tofile("in")
    assert main(["filter", "in", "-qo", "old"]) == 0  # the kernel is compiled free of the limit
    before = folder_contents()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    result = run("filter", "in", "-fo", "old", "--drop=2", preexec_fn=limit_file_size)
    assert result == (1, b"", b"vppacc: old: File too large\n")
    assert folder_contents() == before


def test_a_closed_pipe_ends_it_quietly(job, capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main([job.command, "in", "-o", "-"]) == 128 + signal.SIGPIPE
    assert capsys.readouterr().err == ""


def test_a_named_pipe_is_an_input(job):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[job.source], daemon=True).start()
    assert main([job.command, "pipe", "-o", "out"]) == 0
    assert Path("out").read_bytes() == job.result


def test_only_force_replaces_a_trace(job, capsys):
    Path("trace").write_text("old " * 10_000)
    arguments = [job.command, "in", "-o", "out", "--trace", "trace"]
    assert refusal(capsys, *arguments) == "trace: The file exists. Pass -f to replace it"
    assert main([*arguments, "-f"]) == 0
    assert json.loads(Path("trace").read_text())["traceEvents"]


@pytest.mark.parametrize("trace", ["in", "hard", "./out", "soft"])
@pytest.mark.parametrize("output_exists", [False, True])
def test_a_trace_is_no_input_and_no_output(job, trace, output_exists, capsys):
    os.link("in", "hard")
    os.symlink("out", "soft")
    if output_exists:
        Path("out").write_bytes(b"old")
    assert "also the trace" in refusal(capsys, job.command, "in", "-fo", "out", "--trace", trace)


@pytest.mark.parametrize("options", [[], ["--skip-existing", "-q"]])
def test_a_trace_is_no_default_output_either(options, capsys):
    Path("a").write_bytes(b"data")
    Path("a.lz4").write_bytes(b"old")
    assert "also the trace" in refusal(capsys, "compress", "-f", "a", "--trace=a.lz4", *options)

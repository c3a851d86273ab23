"""`vppacc compress` and `vppacc decompress`."""

import contextlib
import os
import pty
import re
import resource
import signal
import subprocess
import termios
import threading
from pathlib import Path

import pytest

from tests.cli.kit import run, start
from tests.filters.lz4.samples import DATA, KIB, noise, pyarrow_decompress
from vppacc._cli import main

pytest.importorskip("lz4")

pytestmark = pytest.mark.usefixtures("in_folder_with_a_file")


@pytest.mark.parametrize("mode", ["h2c", "p2p"])
def test_round_trip_with_default_names(device, mode, capsys):
    options = ["--device", device, "--mode", mode]
    assert main(["compress", "a", *options]) == 0
    os.unlink("a")
    assert main(["decompress", "a.lz4", *options]) == 0
    assert Path("a").read_bytes() == DATA
    size = os.path.getsize("a.lz4")
    ending = rf" bytes, ratio {len(DATA) / size:.2f}, [\d,]+ MB/s on {device}\S*\n"
    lines = f"204,800 -> {size:,}{ending}{size:,} -> 204,800{ending}"
    assert re.fullmatch(lines, capsys.readouterr().err)


def test_a_small_job_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.delenv("VPPACC_DEVICE")
    assert main(["compress", "a"]) == 0
    assert capsys.readouterr().err.endswith(" on cpu\n")


def test_odd_names_work_and_a_bad_file_fails_alone(capsys):
    names = ["two words", "new\nline", os.fsdecode(b"\xff\xfe"), "./-"]
    for name in names:
        Path(name).write_bytes(os.fsencode(name))
    assert main(["compress", "-q", names[0], "no\x1bsuch", ".", *names[1:]]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "vppacc: no\\x1bsuch: No such file or directory",
        "vppacc: .: Is a directory",
    ]
    for name in names:
        os.unlink(name)
    assert main(["decompress", "--", *(f"{name}.lz4" for name in names[:-1]), "-.lz4"]) == 0
    assert all(Path(name).read_bytes() == os.fsencode(name) for name in names)
    assert capsys.readouterr().err.startswith("4 files, ")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["compress", "a", "-o", "old"], "old: The file exists. Pass -f"),
        (["compress", "-f", "a", "-o", "./a"], "a: This input is also the output"),
        (["compress", "a", "old", "-o", "b"], "-o names the output of one file"),
        (["compress", "a", "-o", "nowhere/b"], "nowhere/b: No such file"),
        (["decompress", "a"], "a: not named NAME.lz4"),
        (["decompress", "-f", "a", "-o", "old"], "a: not an LZ4 file"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(arguments, complaint, capsys):
    Path("old").write_bytes(b"old")
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"vppacc: {complaint}")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a": DATA, "old": b"old"}


def test_pipes_of_unknown_length():
    data = DATA * 12
    status, frame, errors = run("compress", "-q", data=data)
    assert (status, errors) == (0, b"")
    assert run("decompress", "-q", "-", data=frame) == (0, data, b"")


def test_several_files_to_standard_output():
    with open("both.lz4", "wb") as output:
        assert run("compress", "-c", "a", "-", "a", data=b"middle", stdout=output)[0] == 0
    assert pyarrow_decompress(Path("both.lz4").read_bytes()) == DATA + b"middle" + DATA


def test_named_pipes():
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[DATA])
    writer.start()
    assert main(["compress", "pipe"]) == 0
    writer.join()
    with subprocess.Popen(["cmp", "pipe", "a"]) as compare:
        assert main(["decompress", "pipe.lz4"]) == 0
    assert compare.returncode == 0


def test_a_closed_pipe_ends_it_quietly():
    Path("a").write_bytes(noise(8 << 20))
    with start("compress", "-c", "a", "a") as process:
        process.stdout.read(100)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_the_old_output(number):
    with start("compress", "-f", "-o", "a") as process:
        process.stdin.write(bytes(5 << 20))  # returns once most of it has been read
        process.stdin.flush()
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", -number)
    assert Path("a").read_bytes() == DATA
    assert number == signal.SIGKILL or os.listdir() == ["a"]


def test_a_write_that_fails_half_way_leaves_no_output():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 * KIB, 20 * KIB))

    result = run("compress", "a", preexec_fn=limit_file_size)
    assert result == (1, b"", b"vppacc: a.lz4: File too large\n")
    assert os.listdir() == ["a"]


def on_terminal(stream, *arguments):
    """The exit status, and what the terminal shows."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    status, _, errors = run(*arguments, **{stream: terminal})
    os.close(terminal)
    shown = errors or b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while more := file.read(4096):
            shown += more
    return status, shown


def test_a_terminal_gets_a_progress_bar_but_no_binary():
    pytest.importorskip("tqdm")
    status, shown = on_terminal("stderr", "compress", "a")
    assert status == 0 and b"%|" in shown and b"ratio" in shown.splitlines()[-1]
    status, shown = on_terminal("stdout", "compress", "-c", "a")
    assert status == 1 and shown.startswith(b"vppacc: standard output is a terminal")

"""The options that the commands share with the lz4 tool."""

import errno
import io
import os
import resource
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.kit import folder_contents, frame_of, only_line, run
from tests.filters.lz4.samples import DATA, KIB, mixed, noise, pyarrow_decompress, text, tool
from tests.support import child_env
from vppacc._cli import main, removing
from vppacc.filters import lz4

pytest.importorskip("lz4")

pytestmark = pytest.mark.usefixtures("in_folder_with_a_file")


def files_under(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir()}


def test_tar_packs_and_unpacks_in_silence(device):
    program = shlex.join([sys.executable, "-m", "vppacc", "compress"])
    os.mkdir("copy")
    for arguments in ["-cf", "a.tar.lz4", "a"], ["-xf", "a.tar.lz4", "-C", "copy"]:
        command = ["tar", "-I", program, *arguments]
        done = subprocess.run(command, env=child_env(device), capture_output=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert Path("copy/a").read_bytes() == DATA


def test_a_pipe_gets_a_summary_only_when_asked():
    assert run("compress", "-c", "a")[2] == b""
    assert b"ratio" in run("compress", "-vc", "a")[2]


def test_d_makes_compress_decompress():
    Path("b.lz4").write_bytes(frame_of(DATA))
    assert main(["compress", "-dk", "b.lz4"]) == 0
    assert folder_contents() == {"a": DATA, "b": DATA, "b.lz4": frame_of(DATA)}


@pytest.mark.parametrize("command", ["compress", "decompress"])
def test_t_checks_each_file_and_changes_nothing(device, command, capsys):
    Path("good").write_bytes(frame_of(DATA))
    Path("cut.lz4").write_bytes(frame_of(DATA)[:-100])
    before = folder_contents()
    options = [command, "-tq", "--rm", "--device", device]
    assert main([*options, "good"]) == 0
    assert main([*options, "cut.lz4", "good"]) == 1
    assert only_line(capsys).startswith("cut.lz4: cut short")
    assert folder_contents() == before


def test_r_takes_the_files_that_the_command_is_meant_for(device):
    os.makedirs("top/sub/empty")
    Path("top/one").write_bytes(DATA)
    Path("top/sub/.two").write_bytes(b"")
    Path("top/old.lz4").write_bytes(frame_of(b"old"))
    os.mkfifo("top/pipe")
    os.symlink("..", "top/sub/loop")
    os.symlink("../a", "top/link")
    options = ["-r", "--rm", "--device", device, "top"]
    assert main(["compress", *options]) == 0
    assert files_under("top") == {"link", "pipe", "old.lz4", "one.lz4", "sub/.two.lz4"}
    assert main(["decompress", *options]) == 0
    assert files_under("top") == {"link", "pipe", "old", "one", "sub/.two"}
    assert Path("top/one").read_bytes() == DATA


def test_r_reports_a_folder_that_it_cannot_list_and_goes_on(monkeypatch, capsys):
    def scandir(path, scandir=os.scandir):
        if path == "./locked":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    os.mkdir("locked")
    monkeypatch.setattr(os, "scandir", scandir)
    assert main(["compress", "-qr", "."]) == 1
    assert only_line(capsys) == "./locked: Permission denied"
    assert Path("a.lz4").exists()


class TestRemoving:
    @pytest.mark.parametrize(
        ("options", "is_kept"), [([], True), (["--rm", "-k"], True), (["-k", "--rm"], False)]
    )
    def test_the_last_of_k_and_rm_counts(self, options, is_kept):
        assert main(["compress", *options, "a"]) == 0
        assert Path("a").exists() == is_kept

    def test_the_output_and_its_name_are_synced_first(self, monkeypatch):
        synced = []

        def fsync(fd):
            assert Path("a").exists() and pyarrow_decompress(Path("a.lz4").read_bytes()) == DATA
            synced.append(os.fstat(fd).st_ino)

        monkeypatch.setattr(os, "fsync", fsync)
        assert main(["compress", "--rm", "a"]) == 0
        assert synced == [os.stat("a.lz4").st_ino, os.stat(".").st_ino]
        assert os.listdir() == ["a.lz4"]

    def test_a_failed_sync_keeps_the_source(self, monkeypatch, capsys):
        def fsync(fd):
            raise OSError(errno.EIO, "Input/output error")

        monkeypatch.setattr(os, "fsync", fsync)
        assert main(["compress", "--rm", "a"]) == 1
        assert only_line(capsys) == "a: not removed: Input/output error"
        assert Path("a").read_bytes() == DATA

    def test_a_source_that_has_grown_meanwhile_is_kept(self, monkeypatch, capsys):
        monkeypatch.setattr(removing, "sync_to_disk", lambda _: Path("a").write_bytes(DATA * 2))
        assert main(["compress", "--rm", "a"]) == 1
        assert "It has changed" in only_line(capsys)
        assert Path("a").read_bytes() == DATA * 2

    def test_sources_whose_outputs_are_one_file_are_kept(self, capsys):
        Path("b").write_bytes(b"b")
        os.symlink("a.lz4", "b.lz4")
        assert main(["compress", "-f", "--rm", "a", "b"]) == 1
        assert capsys.readouterr().err.count("Another file has the same output") == 2
        assert (Path("a").read_bytes(), Path("b").read_bytes()) == (DATA, b"b")

    def test_a_source_that_fails_is_kept(self):
        Path("b.lz4").write_bytes(frame_of(DATA)[:-1])
        Path("a.lz4").write_bytes(b"in the way")
        before = folder_contents()
        assert main(["decompress", "--rm", "b.lz4"]) == main(["compress", "--rm", "a"]) == 1
        assert main(["compress", "--rm", "--skip-existing", "a"]) == 0
        assert folder_contents() == before

    @pytest.mark.parametrize("output", ["-", "/dev/stdout"])
    def test_a_source_whose_output_went_to_a_stream_is_kept(self, output):
        status, frame, errors = run("compress", "-q", "--rm", "a", "-o", output)
        assert (status, pyarrow_decompress(frame)) == (0, DATA)
        assert errors == b"vppacc: a: not removed, since its output is not a regular file\n"
        assert Path("a").exists()


class TestLevels:
    @pytest.mark.parametrize("level", [3, 9, 12])
    def test_the_size_is_the_tools(self, level):
        data = text(300 * KIB) * 2 + mixed(300 * KIB)
        Path("a").write_bytes(data)
        assert main(["compress", f"-{level}", "a"]) == 0
        frame = Path("a.lz4").read_bytes()
        assert len(frame) == pytest.approx(len(tool(f"-{level}", data=data)), rel=0.02)
        assert tool("-d", data=frame) == data

    @pytest.mark.parametrize(
        ("arguments", "level"),
        [("-1", 1), ("-0", 1), ("-f12", 12), ("-4f", 4), ("-99", 12), ("-9 -3", 3), ("-3q", 3)],
    )
    def test_a_level_may_stand_among_other_flags(self, arguments, level):
        assert main(["compress", "a", *arguments.split()]) == 0
        lz4.compress_file("a", "expected", level=level)
        assert Path("a.lz4").read_bytes() == Path("expected").read_bytes()

    def test_a_file_may_still_be_named_like_a_level(self):
        assert main(["compress", "a", "-o", "-9"]) == 0
        assert main(["decompress", "-o", "-12", "--", "-9"]) == 0
        assert Path("-12").read_bytes() == DATA

    def test_a_level_beside_an_unknown_flag_is_a_usage_error(self):
        with pytest.raises(SystemExit, match="2"):
            main(["compress", "-9B4", "a"])
        assert os.listdir() == ["a"]

    def test_tar_may_pass_a_level_along_with_d(self):
        assert run("compress", "-9", "-d", data=frame_of(DATA)) == (0, DATA, b"")

    def test_a_high_level_moves_the_command_to_the_cpu(self, device, capsys):
        assert main(["compress", "-9", "--device", device, "a"]) == 0
        errors = capsys.readouterr().err
        assert errors.endswith(" on cpu\n")
        assert (f"level 9 runs on cpu, and not on {device}" in errors) == (device != "cpu")

    def test_python_refuses_a_level_that_the_device_lacks(self, device):
        for level in (0, 13) if device == "cpu" else (0, 3, 13):
            with pytest.raises(ValueError, match=f"level {level}"):
                lz4.Compressor(device, level=level)
        assert lz4.compress_file("a", io.BytesIO(), device=device, level=2).bytes_read == len(DATA)


@pytest.mark.parametrize("command", ["compress", "decompress", "filter"])
def test_help_names_the_default_device(command):
    words = b" ".join(run(command, "--help")[1].split())
    assert b"(default: $VPPACC_DEVICE, else cpu for pipes and under 2 GiB of input, else" in words


def test_waiting_for_a_descriptor_is_no_busy_loop(monkeypatch):
    monkeypatch.setattr("vppacc.filters.lz4._conversion.spare_descriptors", lambda: 0)
    start = time.monotonic()
    with lz4.Compressor("cpu") as acc:
        outcomes = list(acc.convert_many(("a", f"{number}.lz4") for number in range(20)))
        idle = acc.stats().iterations - acc.stats().jobs
    assert [outcome.error for outcome in outcomes] == [None] * 20
    assert idle <= 1 + 10 * (time.monotonic() - start)


def test_100_files_need_only_24_descriptors(device):
    def succeeds(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "vppacc", *arguments, "-q"],
            env=child_env(device),
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24)),
        )
        assert (done.returncode, done.stderr) == (0, b"")

    contents = {f"f{seed}": noise(70_000, seed) for seed in range(100)}
    for name, data in contents.items():
        Path(name).write_bytes(data)
    succeeds("compress", "--rm", *contents)
    succeeds("decompress", "--mode", "p2p", *(f"{name}.lz4" for name in contents))
    succeeds("filter", *contents, "-o", "all")
    assert Path("all").read_bytes() == b"".join(contents.values())
